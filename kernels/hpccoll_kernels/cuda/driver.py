"""Loads and launches kernels with the CUDA driver.

Numba's own launcher takes several times as long as a small kernel runs, and keeps its own idea of
the current device. Going round it also means that Numba is not imported when the cache is warm.
"""

import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import driver

from hpccoll_kernels import native, store
from hpccoll_kernels.cuda.launch import Capability, Launch
from hpccoll_kernels.reduction import Reduction
from hpccoll_kernels.user_op import UserOp

THREADS_PER_BLOCK = 256
MOST_BLOCKS = 2**31 - 1
NO_SHARED_MEMORY = 0
NO_EXTRA_OPTIONS = 0


@cache
def launcher(reduction: Reduction, capacity: int) -> Launch:
    def compile_ptx(capability: Capability, name: str) -> str:
        from hpccoll_kernels.cuda import compiler  # imports Numba

        return compiler.compile_ptx(reduction, capacity, capability, name)

    is_stored = not isinstance(reduction.op, UserOp)
    return Kernel(f"{reduction.name}_from_{capacity}", compile_ptx, is_stored=is_stored).launch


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

    `compile_ptx` is given the capability and the entry's name. `sources` are the files and folders
    beyond this one that define the kernel.
    """

    def __init__(
        self,
        name: str,
        compile_ptx: Callable[[Capability, str], str],
        *sources: Path,
        is_stored: bool = True,
    ) -> None:
        self._name = f"hpccoll_{name}"
        self._compile_ptx = compile_ptx
        self._is_stored = is_stored
        self._sources = (Path(__file__).parent, *sources)
        self._functions: dict[int, Any] = {}  # by context

    def launch(self, threads: int, stream: int, arguments: Sequence[int]) -> None:
        # With a thread for each pack, the hardware's scheduler balances the load.
        grid = (min(-(-threads // THREADS_PER_BLOCK), MOST_BLOCKS), 1, 1)
        block = (THREADS_PER_BLOCK, 1, 1)
        function = self._function()
        parameters = _parameter_block(len(arguments))
        with parameters.lock:
            pointers = parameters.fill(arguments)
            outcome = driver.cuLaunchKernel(
                function, *grid, *block, NO_SHARED_MEMORY, stream, pointers, NO_EXTRA_OPTIONS
            )
        _result(outcome)

    def _function(self) -> Any:
        context = int(_result(driver.cuCtxGetCurrent()))
        if context not in self._functions:
            if not context:
                raise RuntimeError("this thread has no current CUDA context; select a device first")
            module = _result(driver.cuModuleLoadData(self._cubin(_current_capability())))
            function = _result(driver.cuModuleGetFunction(module, self._name.encode()))
            self._functions[context] = function
        return self._functions[context]

    def _cubin(self, capability: Capability) -> bytes:
        def build() -> bytes:
            from hpccoll_kernels.cuda import compiler  # imports Numba

            return compiler.assemble(self._compile_ptx(capability, self._name), capability)

        if not self._is_stored:
            return build()
        major, minor = capability
        platform = f"sm_{major}{minor}-driver_{_result(driver.cuDriverGetVersion())}"
        version = native.version_of(*self._sources)
        return store.fetch(f"{self._name}-{platform}-{version}.cubin", build)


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
