"""The GPU that a call's arrays are on, and the local work of a call: waits, copies and memory."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

from mpi4py import MPI

from hpccoll.arrays.buffer import Buffer
from hpccoll.engine import scheduler
from hpccoll.engine.cuda import runtime
from hpccoll.engine.cuda.runtime import Memory, Runtime
from hpccoll.engine.cuda.workspace import pool_of
from hpccoll.engine.layout import UNUSED_TAG
from hpccoll.engine.operation import Job, Stepped, Steps


@cache
def _selector(cuda: Runtime, device: int) -> Callable[[], None]:
    return partial(cuda.select_device, device)


def lend_to_progress_thread() -> None:
    """Have arrays that it allocates land on the GPU that is current here."""
    cuda = runtime.load()
    scheduler.prepare_thread = _selector(cuda, cuda.current_device())


class Gpu:
    def __init__(self, comm: MPI.Intracomm, buffers: Sequence[Buffer]) -> None:
        self.cuda = runtime.load()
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
            lanes = self.pool.borrow_lanes()
            stream = lanes[0].stream
            for target, source in pairs:
                if target.is_plain and source.is_plain:
                    self.cuda.copy(target.address, source.address, source.nbytes, stream)
                elif target.is_plain:
                    self.cuda.copy_strided(target.reshaped(source.shape), source, stream)
                else:
                    self.cuda.copy_strided(target, source.reshaped(target.shape), stream)
            yield from self.drain(stream)
            self.pool.return_lanes(lanes)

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

    def advance(self, patience: float) -> bool:
        with self.gpu.cuda.on_device(self.gpu.device):
            return super().advance(patience)
