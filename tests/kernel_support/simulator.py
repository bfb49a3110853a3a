"""Runs the CUDA kernels in Numba's simulator: the same body and operators, on NumPy arrays."""

import contextlib
import ctypes
import functools
import operator
import sys
import threading

import numpy as np
from numba import config, cuda

from hpccoll_kernels.cuda import kernel, launch
from hpccoll_kernels.cuda.intrinsics import WARP_THREADS
from hpccoll_kernels.cuda.packs import ACCESS_BYTES, Packing
from hpccoll_kernels.exact import cuda as exact_launch
from hpccoll_kernels.exact import cuda_kernels as exact_kernels
from hpccoll_kernels.rows import cuda as row_launch
from hpccoll_kernels.rows import cuda_kernels as row_kernels
from hpccoll_kernels.rows.steps import RowSteps
from hpccoll_kernels.steps import Steps
from hpccoll_kernels.user_op import UserOp

# Each simulated thread is a real one, so the grid is tiny and the kernel strides over it.
BLOCKS = 2
THREADS_PER_BLOCK = 2
WARP_TIMEOUT_SECONDS = 60

_one_kernel_at_a_time = threading.Lock()  # the simulator keeps its state in globals


def install():
    """Make all the kernels work at once, on host addresses, ignoring the stream."""
    if not config.ENABLE_CUDASIM:
        raise RuntimeError("set NUMBA_ENABLE_CUDASIM=1 before Numba is imported")
    launch.runtime = SimulatedRuntime
    row_launch.launcher = _row_launcher
    exact_launch.launcher = exact_launcher


class SimulatedRuntime:
    def launcher(self, reduction, capacity):
        pack_length = Packing(reduction).length
        pack_steps = _steps(reduction, pack_length, alignment=ACCESS_BYTES)
        element_steps = _steps(reduction, 1, alignment=1)
        simulated = cuda.jit(kernel.define(pack_steps, element_steps, pack_length, capacity))

        def run(threads, stream, arguments):
            assert threads > 0, "a GPU refuses an empty grid"
            sources, scalars = arguments[:capacity], arguments[capacity:]
            with _one_kernel_at_a_time:
                simulated[BLOCKS, THREADS_PER_BLOCK](tuple(sources), *scalars)

        return run

    @contextlib.contextmanager
    def scratch(self, size, stream):
        memory = np.empty(size, np.uint8)
        yield memory.ctypes.data


class Warp:
    """Lets the threads of a one-warp block swap values, which the simulator cannot."""

    def __init__(self):
        self._barrier = threading.Barrier(WARP_THREADS, timeout=WARP_TIMEOUT_SECONDS)
        self._values = [None] * WARP_THREADS

    def swap(self, value, distance):
        lane = threading.current_thread().threadIdx.x  # only kernels see `cuda.threadIdx`
        self._values[lane] = value
        self._barrier.wait()
        theirs = self._values[lane ^ distance]
        self._barrier.wait()
        return theirs


_warp = Warp()


class ArrayLanes(np.ndarray):
    """Adds to NumPy's arrays the few methods of `Lanes` that they lack."""

    def equals(self, other):
        return self == other

    def differs_from(self, other):
        return self != other

    def select(self, if_true, if_false):
        return np.where(self, if_true, if_false).view(ArrayLanes)

    def interleave(self, other):
        return np.column_stack([self, other]).ravel().view(ArrayLanes)

    def from_partner(self, distance):
        return _warp.swap(self, distance)

    def widen_float16(self):
        return self.view(np.float16).astype(np.float32)

    def round_to_float16(self):
        return self.astype(np.float16).view(np.uint16)


def _steps(reduction, pack_length, alignment):
    def memory(element, array, index):
        address = array + index * element.itemsize
        assert address % alignment == 0, "a GPU faults on a misaligned access"
        content = (ctypes.c_byte * (pack_length * element.itemsize)).from_address(address)
        return np.frombuffer(content, element.bits).view(ArrayLanes)

    def load(array, index):
        return reduction.source.decode(memory(reduction.source, array, index).copy())

    def finish(total, divisor):
        return reduction.finish(total, np.array([divisor]))

    def store(array, index, bits):
        memory(reduction.target, array, index)[:] = bits

    def combine(left, right):
        if isinstance(reduction.op, UserOp):
            totals = map(reduction.op.function, left.tolist(), right.tolist())
            return np.array(list(totals), left.dtype).view(ArrayLanes)
        return reduction.operator.combine(left, right)

    steps = (load, combine, finish, store)
    return Steps(*(np.errstate(all="ignore")(step) for step in steps))


@functools.cache
def _row_launcher(name, reduction):
    def steps_for(pack_length):
        return _row_steps(reduction, pack_length, ACCESS_BYTES if pack_length > 1 else 1)

    sum_lanes = np.errstate(all="ignore")(row_kernels.sum_across_warp)
    simulated = cuda.jit(row_kernels.define(name, reduction, steps_for, sum_lanes))
    grid = (1, WARP_THREADS) if name == "dots" else (BLOCKS, THREADS_PER_BLOCK)

    def run(threads, stream, arguments):
        assert threads > 0, "a GPU refuses an empty grid"
        with _one_kernel_at_a_time:
            simulated[grid](*arguments)

    return run


def _row_steps(reduction, pack_length, alignment):
    accumulator = reduction.source.accumulator

    def read(array, index, dtype):
        return np.frombuffer(
            ctypes.string_at(array + index * dtype.itemsize, dtype.itemsize), dtype
        )

    def look_up(table, index):
        return read(table, index, np.dtype(np.int64)).item()

    def zeros():
        return np.zeros(pack_length, accumulator).view(ArrayLanes)

    def weigh(pack, weights, index):
        return pack * read(weights, index, accumulator)

    quiet = (np.errstate(all="ignore")(step) for step in (look_up, zeros, weigh, operator.mul))
    return RowSteps(*_steps(reduction, pack_length, alignment), *quiet)


@functools.cache
def exact_launcher(formats):
    atomic = threading.Lock()

    def loader(form):
        def load(address):
            assert address % form.itemsize == 0, "a GPU faults on a misaligned access"
            content = ctypes.string_at(address, form.itemsize)
            bits = int.from_bytes(content, sys.byteorder, signed=form.is_signed)
            return ctypes.c_int64(bits).value

        return load

    def add_atomically(words, index, amount):
        with atomic:
            (ctypes.c_int64 * (index + 1)).from_address(words)[index] += int(amount)

    simulated = cuda.jit(exact_kernels.define(formats, loader, add_atomically))

    def run(threads, stream, arguments):
        assert threads > 0, "a GPU refuses an empty grid"
        with _one_kernel_at_a_time:
            simulated[BLOCKS, THREADS_PER_BLOCK](*arguments)

    return run
