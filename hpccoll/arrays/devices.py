"""Arrays in GPU memory: CuPy's, and any with the CUDA array interface or DLPack."""

import importlib.util
import sys
from typing import Any

import numpy as np

from hpccoll.arrays.buffer import Buffer, dense_strides
from hpccoll.arrays.dtypes import DType

DLPACK_CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged
LEGACY_DEFAULT_STREAM = 1


def describe(array: Any, name: str) -> Buffer | None:
    """Return None if `array` is not in GPU memory."""
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        return _from_cupy(array)
    if interface := getattr(array, "__cuda_array_interface__", None):
        return _from_interface(array, interface, name)
    if hasattr(array, "__dlpack_device__"):
        device_type, _ = array.__dlpack_device__()
        if device_type in DLPACK_CUDA_DEVICE_TYPES:
            return _from_dlpack(array, name)
    return None


def _from_cupy(array: Any) -> Buffer:
    stream = sys.modules["cupy"].cuda.get_current_stream(array.data.device_id).ptr
    return Buffer(
        array.data.ptr, array.shape, array.strides, array.dtype, True, array, True, stream
    )


def _from_interface(array: Any, interface: dict[str, Any], name: str) -> Buffer:
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked array, which cannot be sent")
    dtype = _interface_dtype(array, interface)
    shape = tuple(interface["shape"])
    strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
    address, is_read_only = interface["data"]
    # Version 3 names the stream, or gives None for an array that is ready. Older ones do neither.
    stream = interface.get("stream", LEGACY_DEFAULT_STREAM)
    return Buffer(address or 0, shape, strides, dtype, not is_read_only, array, True, stream)


def _interface_dtype(array: Any, interface: dict[str, Any]) -> DType:
    dtype: DType = np.dtype(interface["typestr"])
    if dtype.kind != "V":
        return dtype
    # To the interface, bfloat16 and records are mere bytes.
    own = getattr(array, "dtype", None)
    if isinstance(own, np.dtype):
        return own
    fields = interface.get("descr", [])
    return np.dtype(fields) if any(field_name for field_name, *_ in fields) else dtype


def _from_dlpack(array: Any, name: str) -> Buffer:
    if importlib.util.find_spec("cupy") is None:
        raise TypeError(f"{name} is a device array, which needs hpccoll's extra cuda12 or cuda13")

    import cupy

    # The exchange orders the producer's work before CuPy's current stream.
    return _from_cupy(cupy.from_dlpack(array))
