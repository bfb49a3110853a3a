"""A collective whose arguments have been checked and whose lengths are known."""

import ctypes
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias

from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.native.gpu_layout import GpuCall
from hpccoll.planning.assembler import AssembledProgram
from hpccoll.planning.device_program import DeviceTask
from hpccoll.planning.placement import Extent, detail_of
from hpccoll.planning.planner import AnyProgram
from hpccoll.runtime.host import HostCall
from hpccoll.runtime.operation import Job, Operation
from hpccoll.runtime.post import Arguments
from hpccoll.runtime.staging import Stage, on_unmoved_tensors


class Call:
    """It can be run any number of times, on the same buffers."""

    has_fixed_addresses = False  # so `post` can check no arrays but NumPy's

    def __init__(self, buffers: Sequence[Buffer | None], result: Callable[[], Any]) -> None:
        self.buffers = buffers
        self.result = result
        self.as_posted: Arguments | None = None  # that make `post` do the same, if any do

    @property
    def targets(self) -> Sequence[Buffer | None]:
        """The buffers that it writes."""
        return self.buffers

    def job(self) -> Job:
        """Make it when the user makes the call: it notes what is queued on their GPU streams."""
        raise NotImplementedError

    def fingerprint(self) -> int:
        """Return a hash of all that the ranks must agree on."""
        raise NotImplementedError

    def look_again(self) -> None:
        """Find out which streams are current now."""
        self.buffers = [
            describe(buffer.array, "x") if buffer and buffer.on_device else buffer
            for buffer in self.buffers
        ]


# Some calls learn their lengths from other ranks first.
Resolution: TypeAlias = Call | Generator[Operation, None, Call]


class EngineCall(Call):
    """One run of one program. `x` and `out` are None where the program does not use them."""

    def __init__(
        self,
        endpoint: Endpoint,
        program: AnyProgram,
        extent: Extent,
        x: Buffer | None,
        out: Buffer | None,
        result: Callable[[], Any] = lambda: None,
    ) -> None:
        super().__init__([x, out], result)
        self.program = program
        self.on_start: Callable[[], None] | None = None
        self._endpoint = endpoint
        self._extent = extent

    @property
    def targets(self) -> Sequence[Buffer | None]:
        return self.buffers[1:]

    def job(self) -> Job:
        stage = Stage(self._endpoint.comm, self.buffers)
        x, out = self.buffers
        is_elementwise = self._extent.blocks is None
        return stage.run(x, out, lambda *plain: self.run_plain(stage, *plain), is_elementwise)

    def run_plain(self, stage: Stage, x: Buffer | None, out: Buffer | None) -> Job:
        if isinstance(self.program, DeviceTask):
            return self._run_on_gpu(self.program, stage, x, out)
        return self._run(self.program, x, out)

    def _run(self, program: AssembledProgram, x: Buffer | None, out: Buffer | None) -> Job:
        host, extent = self._endpoint.host, self._extent
        host.reserve(program)
        if self.on_start is not None:
            self.on_start()
        source, target = x.address if x else 0, out.address if out else 0
        yield HostCall(host, program.header_for(extent), source, target, extent.units)

    def _run_on_gpu(
        self, planned: DeviceTask, stage: Stage, x: Buffer | None, out: Buffer | None
    ) -> Job:
        gpu = self._endpoint.gpu
        assert stage.gpu is not None
        yield from gpu.set_up(stage.gpu.device)
        program, source, target = gpu.program_for(planned), x, out
        # Kernels run on the group's GPU, and can reach no memory of this rank's other ones.
        if stage.gpu.device != gpu.device and not planned.is_through_host:
            source, target = (each and stage.twin(each, gpu.device) for each in (x, out))
            yield from stage.copy([(source, x)] if source and x else [])
        call = GpuCall(input_bytes=x.nbytes if x else 0, output_bytes=out.nbytes if out else 0)
        gpu.state.call = ctypes.addressof(call)
        yield from self._run(program, source, target)
        yield from stage.copy([(out, target)] if out and target and target is not out else [])

    def fingerprint(self) -> int:
        task = self.program.task
        nbytes = self._extent.agreed_bytes(task)
        return detail_of(task.signature, task.types_digest, nbytes, self._extent.detail)


def resolve(resolution: Resolution) -> Generator[Operation, None, Call]:
    return resolution if isinstance(resolution, Call) else (yield from resolution)


def job_of(resolution: Resolution) -> Job:
    """Return the whole job, whose value is the call's result."""

    def finish(call: Call, job: Job) -> Job:
        yield from on_unmoved_tensors(job, call.buffers)
        return call.result()

    def resolve_first() -> Job:
        call = yield from resolve(resolution)
        return (yield from finish(call, call.job()))

    return finish(resolution, resolution.job()) if isinstance(resolution, Call) else resolve_first()
