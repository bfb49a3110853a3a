"""Gives `post` an ndarray on the memory of any other array, and makes results like those."""

import array
import ctypes
import functools
import importlib
import mmap
import string
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.adapt import SCALAR_TYPES, describe
from hpccoll.arrays.buffer import Buffer, Template
from hpccoll.arrays.devices import LEGACY_DEFAULT_STREAM, Streams
from hpccoll.arrays.dtypes import DType
from hpccoll.arrays.libraries import is_tensor
from hpccoll.native import cuda
from hpccoll.native.post_layout import (
    DLPACK_CODES,
    DLPACK_MAJOR_VERSION,
    DTYPES_PER_CODE,
    NEW_FROM_DESCR,
    DLTensor,
    ExchangeApi,
    TensorApi,
    capsule_pointer,
)
from hpccoll.planning.planner import Memo
from hpccoll.runtime.gpu import GroupGpu

# NumPy would take bytes for a string, and a released memoryview for a single object.
BUFFER_ADAPTERS: dict[type, object] = {
    **dict.fromkeys((bytearray, array.array), np.asarray),
    **dict.fromkeys((bytes, memoryview), memoryview),
}
LOWEST_ADDRESS = mmap.PAGESIZE  # NumPy takes no buffer at 0
ALL_MEMORY = memoryview((ctypes.c_char * 2**62).from_address(LOWEST_ADDRESS))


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


def _allow(dtype: DType) -> None:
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


class Adapters:
    """`by_type` tells `post` how to read each type of array that has been met."""

    def __init__(self, gpu: GroupGpu) -> None:
        self.by_type: Memo[type, object] = Memo()
        self.view_of_tensor = self._view_of_tensor  # one object, which `post` knows by identity
        self._gpu = gpu
        self._tensor_dtypes: Memo[Hashable, DType] = Memo()

    def adapt(self, given: Any, name: str | None) -> Any:
        """Return an ndarray on the same memory, and note how for its type.

        For the group's GPU, it comes with the stream and the `Streams` of the call.
        An array that has no `name` here is declined instead of refused.
        """
        if isinstance(given, Buffer):  # a job's, which has seen to the streams
            view = _view_of(given)
            return (view, LEGACY_DEFAULT_STREAM, None) if given.on_device else view
        if isinstance(given, (*SCALAR_TYPES, tuple)):
            self.by_type[type(given)] = False
            return None
        try:
            buffer = describe(given, name or "")
        except (TypeError, ValueError):
            if name is None:
                return None
            raise
        if buffer.on_device:
            return self._adapt_on_gpu(given, buffer)
        if is_tensor(given):
            self.by_type[type(given)] = self.view_of_tensor
            _allow(buffer.dtype)
            return _view_of(buffer)
        if type(given) in BUFFER_ADAPTERS:
            self.by_type[type(given)] = BUFFER_ADAPTERS[type(given)]
        elif isinstance(given, np.ndarray):
            self.by_type[type(given)] = True
            return given
        return buffer.owner

    def _adapt_on_gpu(self, given: Any, buffer: Buffer) -> Any:
        device = self._gpu.device
        if device is None or not buffer.size or cuda.load().device_of(buffer.address) != device:
            return None
        if isinstance(given, getattr(sys.modules.get("cupy"), "ndarray", ())):
            self.by_type[type(given)] = self._view_of_cupy
        elif is_tensor(given):
            self.by_type[type(given)] = self.view_of_tensor
        stream = LEGACY_DEFAULT_STREAM if buffer.stream is None else buffer.stream
        return _view_of(buffer), stream, Streams.current(device), buffer  # which may own an export

    def _view_of_cupy(self, array: Any, _name: str | None) -> Any:
        pointer = array.data
        if pointer.device_id != self._gpu.device or not pointer.ptr:
            return None
        stream = sys.modules["cupy"].cuda.get_current_stream(pointer.device_id)
        offset = pointer.ptr - LOWEST_ADDRESS
        view = np.ndarray(array.shape, array.dtype, ALL_MEMORY, offset, array.strides)
        return view, stream.ptr, (pointer.device_id, stream, None)

    def _view_of_tensor(self, tensor: Any, name: str | None) -> Any:
        """Checking a tensor takes ten times as long as a call, so it is done once for its kind.

        The dispatch keys tell its device and layout, and every way in which it can be lazy.
        """
        keys = sys.modules["torch"]._C._dispatch_keys(tensor).raw_repr()
        kind: Any = (type(tensor), keys, tensor.dtype)
        dtype = self._tensor_dtypes.get(kind)
        if dtype is None:
            if (view := self.adapt(tensor, name)) is not None:
                self._tensor_dtypes[kind] = (view[0] if tensor.is_cuda else view).dtype
            return view
        if not tensor.numel():
            return None if tensor.is_cuda else np.empty(tensor.shape, dtype)
        storage, itemsize = tensor.untyped_storage(), dtype.itemsize
        start = storage.data_ptr() - LOWEST_ADDRESS
        memory = ALL_MEMORY[start : start + storage.nbytes()]
        strides = None if tensor.is_contiguous() else tuple(map(itemsize.__mul__, tensor.stride()))
        offset = tensor.storage_offset() * itemsize
        if not memory:  # NumPy checks that a view lies inside it, unless it is empty
            return self.adapt(tensor, name)
        try:
            view = TensorView(tensor.shape, dtype, memory, offset, strides)
        except (TypeError, ValueError):
            return self.adapt(tensor, name)
        view.storage, view.storage_address = storage, start + LOWEST_ADDRESS
        if not tensor.is_cuda:
            return view
        device = tensor.get_device()
        stream = sys.modules["torch"].cuda.current_stream(device)
        return (
            (view, stream.cuda_stream, (device, None, stream))
            if device == self._gpu.device
            else None
        )


def _view_of(buffer: Buffer) -> NDArray[Any]:
    offset = max(buffer.address - LOWEST_ADDRESS, 0)
    view = np.ndarray(buffer.shape, buffer.dtype, ALL_MEMORY, offset, buffer.strides)
    view.flags.writeable = buffer.writable
    if not is_tensor(buffer.array):
        return view
    of_tensor = view.view(TensorView)
    of_tensor.storage = buffer.array.untyped_storage()
    of_tensor.storage_address = of_tensor.storage.data_ptr()
    return of_tensor


def new_gpu_array(like: tuple[Any, Any], layout: tuple[Any, DType]) -> tuple[Any, NDArray[Any]]:
    x, streams = like
    array, buffer = cuda.new_array(Template(*layout, is_tensor(x), True), Streams(*streams))
    return array, _view_of(buffer)


def new_tensor(shape: tuple[int, ...], dtype: DType) -> Any:
    return _tensor_maker(dtype)(shape)


@functools.cache
def _tensor_maker(dtype: DType) -> Callable[..., Any]:
    torch = importlib.import_module("torch")
    return functools.partial(torch.empty, dtype=getattr(torch, dtype.name), device="cpu")
