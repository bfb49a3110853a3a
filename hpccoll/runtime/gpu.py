"""A group's GPU, with its streams and programs, and a call's local work on any GPU.

The pools serve all groups. What a failed call has borrowed is never given back, since MPI or the
GPU may still be using it.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from mpi4py import MPI

import hpccoll_kernels.cuda
from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer
from hpccoll.arrays.devices import LEGACY_DEFAULT_STREAM
from hpccoll.native import cuda as driver
from hpccoll.native import machine_code
from hpccoll.native.cuda import Cuda, Resource
from hpccoll.native.gpu_layout import (
    GPU_CHANNELS,
    GPU_STREAMS,
    MIB,
    MOST_PARAMETERS,
    NO_FLAGS,
    THROUGH_HOST_BYTES,
    Driver,
    GpuKernel,
    GpuState,
    GpuStream,
)
from hpccoll.native.layout import UNUSED_TAG, Route
from hpccoll.planning.assembler import (
    Adjustments,
    AssembledProgram,
    Protocol,
    assemble,
    choose_protocol,
)
from hpccoll.planning.device_program import DeviceAssembler, DeviceTask, device_protocol
from hpccoll.planning.placement import Reduction, place
from hpccoll.planning.planner import Memo
from hpccoll.runtime import scheduler
from hpccoll.runtime.host import HostEngine
from hpccoll.runtime.scheduler import Job, Stepped, Steps
from hpccoll.transport.cuda_ipc import AllGather, IpcLink, window_bytes
from hpccoll.transport.links import Links

# A larger temporary array is freed after its call.
LARGEST_POOLED_BYTES = 64 * MIB
POOLED_TEMPORARIES = 2  # enough for one call's input and output
# One segment holds a whole short call, even with half types widened, as it would on the GPU.
IN_ONE_SEGMENT = Adjustments(segment_bytes=2 * THROUGH_HOST_BYTES)


class GroupGpu:
    """The GPU of the group's first call on GPU arrays. Until then, nothing here touches CUDA.

    Attributes:
        device: Its number, once the group has been set up on it.
    """

    all_gather: AllGather  # of objects, as a job

    def __init__(self, host: HostEngine, links: Links, ranks: Sequence[int]) -> None:
        """`ranks` are those of this node."""
        self.device: int | None = None
        self.state = GpuState()
        self._host, self._links, self._ranks = host, links, ranks
        self._edges = dict(host.fifos.edge_of) if host.fifos else {}
        self._ipc: IpcLink | None = None
        self._streams = (GpuStream * GPU_STREAMS)()
        self._scratch_bytes = {"scratch": 0, "pinned": 0}
        self._kept: list[Any] = []  # until the group is closed, as the GPU may be using any of it
        self._kernels: dict[tuple[Any, ...], GpuKernel] = {}
        self._programs: Memo[DeviceTask, AssembledProgram] = Memo()

    def describe(self) -> str:
        over_mpi = (
            "CUDA-aware MPI" if self._links.cuda_aware else "MPI, staged through pinned memory"
        )
        if not self._links.shared_memory:
            return over_mpi
        if self._ipc is not None and self._ipc.obstacle:
            return f"{over_mpi}; no CUDA IPC, since {self._ipc.obstacle}"
        ipc = "CUDA IPC" if self.device is not None else "CUDA IPC (to be tested at first use)"
        return f"{ipc}, and {over_mpi}" if self._links.mpi else ipc

    @property
    def obstacle(self) -> str:
        return self._ipc.obstacle if self._ipc else ""

    def set_up(self, device: int) -> Job:
        """Collective, and done only once."""
        if self.device is not None:
            return
        cuda = driver.load()
        with cuda.on_device(device):
            self._allocate(cuda, device)
        if self._links.shared_memory:
            self._ipc = IpcLink(cuda, device, self._ranks, self._host.rank, self.state)
            wait_until = partial(_wait_until, cuda, device, "the test of CUDA IPC")
            yield from self._ipc.connect(self._all_gather, wait_until)
        else:
            yield from self.all_gather(None)  # or a rank with host arrays would be met unevenly
        self.device = device

    def _all_gather(self, item: Any) -> Job:
        """Peers may send as soon as they have heard from all, so the shared events go in first."""
        assert self._ipc is not None
        for stream, event in zip(self._streams, self._ipc.events, strict=False):
            stream.event = event.address
        return self.all_gather(item)

    def _allocate(self, cuda: Cuda, device: int) -> None:
        state = self.state
        state.execute = machine_code.address_of(*machine_code.GPU)
        state.context = cuda.context_of(device)
        state.driver = Driver(**{name: cuda.addresses[name] for name, *_ in Driver._fields_})
        state.streams = ctypes.addressof(self._streams)
        for each in self._streams:
            stream, event = cuda.new_stream(), cuda.new_event()
            each.stream, each.event = stream.address, event.address
            self._kept += [stream, event]
        parameters = np.zeros(MOST_PARAMETERS, np.int64)
        pointers = parameters.ctypes.data + parameters.itemsize * np.arange(MOST_PARAMETERS)
        state.parameters, state.parameter_pointers = parameters.ctypes.data, pointers.ctypes.data
        pinned = cuda.allocate_pinned(2 * THROUGH_HOST_BYTES)
        state.host_input, state.host_output = pinned.address, pinned.address + THROUGH_HOST_BYTES
        self._kept += [parameters, pointers, pinned]
        self._host.state.gpu = ctypes.addressof(state)

    def protocol_for(self, planned: DeviceTask) -> Protocol:
        if planned.is_through_host:
            return choose_protocol(planned.task, self._links, IN_ONE_SEGMENT)
        return device_protocol(planned.task, bool(self.state.has_ipc) and not self._links.mpi)

    def program_for(self, planned: DeviceTask) -> AssembledProgram:
        """It compiles and loads the kernels, so that a broken toolkit refuses the call in time."""
        program = self._programs.get(planned)
        if program is None:
            program = self._programs[planned] = self._assemble(planned)
        return program

    def _assemble(self, planned: DeviceTask) -> AssembledProgram:
        task, protocol = planned.task, self.protocol_for(planned)
        if planned.is_through_host:
            return assemble(task, protocol, self._edges, Route.THROUGH_HOST)
        if task.op is not None:  # ranks that launch no kernel must refuse what the others do
            most_sources = task.position.size if task.algorithm.single_hop else 1
            hpccoll_kernels.cuda.check(task.op, task.dtype, most_sources)
        cuda, placement = driver.load(), place(task)
        edges = self._edges if self.state.has_ipc else {}
        assembler = DeviceAssembler(
            placement, protocol, edges, self._links.cuda_aware, self._kernel_of
        )
        with self._on_device():
            program = AssembledProgram(task, placement, protocol, assembler, Route.DEVICE)
            self._reserve("scratch", assembler.on_device.nbytes, cuda.allocate)
            self._reserve("pinned", assembler.pinned.nbytes, cuda.allocate_pinned)
        return program

    def _kernel_of(self, reduction: Reduction) -> int:
        source = reduction.source_dtype
        key = (reduction.op or "", source, reduction.target.dtype, len(reduction.operands))
        if key not in self._kernels:
            function, capacity, pack_length = hpccoll_kernels.cuda.load(*key)
            self._kernels.setdefault(
                key, GpuKernel(function, capacity, source.itemsize, pack_length)
            )
        return ctypes.addressof(self._kernels[key])

    def _reserve(self, kind: str, nbytes: int, allocate: Callable[[int], Resource]) -> None:
        """It grows to powers of two, so what is outgrown comes to less than what is in use."""
        with self._host.scratch_lock:
            if nbytes > self._scratch_bytes[kind]:
                nbytes = 1 << (nbytes - 1).bit_length()
                memory = allocate(GPU_CHANNELS * nbytes)
                for index in range(GPU_CHANNELS):
                    setattr(self._streams[index], kind, memory.address + index * nbytes)
                self._scratch_bytes[kind] = nbytes
                self._kept.append(memory)

    def _on_device(self) -> Any:
        assert self.device is not None
        return driver.load().on_device(self.device)

    def new_event(self) -> Resource:
        with self._on_device():
            return driver.load().new_event()

    def block(self, array: Any) -> Job:
        """Have `array`'s current stream wait for the calls that are queued, as does the job."""
        cuda, stream = driver.load(), describe(array, "x").stream
        stream = LEGACY_DEFAULT_STREAM if stream is None else stream
        with self._on_device():
            event = cuda.record(self._streams[0].stream)
            cuda.call("cuStreamWaitEvent", stream, event.address, NO_FLAGS)
        return self._until(lambda: cuda.has_happened(event), "a call that blocks a stream")

    def _until(self, is_done: Callable[[], bool], label: str) -> Job:
        assert self.device is not None
        return _wait_until(driver.load(), self.device, label, is_done)

    def empty(self, shape: tuple[int, ...], dtype: Any, nbytes: int) -> Job:
        """Collective. The job's value is a CuPy array, in a window if the group has the link."""
        cuda = driver.load()
        yield from self.set_up(cuda.current_device())
        with self._on_device():
            memory = cuda.allocate(window_bytes(nbytes) if self.state.has_ipc else nbytes)
        streams = [each.stream for each in self._streams]
        yield from self._until(lambda: all(map(cuda.is_idle, streams)), "empty")
        if self._ipc is not None and self.state.has_ipc:
            memory = yield from self._ipc.share(memory, self.all_gather)
        with self._on_device():
            return cuda.as_array(memory, shape, dtype)

    def close(self) -> None:
        """No call may be unfinished, so the streams wait for no other rank."""
        if self.device is not None:
            with self._on_device():
                for each in self._streams:
                    driver.load().call("cuStreamSynchronize", each.stream)
            if self._ipc is not None:
                self._ipc.close_peers()

    def release(self) -> None:
        """All ranks must have called `close`."""
        self._kept.clear()
        if self._ipc is not None:
            self._ipc.release()


