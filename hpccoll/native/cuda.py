"""The CUDA driver, which is called by address from here and from compiled code, and CuPy's part.

Contexts are pushed and popped, since the runtime's `cudaSetDevice` would make one on each GPU that
it returns to.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import math
import weakref
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from hpccoll.arrays import adapt
from hpccoll.arrays.buffer import Buffer, Template
from hpccoll.arrays.devices import Streams
from hpccoll.errors import HpccollError, LaunchError
from hpccoll.native.gpu_layout import CUDA_ERROR_NOT_READY, CUDA_SUCCESS, NO_FLAGS

PACKAGE_OF_MODULE = {"cupy": "CuPy", "numba_cuda": "numba-cuda"}
WIDEST_WORD_BYTES = 8

# As in cuda.h, with which a test compares them.
CU_EVENT_DISABLE_TIMING = 2
CU_EVENT_INTERPROCESS = 4
CU_IPC_HANDLE_SIZE = 64
CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1
CU_MEMHOSTALLOC_PORTABLE = 1
CU_MEMORYTYPE_DEVICE = 2
CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_STREAM_NON_BLOCKING = 1


class IpcHandle(ctypes.Structure):
    """Of memory or of an event."""

    _fields_ = (("reserved", ctypes.c_ubyte * CU_IPC_HANDLE_SIZE),)


SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuCtxGetDevice": (POINTER(c_int),),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuPointerGetAttribute": (c_void_p, c_int, c_uint64),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemcpyAsync": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuStreamQuery": (c_void_p,),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventDestroy_v2": (c_void_p,),
    "cuEventQuery": (c_void_p,),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuIpcGetMemHandle": (POINTER(IpcHandle), c_uint64),
    "cuIpcOpenMemHandle_v2": (POINTER(c_uint64), IpcHandle, c_uint),
    "cuIpcCloseMemHandle": (c_uint64,),
    "cuIpcGetEventHandle": (POINTER(IpcHandle), c_void_p),
    "cuIpcOpenEventHandle": (POINTER(c_void_p), IpcHandle),
}


class CudaError(HpccollError):
    pass


class Resource:
    """Memory, a stream or an event, which is released with this object."""

    def __init__(self, address: int, nbytes: int = 0) -> None:
        self.address = address
        self.nbytes = nbytes


class Cuda:
    """Streams, events and contexts are the driver's handles.

    Whatever allocates or queues work needs its GPU to be the current one.
    """

    def __init__(self, address_of: Callable[[str], int]) -> None:
        self.addresses = {name: address_of(name) for name in SIGNATURES}
        self._functions = {
            name: ctypes.CFUNCTYPE(c_int, *SIGNATURES[name])(address)
            for name, address in self.addresses.items()
        }
        self._contexts: dict[int, int] = {}
        self.is_selected = False  # the program has asked for a GPU
        self.call("cuInit", NO_FLAGS)

    def call(self, name: str, *arguments: object) -> None:
        if code := self._functions[name](*arguments):
            raise CudaError(f"{name} failed with {self.name_of(code)}")

    def result(self, name: str, *arguments: object) -> Any:
        """Call a function whose first parameter is its result."""
        result = SIGNATURES[name][0]._type_()
        self.call(name, ctypes.byref(result), *arguments)
        return bytes(result) if isinstance(result, IpcHandle) else result.value or 0

    def name_of(self, code: int) -> str:
        name = c_char_p()
        self._functions["cuGetErrorName"](code, ctypes.byref(name))
        return name.value.decode() if name.value else f"CUDA error {code}"

    def device_count(self) -> int:
        return int(self.result("cuDeviceGetCount"))

    def select_device(self, device: int) -> None:
        """Make `device` this thread's, for the array libraries too."""
        self.context_of(device)
        _cupy().cuda.Device(device).use()

    def current_device(self) -> int:
        return int(self.result("cuCtxGetDevice")) if self.result("cuCtxGetCurrent") else 0

    def device_of(self, address: int) -> int | None:
        """Return None if the address is not a GPU's."""
        get, value = self._functions["cuPointerGetAttribute"], c_int()
        code = get(ctypes.byref(value), CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
        if code != CUDA_SUCCESS or value.value != CU_MEMORYTYPE_DEVICE:
            return None
        attribute = CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        self.call("cuPointerGetAttribute", ctypes.byref(value), attribute, address)
        return value.value

    def context_of(self, device: int) -> int:
        if device not in self._contexts:
            self._contexts[device] = self.result("cuDevicePrimaryCtxRetain", device)
        return self._contexts[device]

    def on_device(self, device: int) -> contextlib.AbstractContextManager[None]:
        return self._in_context(self.context_of(device))

    @contextlib.contextmanager
    def _in_context(self, context: int) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self.result("cuCtxPopCurrent_v2")

    # Neither comes from CuPy's pools, whose blocks may still be in use on the caller's stream.
    def allocate(self, nbytes: int) -> Resource:
        return self.owning(self.result("cuMemAlloc_v2", max(nbytes, 1)), "cuMemFree_v2", nbytes)

    def allocate_pinned(self, nbytes: int) -> Resource:
        address = self.result("cuMemHostAlloc", max(nbytes, 1), CU_MEMHOSTALLOC_PORTABLE)
        return self.owning(address, "cuMemFreeHost", nbytes)

    def new_stream(self) -> Resource:
        """It waits for no other. CuPy would destroy its own in whichever context is current."""
        return self.owning(
            self.result("cuStreamCreate", CU_STREAM_NON_BLOCKING), "cuStreamDestroy_v2"
        )

    def new_event(self, is_shared: bool = False) -> Resource:
        flags = CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS * is_shared
        return self.owning(self.result("cuEventCreate", flags), "cuEventDestroy_v2")

    def owning(self, address: int, release: str, nbytes: int = 0) -> Resource:
        resource = Resource(address, nbytes)
        context = self.result("cuCtxGetCurrent")
        weakref.finalize(resource, self._release, release, address, context).atexit = False
        return resource

    def _release(self, name: str, address: int, context: int) -> None:
        """It fails in a forked child and after a fault, and nothing is left to release then."""
        with contextlib.suppress(CudaError), self._in_context(context):
            self.call(name, address)

    def record(self, stream: int) -> Resource:
        """Return an event that happens once the work now on `stream` is done."""
        event = self.new_event()
        self.call("cuEventRecord", event.address, stream)
        return event

    def has_happened(self, event: Resource) -> bool:
        return self._is_ready("cuEventQuery", event.address)

    def is_idle(self, stream: int) -> bool:
        return self._is_ready("cuStreamQuery", stream)

    def _is_ready(self, name: str, handle: int) -> bool:
        code = self._functions[name](handle)
        if code not in (CUDA_SUCCESS, CUDA_ERROR_NOT_READY):
            raise CudaError(f"{name} failed with {self.name_of(code)}")
        return bool(code == CUDA_SUCCESS)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        if nbytes:
            self.call("cuMemcpyAsync", target, source, nbytes, stream)

    def copy_strided(self, target: Buffer, source: Buffer, stream: Any) -> None:
        """`stream` is from `new_cupy_stream`."""
        with stream:
            _cupy().copyto(self.as_words(target, source), self.as_words(source, target))

    def as_words(self, buffer: Buffer, *others: Buffer) -> Any:
        """View each element as a row of unsigned words, which CuPy can copy whatever the dtype.

        The words are as wide as `others` allow too.
        """
        offsets = [offset for each in (buffer, *others) for offset in (each.address, *each.strides)]
        word_bytes = math.gcd(WIDEST_WORD_BYTES, buffer.dtype.itemsize, *offsets)
        shape = (*buffer.shape, buffer.dtype.itemsize // word_bytes)
        strides = (*buffer.strides, word_bytes)
        reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
        bytes_before = -sum(reach for reach in reaches if reach < 0)
        memory = Resource(buffer.address - bytes_before, sum(map(abs, reaches)) + word_bytes)
        return self.as_array(memory, shape, f"u{word_bytes}", bytes_before, strides)

    def as_array(
        self, memory: Resource, shape: Any, dtype: Any, offset: int = 0, strides: Any = None
    ) -> Any:
        """Return a CuPy array in `memory`, which it keeps alive."""
        cuda = _cupy().cuda
        unowned = cuda.UnownedMemory(memory.address, memory.nbytes, memory, self.current_device())
        return _cupy().ndarray(shape, dtype, cuda.MemoryPointer(unowned, offset), strides)


def _cupy() -> Any:
    return importlib.import_module("cupy")


def new_cupy_stream() -> Any:
    """Return a CuPy stream that waits for no other. Its `ptr` is the driver's handle."""
    return _cupy().cuda.Stream(non_blocking=True)


def new_array(template: Template, streams: Streams | None = None) -> tuple[Any, Buffer]:
    """Return a call's result and its buffer, as if the caller had allocated it at the call.

    An array library's pool reuses memory in the order of the stream that it was allocated on.
    """
    if not template.on_device:
        array = adapt.new_host_array(template)
        return array, adapt.describe(array, "out")
    cuda, streams = load(), streams or Streams.current()
    device = cuda.current_device() if streams.device is None else streams.device
    with cuda.on_device(device), streams.made_current(template.is_torch):
        if template.is_torch:
            array = adapt.new_tensor(template, f"cuda:{device}")
        else:
            array = _cupy().empty(template.shape, template.dtype)
        return array, adapt.describe(array, "out")


def is_selected() -> bool:
    return load.cache_info().currsize > 0 and load().is_selected


def find_driver() -> Callable[[str], int]:
    """Return a function that gives the address of each of the driver's. Tests replace this."""
    missing = [
        package
        for module, package in PACKAGE_OF_MODULE.items()
        if importlib.util.find_spec(module) is None
    ]
    if missing:
        raise LaunchError(
            f"using a GPU needs {' and '.join(missing)}: install hpccoll with the extra "
            "cuda12 or cuda13, whichever matches the driver"
        )
    library = ctypes.CDLL("libcuda.so.1")
    return lambda name: ctypes.cast(getattr(library, name), c_void_p).value or 0


@cache
def load() -> Cuda:
    """Raise `LaunchError` if something is missing, and say what."""
    try:
        return Cuda(find_driver())
    except (AttributeError, CudaError, OSError) as error:
        raise LaunchError(f"this process can use no GPU: {error}") from None
