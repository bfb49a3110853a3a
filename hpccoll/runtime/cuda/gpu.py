"""The GPU that a call's arrays are on: its streams and memory, and a call's local work there.

The pools serve all groups. What a failed call has borrowed is never given back, since MPI or the
GPU may still be using it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

from mpi4py import MPI

from hpccoll.arrays.buffer import Buffer
from hpccoll.native import cuda_runtime
from hpccoll.native.cuda_runtime import Memory, Runtime
from hpccoll.native.layout import UNUSED_TAG
from hpccoll.planning.device_program import DEVICE_CHANNELS, MIB, DeviceProgram
from hpccoll.runtime import scheduler
from hpccoll.runtime.operation import Job, Stepped, Steps

# A larger temporary array is freed after its call.
LARGEST_POOLED_BYTES = 64 * MIB
POOLED_TEMPORARIES = 2  # enough for one call's input and output
_NOTHING = Memory(0, 0, None)


class ChannelSpace:
    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.device = _NOTHING
        self.pinned = _NOTHING


class Pool:
    """One GPU's. All methods need that GPU to be the current one."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._idle_channels: list[list[ChannelSpace]] = []
        self._temporaries: defaultdict[bool, list[Memory]] = defaultdict(list)

    def borrow_channels(self, program: DeviceProgram | None = None) -> list[ChannelSpace]:
        try:
            channels = self._idle_channels.pop()
        except IndexError:
            channels = [ChannelSpace(self._runtime.new_stream()) for _ in range(DEVICE_CHANNELS)]
        if program is not None:
            for channel in channels:
                channel.device = _grown(
                    channel.device, program.device_bytes, self._allocator(False)
                )
                channel.pinned = _grown(channel.pinned, program.pinned_bytes, self._allocator(True))
        return channels

    def return_channels(self, channels: list[ChannelSpace]) -> None:
        self._idle_channels.append(channels)

    def borrow_memory(self, nbytes: int, pinned: bool) -> Memory:
        idle = self._temporaries[pinned]
        memory = idle.pop() if idle and nbytes <= LARGEST_POOLED_BYTES else _NOTHING
        return _grown(memory, nbytes, self._allocator(pinned))

    def return_memory(self, memory: Memory, pinned: bool) -> None:
        idle = self._temporaries[pinned]
        if memory.nbytes <= LARGEST_POOLED_BYTES and len(idle) < POOLED_TEMPORARIES:
            idle.append(memory)

    def _allocator(self, pinned: bool) -> Callable[[int], Memory]:
        return self._runtime.allocate_pinned if pinned else self._runtime.allocate


def _grown(memory: Memory, nbytes: int, allocate: Callable[[int], Memory]) -> Memory:
    return memory if memory.nbytes >= nbytes else allocate(nbytes)


@cache
def pool_of(runtime: Runtime, _device: int) -> Pool:
    return Pool(runtime)


@cache
def _selector(cuda: Runtime, device: int) -> Callable[[], None]:
    return partial(cuda.select_device, device)


def lend_to_progress_thread() -> None:
    """Have arrays that it allocates land on the GPU that is current here."""
    cuda = cuda_runtime.load()
    scheduler.prepare_thread = _selector(cuda, cuda.current_device())


class Gpu:
    def __init__(self, comm: MPI.Intracomm, buffers: Sequence[Buffer]) -> None:
        self.cuda = cuda_runtime.load()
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
            channels = self.pool.borrow_channels()
            stream = channels[0].stream
            for target, source in pairs:
                if target.is_plain and source.is_plain:
                    self.cuda.copy(target.address, source.address, source.nbytes, stream)
                elif target.is_plain:
                    self.cuda.copy_strided(target.reshaped(source.shape), source, stream)
                else:
                    self.cuda.copy_strided(target, source.reshaped(target.shape), stream)
            yield from self.drain(stream)
            self.pool.return_channels(channels)

        return self._job(steps())

    def drain(self, stream: int) -> Steps:
        while not self.cuda.is_idle(stream):
            yield from self._pause()

    def borrow(self, nbytes: int, pinned: bool = False) -> Memory:
        with self.cuda.on_device(self.device):
            return self.pool.borrow_memory(nbytes, pinned)

    def _await_event(self, event: object) -> Steps:
        while not self.cuda.has_happened(event):
            yield from self._pause()

    def _pause(self) -> Steps:
        self._comm.Iprobe(MPI.ANY_SOURCE, UNUSED_TAG)  # keeps the program's own requests moving
        yield

    def _job(self, steps: Steps) -> Job:
        operation = OnGpu(self, steps)
        operation.label = "a copy or a kernel"
        yield operation


class OnGpu(Stepped):
    def __init__(self, gpu: Gpu, steps: Steps) -> None:
        super().__init__(steps)
        self.gpu = gpu

    def advance(self, time_slice: float) -> bool:
        with self.gpu.cuda.on_device(self.gpu.device):
            return super().advance(time_slice)
