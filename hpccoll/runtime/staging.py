"""Gives the engine plain buffers: the user's own where possible, and otherwise copies."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from mpi4py import MPI

from hpccoll.arrays.adapt import note_write
from hpccoll.arrays.buffer import Buffer, dense_strides, host_buffer
from hpccoll.arrays.devices import Streams
from hpccoll.arrays.dtypes import DType, native
from hpccoll.arrays.libraries import is_tensor
from hpccoll.native.cuda import Resource
from hpccoll.runtime.gpu import Gpu
from hpccoll.runtime.operation import Job, ResultError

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
