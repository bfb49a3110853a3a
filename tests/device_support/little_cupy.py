"""As much of CuPy as hpccoll uses, on the stand-in driver.

Arithmetic waits for the current stream alone, and then is NumPy's. So it sees no work that is
queued on other streams, as on a GPU.
"""

import ctypes
import functools
import math
import sys
import threading
from types import ModuleType, SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from device_support.driver import POISON

DEFAULT_STREAM = 0
driver = None
_thread = threading.local()


class Stream:
    def __init__(self, non_blocking=False, ptr=None):
        self.ptr = driver.new_stream() if ptr is None else ptr

    def __enter__(self):
        _streams().append(self)
        return self

    def __exit__(self, *_):
        _streams().pop()

    def synchronize(self):
        driver.synchronise(self.ptr)


def _streams():
    return vars(_thread).setdefault("streams", [Stream(ptr=DEFAULT_STREAM)])


def get_current_stream(_device=None):
    return _streams()[-1]


class Device:
    """Like CuPy's, it makes a context on the GPU that it returns to."""

    def __init__(self, device=None):
        self.id = driver.current_device() if device is None else device
        self.pci_bus_id = f"{self.id} of rank {driver.rank}"

    def use(self):
        driver.set_device(self.id)

    def synchronize(self):
        driver.synchronise()

    def __enter__(self):
        self._previous = driver.current_device()
        self.use()

    def __exit__(self, *_):
        driver.set_device(self._previous)


class Array(NDArrayOperatorsMixin):
    """`memory` is its content just now, and `stream` the one that it was allocated on."""

    def __init__(self, shape, dtype, memptr, strides=None):
        owner, offset = memptr
        memory = (ctypes.c_byte * owner.nbytes).from_address(owner.address)
        memory.owner = owner
        self._take(np.ndarray(shape, dtype, memory, offset, strides), driver.current_device())

    def _take(self, memory, device):
        self.memory, self.stream = memory, get_current_stream().ptr
        self.data = SimpleNamespace(ptr=memory.ctypes.data * bool(memory.size), device_id=device)
        self.device = Device(device)
        for name in ("dtype", "ndim", "shape", "strides", "size", "nbytes", "itemsize", "flags"):
            setattr(self, name, getattr(memory, name))

    def get(self):
        get_current_stream().synchronize()
        return self.memory.copy("K")

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        result = _computing(getattr(ufunc, method))(*inputs, **options)
        return options["out"][0] if "out" in options else result

    def __array_function__(self, function, _types, arguments, options):
        return _computing(function)(*arguments, **options)

    def __deepcopy__(self, _memo):
        return self.copy()

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        value = getattr(self.memory, name)
        return _computing(value) if callable(value) else _on_gpu(value)

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, Array | np.ndarray | list) for part in parts):
            return _computing(self.memory.__getitem__)(index)
        return _wrap(self.memory[(*parts, ...) if Ellipsis not in parts else parts], self.device.id)

    def __setitem__(self, index, value):
        _computing(self.memory.__setitem__)(index, value)

    def __len__(self):
        return len(self.memory)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())


def _wrap(memory, device):
    array = Array.__new__(Array)
    array._take(memory, device)
    return array


def _on_gpu(value):
    if isinstance(value, tuple):
        return tuple(map(_on_gpu, value))
    if not isinstance(value, np.ndarray | np.generic):
        return value
    memory = driver.adopt(np.asarray(value))
    device = driver.device_of(memory.ctypes.data)
    return _wrap(memory, driver.current_device() if device is None else device)


def _on_host(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_on_host, value))
    return value.memory if isinstance(value, Array) else value


def _computing(function):
    def compute(*arguments, **options):
        get_current_stream().synchronize()
        options = {name: _on_host(value) for name, value in options.items()}
        return _on_gpu(function(*_on_host(arguments), **options))

    return compute


def asarray(values, dtype=None):
    if isinstance(values, Array):
        return values if dtype in (None, values.dtype) else values.astype(dtype)
    return _on_gpu(np.array(values, dtype))


def empty(shape, dtype=float):
    memory = np.empty(shape, dtype)
    memory.reshape(-1).view(np.uint8).fill(POISON)
    return _on_gpu(memory)


def copyto(target, source):
    driver.enqueue(
        get_current_stream().ptr, functools.partial(np.copyto, target.memory, source.memory)
    )


def from_dlpack(producer):
    """The producer is one of a test's. Like CuPy, this ignores whether it is read-only."""
    producer.__dlpack__(stream=get_current_stream().ptr)
    return producer.array


def _numpys(name):
    value = getattr(np, name)
    if name.startswith("_"):
        raise AttributeError(name)
    return value if isinstance(value, type) or not callable(value) else _computing(value)


def _erf(x):
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def install(stand_in):
    global driver
    driver = stand_in
    cupy = ModuleType("cupy")
    cupy.__spec__ = sys.modules[__name__].__spec__
    cupy.__getattr__ = _numpys
    cupy.ndarray, cupy.asarray, cupy.empty = Array, asarray, empty
    cupy.copyto, cupy.from_dlpack = copyto, from_dlpack
    cupy.cuda = SimpleNamespace(
        Device=Device,
        Stream=Stream,
        get_current_stream=get_current_stream,
        UnownedMemory=lambda _address, _nbytes, owner, _device: owner,
        MemoryPointer=lambda memory, offset: (memory, offset),
        runtime=SimpleNamespace(
            getDevice=stand_in.current_device,
            getDeviceProperties=lambda _device: {"name": b"simulated GPU"},
        ),
    )
    sys.modules["cupy"] = cupy
    sys.modules["cupyx.scipy.special"] = SimpleNamespace(erf=_computing(_erf))
    return cupy