def _wait_until(cuda: Cuda, device: int, label: str, is_done: Callable[[], bool]) -> Job:
    def steps() -> Steps:
        while not is_done():
            yield

    yield OnGpu(cuda, device, steps(), label)


class Pool:
    """One GPU's. All methods need that GPU to be the current one."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self.idle_streams: list[Any] = []
        self._temporaries: defaultdict[bool, list[Resource]] = defaultdict(list)

    def borrow_stream(self) -> Any:
        try:
            return self.idle_streams.pop()
        except IndexError:
            return driver.new_cupy_stream()

    def borrow_memory(self, nbytes: int, pinned: bool) -> Resource:
        idle = self._temporaries[pinned]
        if idle and nbytes <= LARGEST_POOLED_BYTES and (memory := idle.pop()).nbytes >= nbytes:
            return memory
        return self._cuda.allocate_pinned(nbytes) if pinned else self._cuda.allocate(nbytes)

    def return_memory(self, memory: Resource, pinned: bool) -> None:
        idle = self._temporaries[pinned]
        if memory.nbytes <= LARGEST_POOLED_BYTES and len(idle) < POOLED_TEMPORARIES:
            idle.append(memory)


@cache
def pool_of(cuda: Cuda, _device: int) -> Pool:
    return Pool(cuda)


@cache
def _selector(cuda: Cuda, device: int) -> Callable[[], None]:
    return partial(cuda.select_device, device)


def lend_to_progress_thread() -> None:
    """Have arrays that it allocates land on the GPU that is current here."""
    cuda = driver.load()
    scheduler.prepare_thread = _selector(cuda, cuda.current_device())


class Gpu:
    """The one that a call's arrays are on."""

    def __init__(self, comm: MPI.Intracomm, buffers: Sequence[Buffer]) -> None:
        self.cuda = driver.load()
        self._comm = comm
        devices = {self.cuda.device_of(buffer.address) for buffer in buffers if buffer.nbytes}
        if None in devices:
            raise ValueError("an argument claims to be a device array, but its memory is no GPU's")
        if len(devices) > 1:
            raise ValueError(f"a call's arrays must be on one GPU, but these are on {devices}")
        device = devices.pop() if devices else None
        self.device = self.cuda.current_device() if device is None else device
        scheduler.prepare_thread = _selector(self.cuda, self.device)
        self.pool = pool_of(self.cuda, self.device)

    def after_queued_work(self, buffers: Iterable[Buffer]) -> Job:
        """Note now what is queued on the arrays' streams, and return a job that waits for it."""
        streams = {buffer.stream for buffer in buffers if buffer.stream is not None}
        with self.cuda.on_device(self.device):
            events = [self.cuda.record(stream) for stream in streams]

        def steps() -> Steps:
            for event in events:
                yield from self._await_event(event)

        return self._job(steps())

    def copy(self, pairs: Sequence[tuple[Buffer, Buffer]]) -> Job:
        """Copy each (target, source). One of the two is plain, and both if one is on the host."""

        def steps() -> Steps:
            stream = self.pool.borrow_stream()
            for target, source in pairs:
                if target.is_plain and source.is_plain:
                    self.cuda.copy(target.address, source.address, source.nbytes, stream.ptr)
                elif target.is_plain:
                    self.cuda.copy_strided(target.reshaped(source.shape), source, stream)
                else:
                    self.cuda.copy_strided(target, source.reshaped(target.shape), stream)
            yield from self.drain(stream.ptr)
            self.pool.idle_streams.append(stream)

        return self._job(steps())

    def drain(self, stream: int) -> Steps:
        while not self.cuda.is_idle(stream):
            yield from self._pause()

    def borrow(self, nbytes: int, pinned: bool = False) -> Resource:
        with self.cuda.on_device(self.device):
            return self.pool.borrow_memory(nbytes, pinned)

    def _await_event(self, event: Resource) -> Steps:
        while not self.cuda.has_happened(event):
            yield from self._pause()

    def _pause(self) -> Steps:
        self._comm.Iprobe(MPI.ANY_SOURCE, UNUSED_TAG)  # keeps the program's own requests moving
        yield

    def _job(self, steps: Steps) -> Job:
        yield OnGpu(self.cuda, self.device, steps, "a copy or a kernel")


class OnGpu(Stepped):
    def __init__(self, cuda: Cuda, device: int, steps: Steps, label: str) -> None:
        super().__init__(steps)
        self._cuda, self._device, self.label = cuda, device, label

    def advance(self, time_slice: float) -> bool:
        with self._cuda.on_device(self._device):
            return super().advance(time_slice)
