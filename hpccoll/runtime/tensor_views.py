"""NumPy views of torch tensors, and what `compiled/tensors.py` needs in order to make them."""

import ctypes
import string
import sys
from typing import Any

import numpy as np

from hpccoll.arrays.dtypes import DType
from hpccoll.native.tensor_layout import (
    DLPACK_CODES,
    DLPACK_MAJOR_VERSION,
    DTYPES_PER_CODE,
    NEW_FROM_DESCR,
    DLTensor,
    ExchangeApi,
    TensorApi,
    capsule_pointer,
)


class TensorView(np.ndarray[Any, Any]):
    """It keeps the tensor's storage alive, should the tensor be given another."""

    __slots__ = ("storage", "storage_address")
    storage: Any
    storage_address: int

    @property
    def is_freed(self) -> bool:
        """Nothing can prevent that: FSDP2 resizes storages."""
        return bool(self.storage.data_ptr() != self.storage_address)


_NAMES = ("untyped_storage", "nbytes", "is_conj", "is_neg", "storage", "storage_address")
_described = DLTensor()
_dtypes: list[DType | None] = [None] * ((max(DLPACK_CODES.values()) + 1) * DTYPES_PER_CODE)
api = TensorApi(
    described=ctypes.addressof(_described),
    view_type=id(TensorView),
    dtypes=id(_dtypes),
    **{f"{name}_name": id(name) for name in _NAMES},
)


def allow(dtype: DType) -> None:
    """From now on, compiled code views the contiguous host tensors of `dtype` by itself."""
    capsule = getattr(sys.modules["torch"].Tensor, "__dlpack_c_exchange_api__", None)
    code = DLPACK_CODES.get(dtype.name.rstrip(string.digits))
    if type(capsule).__name__ != "PyCapsule" or code is None:
        return
    exchange = ExchangeApi.from_address(capsule_pointer(capsule, b"dlpack_exchange_api"))
    if exchange.major == DLPACK_MAJOR_VERSION:
        table = capsule_pointer(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)
        api.new_array = (ctypes.c_int64 * (NEW_FROM_DESCR + 1)).from_address(table)[NEW_FROM_DESCR]
        api.describe = exchange.describe
        _dtypes[code * DTYPES_PER_CODE + dtype.itemsize] = dtype
