"""Arrays in GPU memory: CuPy's, and any with the CUDA array interface or DLPack."""

import contextlib
import ctypes
import importlib.util
import sys
from typing import Any, NamedTuple, Self

import numpy as np

from hpccoll.arrays.buffer import Buffer, dense_strides
from hpccoll.arrays.dtypes import DType

DEVICES = ("cpu", "cuda")
DLPACK_CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged
LEGACY_DEFAULT_STREAM = 1
DLPACK_VERSION, DLPACK_NO_SYNC, DLPACK_READ_ONLY = (1, 0), -1, 1
DLPACK_FLAGS_OFFSET = 24  # in a DLManagedTensorVersioned, after its version, context and deleter


class Streams(NamedTuple):
    """The array libraries' current streams at a call, for a result that is allocated later."""

    device: int | None = None
    of_cupy: Any = None
    of_torch: Any = None

    @classmethod
    def current(cls, device: int | None = None) -> Self:
        """Without a `device`, it is the current one. No library is imported or started."""
        cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
        of_cupy = of_torch = None
        if cupy is not None:
            with contextlib.suppress(RuntimeError):  # there is no GPU
                device = cupy.cuda.runtime.getDevice() if device is None else device
                of_cupy = cupy.cuda.get_current_stream(device)
        if torch is not None and torch.cuda.is_initialized():
            of_torch = torch.cuda.current_stream(device)
            device = of_torch.device.index
        return cls(device, of_cupy, of_torch)

    def made_current(self, is_torch: bool) -> contextlib.AbstractContextManager[Any]:
        """Their GPU must be the current one."""
        if is_torch and self.of_torch is not None:
            return sys.modules["torch"].cuda.stream(self.of_torch)  # type: ignore[no-any-return]
        return contextlib.nullcontext() if is_torch or self.of_cupy is None else self.of_cupy


def check_device(device: Any) -> str:
    if not isinstance(device, str) or device not in DEVICES:
        raise ValueError(f"device must be one of {', '.join(DEVICES)}, not {device!r}")
    return device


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
    return _from_cupy(cupy.from_dlpack(array))._replace(writable=not _is_read_only(array))


def _is_read_only(array: Any) -> bool:
    """CuPy ignores the flag, which only DLPack 1.0 and later have."""
    try:
        capsule = array.__dlpack__(stream=DLPACK_NO_SYNC, max_version=DLPACK_VERSION)
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(
            capsule, b"dltensor_versioned"
        )
    except (TypeError, ValueError):
        return False
    return bool(ctypes.c_uint64.from_address(tensor + DLPACK_FLAGS_OFFSET).value & DLPACK_READ_ONLY)
