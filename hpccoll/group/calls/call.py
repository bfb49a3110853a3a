"""A collective that Python has checked, and whose arrays it stages for `post`."""

from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from mpi4py import MPI

from hpccoll.arrays.adapt import describe, note_write
from hpccoll.arrays.buffer import Buffer, Template, dense_strides, host_buffer
from hpccoll.arrays.devices import Streams
from hpccoll.arrays.dtypes import DType, native
from hpccoll.arrays.libraries import is_tensor
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.native.cuda import Resource
from hpccoll.planning.device_program import DeviceTask
from hpccoll.planning.placement import detail_of
from hpccoll.planning.planner import Planner, Request, check_algorithm, check_request, meeting
from hpccoll.runtime.gpu import Gpu
from hpccoll.runtime.post import BUCKET, CALLS, MEETINGS, Arguments, Post
from hpccoll.runtime.scheduler import Job, Operation, ResultError

Body: TypeAlias = Callable[[Buffer | None, Buffer | None], Job]


class MovedError(ResultError, ValueError):
    pass


def on_unmoved_tensors(job: Job, buffers: Sequence[Buffer | None], has_begun: bool = False) -> Job:
    """Nothing can keep a tensor's memory in place, so at least say if it has gone."""
    tensors = [buffer for buffer in buffers if buffer and is_tensor(buffer.array)]

    def have_moved() -> bool:
        return any(buffer.array.data_ptr() != buffer.address for buffer in tensors)

    if have_moved() and not has_begun:
        raise ValueError("a tensor's storage was freed or replaced before its call's turn came")
    result = yield from job
    if have_moved():
        raise MovedError(
            "a tensor's storage was freed or replaced while a call was using it, so the result is "
            "lost, and memory that was freed may have been overwritten"
        )
    return result


class Stage:
    """The memory that a call's arrays are in, host or GPU. Make it when the user makes the call."""

    def __init__(self, comm: MPI.Intracomm, buffers: Sequence[Buffer | None]) -> None:
        present = [buffer for buffer in buffers if buffer is not None]
        self.gpu = Gpu(comm, present) if any(buffer.on_device for buffer in present) else None
        self._queued_work = self.gpu.after_queued_work(present) if self.gpu else None
        self._borrowed: list[Resource] = []

    def ready(self) -> Job:
        """Wait for what the user had queued on the GPU."""
        yield from self._queued_work or ()

    def temporary(self, count: int, dtype: DType) -> Buffer:
        """Return a plain array that lasts until `release`."""
        dtype = native(dtype)
        if self.gpu is None:
            return host_buffer(np.empty(count, dtype))
        memory = self.gpu.borrow(count * dtype.itemsize)
        self._borrowed.append(memory)
        strides = dense_strides((count,), dtype.itemsize)
        return Buffer(memory.address, (count,), strides, dtype, True, memory, on_device=True)

    def twin(self, plain: Buffer, device: int | None) -> Buffer:
        """Return an array like `plain` on another GPU."""
        assert self.gpu is not None
        with self.gpu.cuda.on_device(device or 0):
            memory = self.gpu.cuda.allocate(plain.nbytes)
        return plain._replace(address=memory.address, owner=memory)

    def streams(self) -> Streams:
        return Streams.current(self.gpu.device if self.gpu else None)

    def release(self) -> None:
        while self.gpu is not None and self._borrowed:
            self.gpu.pool.return_memory(self._borrowed.pop(), pinned=False)

    def copy(self, pairs: Sequence[tuple[Buffer, Buffer]]) -> Job:
        """Copy each (target, source) in C order. One of the two is contiguous."""
        if self.gpu is not None and pairs:
            yield from self.gpu.copy(pairs)
            return
        for target, source in pairs:
            if target.owner.flags.c_contiguous:
                target.owner.reshape(source.shape)[...] = source.owner
            else:
                target.owner[...] = source.owner.reshape(target.shape)

    def run(self, x: Buffer | None, out: Buffer | None, body: Body, is_elementwise: bool) -> Job:
        """Run `body` on plain buffers. Unless it is elementwise, it cannot work in place."""
        yield from self.ready()
        if out is not None:
            note_write(out.array)
        source, target = x, out
        if x is not None:
            would_overwrite = not is_elementwise and out is not None and x.shares_memory(out)
            if would_overwrite or not x.is_plain:
                source = self.temporary(x.size, x.dtype)
                yield from self.copy([(source, x)])
        if out is not None and not out.is_plain:
            can_reuse = is_elementwise and source is not x
            target = source if can_reuse else self.temporary(out.size, out.dtype)
        yield from body(source, target)
        if out is not None and target is not None and target is not out:
            yield from self.copy([(out, target)])
        self.release()


