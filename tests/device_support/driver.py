"""A CUDA driver made of host memory, behind the addresses that hpccoll calls.

Its memory and events are shared between real MPI ranks. A stream's work is put off until someone
waits for it, or until seeded dice say so. So code that leaves out a record or a wait reads stale
data here, where on a real GPU it rarely would.
"""
# ruff: noqa: N802

import ctypes
import gc
import itertools
import mmap
import os
import random
import struct
import threading
import time
import traceback
import weakref
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from hpccoll.native import cuda

POISON = 0xA5
LEGACY_STREAM = 1
FIRST_CONTEXT = 0x1000
MOST_EVENTS = 2**20
MOST_RANKS = 64
HEADER_BYTES = mmap.PAGESIZE  # of an allocation: how often each rank has it open
RECORDED, COMPLETED, WANTED = range(3)  # an event's words
HANDLE = struct.Struct("3q")  # a process, its descriptor, and an event's index
CODES = {
    "CUDA_SUCCESS": 0,
    "CUDA_ERROR_INVALID_VALUE": 1,
    "CUDA_ERROR_INVALID_CONTEXT": 201,
    "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED": 217,
    "CUDA_ERROR_NOT_READY": 600,
    "CUDA_ERROR_LAUNCH_FAILED": 719,
    "CUDA_ERROR_UNKNOWN": 999,
}
NAME_OF_CODE = {code: name.encode() for name, code in CODES.items()}
NOT_READY = CODES["CUDA_ERROR_NOT_READY"]
NEEDS_NO_CONTEXT = ("cuInit", "cuGet", "cuDevice", "cuCtx", "cuPointer", "cuEventQuery")


class Event(NamedTuple):
    words: np.ndarray
    is_shared: bool
    is_imported: bool = False


class Wait(NamedTuple):
    event: Event
    count: int


def mapped(descriptor):
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)


def new_shared(nbytes):
    descriptor = os.memfd_create("stand-in")
    os.ftruncate(descriptor, nbytes)
    return descriptor, mapped(descriptor)


def opened(pid, descriptor):
    with open(f"/proc/{pid}/fd/{descriptor}", "r+b") as file:
        return mapped(file.fileno())


