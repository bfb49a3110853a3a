"""torch tensors. Only called with one in hand, so torch is already imported."""

import sys
from typing import Any

import numpy as np

from hpccoll.arrays.buffer import Buffer, view_of_addresses
from hpccoll.arrays.dtypes import DType, named


def check_values_are_memory(tensor: Any, name: str) -> None:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, whose values are not simply its memory; "
            "pass the plain tensor that it wraps, such as a DTensor's to_local()"
        )
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise TypeError(f"{name} is wrapped by a torch.func transform, and has no memory")
    if tensor._is_zerotensor() or torch._is_functional_tensor(tensor):
        raise TypeError(f"{name} is a zero tensor or a functional one, and has no memory")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            f"{name} is lazily conjugated or negated, so its memory does not hold its values; "
            "pass tensor.resolve_conj().resolve_neg()"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"{name} is on the device {tensor.device}, which hpccoll cannot reach")


def describe(tensor: Any, name: str) -> Buffer:
    """The tensor has passed `check_values_are_memory`."""
    torch = sys.modules["torch"]
    dtype = _dtype_of(tensor, name)
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    # An alias keeps the storage alive, should the tensor be given another, but lets it be resized.
    buffer = Buffer(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, True, tensor.detach())
    if buffer.size:
        _check_storage(buffer, tensor.untyped_storage(), name)
    if tensor.is_cuda:
        stream = torch.cuda.current_stream(tensor.device).cuda_stream
        return buffer._replace(on_device=True, stream=stream)
    # `tensor.numpy()` knows no bfloat16, and would forbid resizing the tensor ever after.
    view = view_of_addresses(buffer).view(dtype) if buffer.size else np.empty(buffer.shape, dtype)
    return buffer._replace(owner=view)


def note_write(tensor: Any) -> None:
    """Tell autograd, which must refuse to go back through a tensor that has been overwritten."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def placement_of(tensor: Any) -> tuple[Any, ...]:
    storage_bytes = tensor.untyped_storage().nbytes()
    is_lazy = tensor.is_conj() or tensor.is_neg()
    place = tensor.data_ptr(), tensor.storage_offset(), storage_bytes
    return *place, tensor.shape, tensor.stride(), tensor.dtype, is_lazy


def _check_storage(buffer: Buffer, storage: Any, name: str) -> None:
    axes = zip(buffer.shape, buffer.strides, strict=True)
    last_element = buffer.address + sum((length - 1) * stride for length, stride in axes)
    start = storage.data_ptr()
    if not start or last_element + buffer.dtype.itemsize > start + storage.nbytes():
        raise ValueError(
            f"{name} has no memory for its elements: its storage has been freed or cut"
        )


def _dtype_of(tensor: Any, name: str) -> DType:
    try:
        return named(str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"{name} has dtype {tensor.dtype}, which NumPy has no match for") from None
