"""Fills a tally from device arrays. The tally itself is reduced on the host, like any other."""

import ctypes

from mpi4py import MPI

from hpccoll.arrays.buffer import Buffer
from hpccoll.engine.cuda.gpu import Gpu, OnGpu
from hpccoll.engine.operation import Job, Steps
from hpccoll_kernels.exact import cuda, tally, walk
from hpccoll_kernels.exact.formats import Format


def fill(
    comm: MPI.Intracomm, words: tally.Tally, formats: tuple[Format, ...], operands: list[Buffer]
) -> Job:
    """Make it when the user makes the call: it notes what is queued on their GPU streams."""
    for name, operand in zip("xy", operands, strict=False):
        if any(offset % operand.dtype.itemsize for offset in (operand.address, *operand.strides)):
            raise ValueError(f"{name} is not aligned for {operand.dtype}, so a GPU cannot read it")
    x, y = operands[0], operands[-1]
    route = walk.plan(x.shape, x.strides, y.strides)
    gpu = Gpu(comm, operands)
    queued_work = gpu.after_queued_work(operands)

    def steps() -> Steps:
        lanes = gpu.pool.borrow_lanes()
        stream, nbytes = lanes[0].stream, words.nbytes
        on_device, pinned = gpu.borrow(nbytes), gpu.borrow(nbytes, pinned=True)
        for corner in route.corners(x.address, y.address):
            ctypes.memmove(pinned.address, words.ctypes.data, nbytes)
            gpu.cuda.copy(on_device.address, pinned.address, nbytes, stream)
            cuda.add_box(formats, route.box, on_device.address, *corner, stream=stream)
            gpu.cuda.copy(pinned.address, on_device.address, nbytes, stream)
            yield from gpu.drain(stream)
            ctypes.memmove(words.ctypes.data, pinned.address, nbytes)
            tally.carry(words)
        gpu.pool.return_memory(on_device, pinned=False)
        gpu.pool.return_memory(pinned, pinned=True)
        gpu.pool.return_lanes(lanes)

    def job() -> Job:
        yield from queued_work
        words.fill(0)
        operation = OnGpu(gpu, steps())
        operation.label = "an exact sum's kernel"
        yield operation

    return job()