class StandInDriver:
    """Tests steer it by its public attributes.

    Attributes:
        calls: How often each function has been called.
        eagerness: The chance that a random stream takes a step whenever work is queued.
        failing: Functions that return that error, by name.
        faults: What a real driver would have punished.
        ignores: Says of a function's name and arguments whether to skip the call.
        slow_streams: Seconds for which each stream claims to be busy. None stands for the rest.
    """

    def __init__(self, rank, device_count=1):
        self.rank, self.device_count = rank, device_count
        self.calls = Counter()
        self.contexts = set()  # devices that have one
        self.dice = random.Random(rank)
        self.eagerness = 0.0
        self.failing = {}
        self.faults = []
        self.ignores = None
        self.drops_peers_writes = False
        self.slow_streams = {}
        self.kernels = {}
        self.allocations = {}  # by address: the descriptor, and the memory with its header
        self.imports = {}
        self.events = {}
        self._lock = threading.RLock()
        self._thread = threading.local()
        self._handles = itertools.count(100)
        self._queues = defaultdict(deque)
        self._first_asked = {}
        self._pinned = {}
        self._blocks = weakref.WeakValueDictionary()  # all device memory, by id
        self._device_of_block = {}
        self._in_use = []  # memory that queued work may name
        self._table_descriptor, table = new_shared(MOST_EVENTS * 3 * 8)
        self._table = table.view(np.int64).reshape(-1, 3)
        self._callbacks = {name: self._callback(name) for name in cuda.SIGNATURES}
        self._is_working = True
        threading.Thread(target=self._serve_peers, daemon=True).start()

    def address_of(self, name):
        return ctypes.cast(self._callbacks[name], ctypes.c_void_p).value

    def _callback(self, name):
        function = getattr(self, name)

        def call(*arguments):
            try:
                self.calls[name] += 1
                if not (name.startswith(NEEDS_NO_CONTEXT) or self._stack()):
                    self.faults.append(f"{name} without a context")
                    return CODES["CUDA_ERROR_INVALID_CONTEXT"]
                if name in self.failing:
                    return CODES[self.failing[name]]
                if self.ignores is not None and self.ignores(name, *arguments):
                    return 0
                with self._lock:
                    return function(*arguments) or 0
            except BaseException:  # ctypes would return success
                self.faults.append(traceback.format_exc())
                return CODES["CUDA_ERROR_UNKNOWN"]

        return ctypes.CFUNCTYPE(ctypes.c_int, *cuda.SIGNATURES[name])(call)

    # Streams

    def new_stream(self):
        return next(self._handles)

    def enqueue(self, stream, work):
        if not self._is_working:
            return
        with self._lock:
            self._queues[stream or LEGACY_STREAM].append(work)
            while self.dice.random() < self.eagerness:
                self._step(self.dice.choice(sorted(self._queues)), is_needed=False)

    def _step(self, stream, is_needed=True):
        """Return whether the stream got further."""
        queue = self._queues[stream]
        if not queue:
            return False
        work = queue[0]
        if isinstance(work, Wait) and work.event.words[COMPLETED] < work.count:
            return is_needed and self._hasten(work.event, work.count)
        queue.popleft()
        if not isinstance(work, Wait):
            gc.disable()  # on one of the simulator's threads, a finalizer would wait for the lock
            try:
                work()
            finally:
                gc.enable()
        return True

    def _hasten(self, event, count):
        if event.is_imported:
            event.words[WANTED] = max(event.words[WANTED], count)
            return False
        for stream, queue in list(self._queues.items()):
            if any(getattr(work, "completes", None) == (id(event.words), count) for work in queue):
                while event.words[COMPLETED] < count and self._step(stream):
                    pass
        return event.words[COMPLETED] >= count

    def _serve_peers(self):
        """A real GPU works on while its host is elsewhere."""
        while self._is_working:
            time.sleep(0.0003)
            with self._lock:
                for queue in list(self._queues.values()):
                    for event in {
                        id(w.event): w.event for w in queue if hasattr(w, "completes")
                    }.values():
                        if event.words[WANTED] > event.words[COMPLETED]:
                            self._hasten(event, event.words[WANTED])

    def _is_idle(self, stream):
        stream = stream or LEGACY_STREAM
        delay = self.slow_streams.get(stream, self.slow_streams.get(None, 0))
        since = self._first_asked.setdefault(stream, time.monotonic())
        if self._queues[stream] and time.monotonic() - since < delay:
            return False
        while self._step(stream):
            pass
        if not self._queues[stream]:
            del self._first_asked[stream], self._queues[stream]
            if not any(self._queues.values()):
                self._in_use.clear()
        return stream not in self._queues

    def synchronise(self, stream=None):
        """Without a stream, do so for all. Each must end: none may be left waiting."""
        deadline = time.monotonic() + 30
        for each in list(self._queues) if stream is None else [stream]:
            while True:
                with self._lock:
                    if self._is_idle(each):
                        break
                assert time.monotonic() < deadline, "a stream waits for work that never comes"
                time.sleep(0.0001)

    def stop_working(self):
        """Drop all later work, and end the thread that would disturb a timing."""
        self.synchronise()
        self._is_working = False

    def cuStreamCreate(self, result, _flags):
        result[0] = self.new_stream()

    def cuStreamDestroy_v2(self, _stream):
        """Its queued work goes on."""

    def cuStreamQuery(self, stream):
        return 0 if self._is_idle(stream) else NOT_READY

    def cuStreamSynchronize(self, stream):
        self._lock.release()  # peers may first need this rank's other streams
        try:
            self.synchronise(stream)
        finally:
            self._lock.acquire()

    def cuStreamWaitEvent(self, stream, event, _flags):
        event = self.events[event]
        self.enqueue(stream, Wait(event, int(event.words[RECORDED])))

    def cuMemcpyAsync(self, target, source, nbytes, stream):
        self.enqueue(stream, lambda: ctypes.memmove(target, source, nbytes))

    def cuLaunchKernel(self, function, blocks, *rest):
        *_, stream, pointers, _ = rest
        run, count = self.kernels[function]
        parameters = [ctypes.c_int64.from_address(pointers[index]).value for index in range(count)]
        self.enqueue(stream, lambda: run(blocks, stream, parameters))

    def add_kernel(self, run, parameter_count):
        self.kernels[handle := next(self._handles)] = run, parameter_count
        return handle

    # Events

    def cuEventCreate(self, result, flags):
        result[0] = handle = next(self._handles)
        self.events[handle] = Event(self._table[handle], bool(flags & cuda.CU_EVENT_INTERPROCESS))

    def cuEventDestroy_v2(self, event):
        del self.events[event]

    def cuEventRecord(self, event, stream):
        event = self.events[event]
        event.words[RECORDED] += 1
        count = int(event.words[RECORDED])

        def complete():
            event.words[COMPLETED] = max(event.words[COMPLETED], count)

        complete.event, complete.completes = event, (id(event.words), count)
        self.enqueue(stream, complete)

    def cuEventQuery(self, event):
        event = self.events[event]
        count = int(event.words[RECORDED]) if self._is_working else 0
        return 0 if event.words[COMPLETED] >= count or self._hasten(event, count) else NOT_READY

    def cuIpcGetEventHandle(self, result, event):
        assert self.events[event].is_shared
        HANDLE.pack_into(result[0], 0, os.getpid(), self._table_descriptor, event)

    def cuIpcOpenEventHandle(self, result, handle):
        pid, descriptor, index = HANDLE.unpack_from(bytes(handle))
        words = opened(pid, descriptor).view(np.int64).reshape(-1, 3)[index]
        result[0] = own_handle = next(self._handles)
        self.events[own_handle] = Event(words, is_shared=True, is_imported=True)

    # Memory

    def adopt(self, array, device=None):
        """Count the memory that `array` lies in as the current GPU's."""
        block = array
        while isinstance(block.base, np.ndarray):
            block = block.base
        with self._lock:
            if id(block) not in self._blocks:
                self._blocks[id(block)] = block
                self._device_of_block[id(block)] = (
                    self.current_device() if device is None else device
                )
            self._in_use.append(block)
        return array

    def all_memory(self):
        with self._lock:
            return list(self._blocks.values())

    def device_of(self, address):
        with self._lock:
            for key, block in list(self._blocks.items()):
                start, stop = byte_bounds(block)
                if start <= address < stop:
                    return self._device_of_block[key]
        return None

    def cuPointerGetAttribute(self, result, attribute, address):
        device = self.device_of(address)
        if device is None:
            return CODES["CUDA_ERROR_INVALID_VALUE"]
        is_type = attribute == cuda.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        ctypes.c_int.from_address(result).value = cuda.CU_MEMORYTYPE_DEVICE if is_type else device
        return 0

    def cuMemAlloc_v2(self, result, nbytes):
        descriptor, memory = new_shared(HEADER_BYTES + nbytes)
        memory[HEADER_BYTES:][: 2**16] = POISON  # the rest costs nothing until it is touched
        result[0] = address = self.adopt(memory).ctypes.data + HEADER_BYTES
        self.allocations[address] = descriptor, memory

    def cuMemFree_v2(self, address):
        descriptor, memory = self.allocations.pop(address)
        assert not memory[:MOST_RANKS].any(), "memory is freed while a peer has it open"
        self._in_use.append(memory)
        os.close(descriptor)

    def cuMemHostAlloc(self, result, nbytes, _flags):
        memory = np.empty(nbytes, np.uint8)
        memory[: 2**16] = POISON
        result[0] = memory.ctypes.data
        self._pinned[memory.ctypes.data] = memory

    def cuMemFreeHost(self, address):
        self._in_use.append(self._pinned.pop(address))

    def cuIpcGetMemHandle(self, result, address):
        HANDLE.pack_into(result[0], 0, os.getpid(), self.allocations[address][0], 0)

    def cuIpcOpenMemHandle_v2(self, result, handle, _flags):
        memory = opened(*HANDLE.unpack_from(bytes(handle))[:2])
        if self.drops_peers_writes:
            memory = np.zeros_like(memory)
        memory[self.rank] += 1
        result[0] = address = memory.ctypes.data + HEADER_BYTES
        self.imports[address] = memory

    def cuIpcCloseMemHandle(self, address):
        memory = self.imports.pop(address)
        memory[self.rank] -= 1
        self._in_use.append(memory)

    # Devices and contexts

    def _stack(self):
        return vars(self._thread).setdefault("stack", [])

    def current_device(self):
        return self._stack()[-1] - FIRST_CONTEXT if self._stack() else 0

    def set_device(self, device):
        """As the runtime's `cudaSetDevice`."""
        self.contexts.add(device)
        self._stack()[-1:] = [FIRST_CONTEXT + device]

    def cuInit(self, _flags):
        pass

    def cuGetErrorName(self, code, result):
        result[0] = NAME_OF_CODE[code]

    def cuDeviceGetCount(self, result):
        result[0] = self.device_count

    def cuDevicePrimaryCtxRetain(self, result, device):
        self.contexts.add(device)
        result[0] = FIRST_CONTEXT + device

    def cuCtxGetCurrent(self, result):
        result[0] = self._stack()[-1] if self._stack() else None

    def cuCtxGetDevice(self, result):
        result[0] = self.current_device()

    def cuCtxPushCurrent_v2(self, context):
        self._stack().append(context)

    def cuCtxPopCurrent_v2(self, result):
        result[0] = self._stack().pop()
