"""As much of CuPy as moving tokens uses, on the stand-in GPU."""

import contextlib
import functools
import sys
from types import ModuleType, SimpleNamespace

import numpy as np

from device_support.stand_in import CALLERS_STREAM, POISON
from hpccoll_kernels.rows import cuda as row_kernels


def install(runtime, monkeypatch):
    """Row kernels wait on their stream like all other work, so a missing wait reads poison."""
    pool = []  # as with CuPy's, a dropped block stays valid for the work already queued

    def queued(kernel, *arguments):
        runtime.enqueue(arguments[-1], "kernel", lambda: kernel(*arguments))

    class Array:
        device = SimpleNamespace(id=0)

        def __init__(self, memory):
            self.memory = memory
            self.data = SimpleNamespace(ptr=memory.ctypes.data, device_id=0)
            for name in ("dtype", "ndim", "shape", "strides"):
                setattr(self, name, getattr(memory, name))

        def __len__(self):
            return len(self.memory)

        def __getitem__(self, index):
            return Array(self.memory[index])

        def get(self):
            while not runtime.is_idle(CALLERS_STREAM):
                pass
            return self.memory.copy("K")

        def copy(self, order):
            return asarray(self.get().copy(order))

    def asarray(values):
        pool.append(runtime.adopt(values.copy("K")))
        return Array(pool[-1])

    def empty(shape, dtype):
        array = asarray(np.empty(shape, dtype))
        array.memory.view(np.uint8).fill(POISON)
        return array

    cupy = ModuleType("cupy")
    cupy.ndarray, cupy.asarray, cupy.empty = Array, asarray, empty
    cupy.cuda = SimpleNamespace(
        Device=contextlib.nullcontext,
        get_current_stream=lambda device: SimpleNamespace(ptr=CALLERS_STREAM),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    for name in row_kernels.__all__:
        monkeypatch.setattr(
            row_kernels, name, functools.partial(queued, getattr(row_kernels, name))
        )
    return cupy
