"""torch tensors. Only called with one in hand, so torch is already imported."""

import sys
from typing import Any

import numpy as np

from hpccoll.arrays.buffer import Buffer, view_of_addresses
from hpccoll.arrays.dtypes import DType, named


def describe(tensor: Any, name: str) -> Buffer:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            f"{name} is lazily conjugated or negated, so its memory does not hold its values; "
            "pass tensor.resolve_conj().resolve_neg()"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"{name} is on the device {tensor.device}, which hpccoll cannot reach")
    dtype = _dtype_of(tensor, name)
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    buffer = Buffer(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, True, tensor)
    if tensor.is_cuda:
        stream = torch.cuda.current_stream(tensor.device).cuda_stream
        return buffer._replace(on_device=True, stream=stream)
    # `tensor.numpy()` knows no bfloat16, and would forbid resizing the tensor ever after.
    view = view_of_addresses(buffer).view(dtype) if buffer.size else np.empty(buffer.shape, dtype)
    return buffer._replace(owner=view)


def _dtype_of(tensor: Any, name: str) -> DType:
    try:
        return named(str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"{name} has dtype {tensor.dtype}, which NumPy has no match for") from None
