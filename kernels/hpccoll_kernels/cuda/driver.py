"""Loads and launches kernels with the CUDA driver.

Numba's own launcher takes several times as long as a small kernel runs, and keeps its own idea of
the current device. Going round it also means that the program need not import Numba.
"""

import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from cuda.bindings import driver

from hpccoll_kernels import compile_client, native, store
from hpccoll_kernels.cuda.launch import Capability, Launch
from hpccoll_kernels.reduction import Reduction
from hpccoll_kernels.user_op import UserOp

THREADS_PER_BLOCK = 256
MOST_BLOCKS = 2**31 - 1
NO_SHARED_MEMORY = 0
NO_EXTRA_OPTIONS = 0


def launcher(reduction: Reduction, capacity: int) -> Launch:
    return _kernel(reduction, capacity).launch


def function(reduction: Reduction, capacity: int) -> int:
    return int(_kernel(reduction, capacity).function())


@cache
def _kernel(reduction: Reduction, capacity: int) -> "Kernel":
    name = f"{reduction.name}_from_{capacity}"
    build = (f"{__package__}.compiler:compile_ptx", reduction, capacity)
    if isinstance(reduction.op, UserOp):
        compile_here = partial(reduction.op.compile, reduction.source.name)
        return Kernel(name, build, compile_here=compile_here)
    return Kernel(name, build)


@contextlib.contextmanager
def scratch(size: int, stream: int) -> Iterator[int]:
    """Lend device memory to the work that is queued on `stream` meanwhile."""
    address = _result(driver.cuMemAllocAsync(size, stream))
    try:
        yield int(address)
    finally:
        _result(driver.cuMemFreeAsync(address, stream))


class Kernel:
    """A kernel that is compiled only if the cache lacks it, and loaded once for each context.

    `build` is a function as "module:name", and its first arguments. It is also given the capability
    and the entry's name, and returns PTX. `sources` are the files and folders beyond this one that
    define the kernel. `compile_here` takes the place of the cache and the compile server.
    """

    def __init__(
        self,
        name: str,
        build: tuple[Any, ...],
        *sources: Path,
        compile_here: Callable[..., bytes] | None = None,
    ) -> None:
        self._name = f"hpccoll_{name}"
        self._build = build
        self._compile_here = compile_here
        self._sources = (Path(__file__).parent, *sources)
        self._functions: dict[int, Any] = {}  # by context

    def launch(self, threads: int, stream: int, arguments: Sequence[int]) -> None:
        # With a thread for each pack, the hardware's scheduler balances the load.
        grid = (min(-(-threads // THREADS_PER_BLOCK), MOST_BLOCKS), 1, 1)
        block = (THREADS_PER_BLOCK, 1, 1)
        function = self.function()
        parameters = _parameter_block(len(arguments))
        with parameters.lock:
            pointers = parameters.fill(arguments)
            outcome = driver.cuLaunchKernel(
                function, *grid, *block, NO_SHARED_MEMORY, stream, pointers, NO_EXTRA_OPTIONS
            )
        _result(outcome)

    def function(self) -> Any:
        context = int(_result(driver.cuCtxGetCurrent()))
        if context not in self._functions:
            if not context:
                raise RuntimeError("this thread has no current CUDA context; select a device first")
            module = _result(driver.cuModuleLoadData(self._cubin(_current_capability())))
            function = _result(driver.cuModuleGetFunction(module, self._name.encode()))
            self._functions[context] = function
        return self._functions[context]

    def _cubin(self, capability: Capability) -> bytes:
        build = (f"{__package__}.compiler:cubin", self._build, capability, self._name)
        if self._compile_here is not None:
            return self._compile_here(*build)
        major, minor = capability
        platform = f"sm_{major}{minor}-driver_{_result(driver.cuDriverGetVersion())}"
        version = native.version_of(*self._sources)
        file_name = f"{self._name}-{platform}-{version}.cubin"
        return store.fetch(file_name, partial(compile_client.run, *build))


class _ParameterBlock:
    """The driver takes an array of pointers to the arguments, and copies them before it returns."""

    def __init__(self, count: int) -> None:
        self.lock = threading.Lock()
        self._layout = struct.Struct(f"{count}q")
        self._values = (ctypes.c_int64 * count)()
        first, step = ctypes.addressof(self._values), ctypes.sizeof(ctypes.c_int64)
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + count * step, step))

    def fill(self, arguments: Sequence[int]) -> int:
        self._layout.pack_into(self._values, 0, *arguments)
        return ctypes.addressof(self._pointers)


_parameter_block = cache(_ParameterBlock)


def _current_capability() -> Capability:
    device = _result(driver.cuCtxGetDevice())
    attributes = driver.CUdevice_attribute
    major = attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    minor = attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
    return (
        _result(driver.cuDeviceGetAttribute(major, device)),
        _result(driver.cuDeviceGetAttribute(minor, device)),
    )


def _result(outcome: tuple[Any, ...]) -> Any:
    """Unwrap what a driver call returns: its status, then its result if it has one."""
    status = outcome[0]
    if status:  # success is zero
        raise RuntimeError(f"the CUDA driver reported {status.name} for a kernel")
    return outcome[-1]
