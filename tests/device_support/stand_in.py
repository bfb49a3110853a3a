"""A GPU made of host memory, behind the executor's seam. Its kernels run in Numba's simulator.

Work on a stream happens only once someone has waited for that stream. So an executor that leaves
out a synchronisation reads stale data here every time, where on a real GPU it rarely would.
"""

import contextlib
import ctypes
import itertools
import weakref
from collections import Counter, defaultdict

import numpy as np
from numpy.lib.array_utils import byte_bounds

import hpccoll_kernels.cuda
from hpccoll.arrays.buffer import view_of_addresses
from hpccoll.native.cuda_runtime import Memory

POISON = 0xA5
CALLERS_STREAM = 7
# How often a stream says that it is busy, so that asking is not mistaken for waiting, and work on
# other streams can overtake the slow kinds.
POLLS_TAKEN = {"event": 0, "copy": 1, "kernel": 1, "pack": 20, "caller": 20}


class StandInRuntime:
    def __init__(self, device_count=1):
        self.selected = 0
        self.allocated_bytes = 0
        self.log = []  # the kinds of work done, in order
        self._device_count = device_count
        self._queues = defaultdict(list)
        self._polls = Counter()
        self._blocks = weakref.WeakValueDictionary()
        self._handles = itertools.count(CALLERS_STREAM + 1)

    def device_count(self):
        return self._device_count

    def select_device(self, device):
        self.selected = device

    def current_device(self):
        return self.selected

    def device_of(self, address):
        bounds = map(byte_bounds, self._blocks.values())
        return 0 if any(start <= address < stop for start, stop in bounds) else None

    def on_device(self, device):
        return contextlib.nullcontext()

    def adopt(self, block):
        self._blocks[id(block)] = block
        return block

    def allocate(self, nbytes):
        memory = self.allocate_pinned(nbytes)
        self.adopt(memory.owner)
        return memory

    def allocate_pinned(self, nbytes):
        self.allocated_bytes += nbytes
        block = np.full(nbytes, POISON, np.uint8)
        return Memory(block.ctypes.data, nbytes, block)

    def new_array(self, shape, dtype):
        return StandInArray(self.adopt(np.empty(shape, dtype)))

    def new_stream(self):
        return next(self._handles)

    def enqueue(self, stream, kind, work):
        self._queues[stream].append((kind, work))

    def is_idle(self, stream):
        self._polls[stream] += 1
        if self._polls[stream] <= sum(POLLS_TAKEN[kind] for kind, _ in self._queues[stream]):
            return False
        del self._polls[stream]
        for kind, work in self._queues.pop(stream, []):
            self.log.append(kind)
            work()
        return True

    def record(self, stream):
        happened = []
        self.enqueue(stream, "event", lambda: happened.append(True))
        return stream, happened

    def has_happened(self, event):
        stream, happened = event
        return bool(happened) or self.is_idle(stream)

    def forget_queued_work(self):
        self._queues.clear()

    def copy(self, target, source, nbytes, stream):
        self.enqueue(stream, "copy", lambda: ctypes.memmove(target, source, nbytes))

    def copy_strided(self, target, source, stream):
        views = view_of_addresses(target), view_of_addresses(source)
        self.enqueue(stream, "pack", lambda: np.copyto(*views))

    def launch(self, kernel, sources, target, count, stream):
        op, source_dtype, target_dtype, divisor = kernel
        arguments = (op, source_dtype, target_dtype, sources, target, count, divisor, stream)
        if count:
            self.enqueue(stream, "kernel", lambda: hpccoll_kernels.cuda.reduce(*arguments))


class StandInArray:
    """Shows hpccoll nothing but the CUDA array interface."""

    def __init__(self, memory):
        self.memory = memory
        self.dtype = memory.dtype

    @property
    def __cuda_array_interface__(self):
        return {**self.memory.__array_interface__, "stream": CALLERS_STREAM}

    def __getitem__(self, index):
        return StandInArray(self.memory[index])

    def transpose(self):
        return StandInArray(self.memory.transpose())
