"""`exact_sum` and `exact_dot`: each rank fills a tally of integers, and those are all-reduced.

A tally that is filled on a GPU is reduced on the host, like any other.
"""

import ctypes
from collections.abc import Hashable
from typing import Any

import numpy as np
from mpi4py import MPI

from hpccoll.arrays import adapt
from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer
from hpccoll.group.calls.dispatch import Dispatcher
from hpccoll.native import signals
from hpccoll.planning.planner import Memo
from hpccoll.runtime.gpu import Gpu, OnGpu
from hpccoll.runtime.post import Arguments
from hpccoll.runtime.scheduler import Job, Steps
from hpccoll_kernels.exact import cuda, tally, walk
from hpccoll_kernels.exact.cpu import Accumulator, Terms
from hpccoll_kernels.exact.tally import Format, format_of

OPERANDS_OF_CALL = {"exact_sum": ("x",), "exact_dot": ("x", "y")}


def _fill_on_gpu(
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
        borrowed = gpu.pool.borrow_stream()
        stream, nbytes = borrowed.ptr, words.nbytes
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
        gpu.pool.idle_streams.append(borrowed)

    def job() -> Job:
        yield from queued_work
        words.fill(0)
        yield OnGpu(gpu.cuda, gpu.device, steps(), "an exact sum's kernel")

    return job()


class ExactTotal:
    """One of the two calls. A sum is passed its array as both `x` and `y`."""

    def __init__(self, call: str, dispatcher: Dispatcher) -> None:
        self._endpoint, _, self._post = dispatcher.context
        self._call, self._view = call, dispatcher.numpy_view
        self._is_in_use = False
        self._names = OPERANDS_OF_CALL[call]
        self._factors = len(self._names)
        self._accumulator = Accumulator(self._factors)
        self._known: Memo[Hashable, Terms] = Memo()

    def run(self, x: Any, y: Any) -> float:
        if self._is_in_use:  # there is one tally, and a signal's handler may come at any moment
            raise self._endpoint.in_use_error()
        try:
            self._is_in_use = True
            return self._run(x, y)
        finally:
            self._is_in_use = False

    def _run(self, x: Any, y: Any) -> float:
        accumulator, endpoint = self._accumulator, self._endpoint
        words = accumulator.tally
        x_view = x if type(x) is np.ndarray else self._view(x, "x")
        y_view = x_view if y is x else y if type(y) is np.ndarray else self._view(y, "y")
        # An unfinished call may yet write these arrays, so then this one queues behind it.
        is_plain = x_view is not None and y_view is not None and endpoint.queues.is_idle()
        if is_plain and (terms := self._known.get(_layout(x_view, y_view))):
            address = x_view.ctypes.data
            accumulator.clear()
            accumulator.add(terms, address, address if y is x else y_view.ctypes.data)
            self._post.call(self._call, words, None, "sum", None, None, False)
        else:
            self._run_in_queue(x, y)
        return tally.rounded(words, self._factors)

    @signals.deferred
    def _run_in_queue(self, x: Any, y: Any) -> None:
        with self._endpoint.refusing_on_error():
            job = self._job(self._check(x, y))
        self._endpoint.run(job)

    def _check(self, *arrays: Any) -> list[Buffer]:
        named = zip(arrays, self._names, strict=False)
        operands = [describe(adapt.as_array(array, name), name) for array, name in named]
        x, y = operands[0], operands[-1]
        if x.shape != y.shape:
            raise ValueError(f"x has shape {x.shape} and y has {y.shape}, but they must be equal")
        if x.on_device != y.on_device:
            raise TypeError("x and y must both be host arrays, or both be device arrays")
        return operands

    def _job(self, operands: list[Buffer]) -> Job:
        formats = tuple(map(_format, operands, self._names))
        if operands[0].on_device:
            fill = _fill_on_gpu(self._endpoint.comm, self._accumulator.tally, formats, operands)
        else:
            fill = self._fill_on_host(formats, operands[0], operands[-1])

        def steps() -> Job:
            yield from fill
            yield from self._post.job(Arguments(self._call, self._accumulator.tally, op="sum"))

        return steps()

    def _fill_on_host(self, formats: tuple[Format, ...], x: Buffer, y: Buffer) -> Job:
        terms = self._known.get(_layout(x, y))
        if terms is None:
            route = walk.plan(x.shape, x.strides, y.strides)
            terms = self._known[_layout(x, y)] = Terms(formats, route)
        self._accumulator.clear()
        self._accumulator.add(terms, x.address, y.address)
        yield from ()


def _layout(x: Any, y: Any) -> Hashable:
    return x.shape, x.strides, x.dtype, y.shape, y.strides, y.dtype


def _format(operand: Buffer, name: str) -> Format:
    form = format_of(operand.dtype)
    if form is None:
        raise TypeError(
            f"{name} has dtype {operand.dtype}, but must be real: bool, an integer, float16, "
            "bfloat16, float32 or float64"
        )
    return form