class Context(NamedTuple):
    """The parts of a group that all calls need."""

    endpoint: Endpoint
    planner: Planner
    post: Post

    def check(self, given: Arguments, like: Buffer | Template) -> Request:
        """Return what a call on elements like these asks for."""
        name, schedule = given.collective, CALLS[given.collective].schedule
        if name in MEETINGS:
            return meeting(name)._replace(algorithm=check_algorithm(schedule, given.algorithm))
        size = self.endpoint.host.size
        request = check_request(schedule, like, given.op, given.root, given.algorithm, size)
        call = "all_reduce_many" if name == BUCKET else name
        return request._replace(call=call, dtype=_interned(request.dtype))


@lru_cache
def _interned(dtype: DType) -> DType:
    """`post` compares dtypes by identity."""
    return dtype


def as_checked(given: Arguments, request: Request) -> Arguments:
    return given._replace(
        op=request.op, root=request.root, algorithm=request.algorithm, async_op=False
    )


def for_post(plain: Buffer, dtype: DType, shape: tuple[int, ...] | None = None) -> Buffer:
    """Return a plain buffer with the call's own dtype object, and flat if it is given no shape."""
    shape = (plain.size,) if shape is None else shape
    return plain._replace(dtype=dtype, shape=shape, strides=dense_strides(shape, dtype.itemsize))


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


class StagedCall(Call):
    """One post, on plain arrays. `x` and `out` are None where this rank does not use them."""

    is_elementwise = True
    detail = 0  # a hash of what the ranks must agree on, beyond what `post` can see

    def __init__(
        self,
        context: Context,
        given: Arguments,
        request: Request,
        nbytes: int,
        buffers: tuple[Buffer | None, Buffer | None],
    ) -> None:
        """`nbytes` is the length that all ranks know."""
        super().__init__(buffers, lambda: None)
        self.program = context.planner.program(request, nbytes)
        self.agreed: object = nbytes  # by all ranks that make a plan of it
        self._context, self._given, self._dtype = context, as_checked(given, request), request.dtype

    @property
    def targets(self) -> Sequence[Buffer | None]:
        return self.buffers[1:]

    def job(self) -> Job:
        stage = Stage(self._context.endpoint.comm, self.buffers)
        x, out = self.buffers
        return stage.run(x, out, lambda *plain: self.run_plain(stage, *plain), self.is_elementwise)

    def run_plain(self, stage: Stage, x: Buffer | None, out: Buffer | None) -> Job:
        gpu, source, target = self._context.endpoint.gpu, x, out
        if isinstance(self.program, DeviceTask):
            assert stage.gpu is not None
            yield from gpu.set_up(stage.gpu.device)
            # Kernels run on the group's GPU, and can reach no memory of this rank's other ones.
            if stage.gpu.device != gpu.device and not self.program.is_through_host:
                source, target = (each and stage.twin(each, gpu.device) for each in (x, out))
                yield from stage.copy([(source, x)] if source and x else [])
        yield from self._context.post.job(self._arguments_on(source, target), self.detail)
        yield from stage.copy([(out, target)] if out and target and target is not out else [])

    def _arguments_on(self, x: Buffer | None, out: Buffer | None) -> Arguments:
        x, out = (each and for_post(each, self._dtype) for each in (x or out, out))
        return self._given._replace(x=x, out=out)

    def fingerprint(self) -> int:
        task = self.program.task
        return detail_of(task.signature, task.types_digest, self.agreed)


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
