"""`exact_sum` and `exact_dot`: each rank fills a tally of integers, and those are all-reduced."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from hpccoll.arrays import scalars
from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer, host_buffer
from hpccoll.engine.endpoint import Endpoint
from hpccoll.engine.operation import Job
from hpccoll.group.call import Launcher
from hpccoll.group.dispatch import Dispatcher
from hpccoll.group.elementwise import Elementwise
from hpccoll.group.memo import Memo
from hpccoll.group.request import Request
from hpccoll_kernels.exact import tally, walk
from hpccoll_kernels.exact.cpu import Accumulator, Terms
from hpccoll_kernels.exact.formats import Format, format_of

OPERANDS_OF_CALL = {"exact_sum": ("x",), "exact_dot": ("x", "y")}


class ExactTotal:
    """One of the two calls. A sum is passed its array as both `x` and `y`."""

    def __init__(
        self, call: str, endpoint: Endpoint, elementwise: Elementwise, dispatcher: Dispatcher
    ) -> None:
        self._endpoint = endpoint
        self._launch = dispatcher.launch
        self._names = OPERANDS_OF_CALL[call]
        self._factors = len(self._names)
        self._accumulator = Accumulator(self._factors)
        words = host_buffer(self._accumulator.tally)
        request = Request(call, "all_reduce", words.dtype, "sum")
        self._all_reduce = elementwise.call(request, words, words)
        self._launcher: Launcher | None = None
        self._known: Memo[Hashable, Terms] = Memo()

    def run(self, x: Any, y: Any) -> float:
        accumulator, endpoint = self._accumulator, self._endpoint
        words = accumulator.tally
        # An unfinished call may yet write these arrays, so then this one queues behind it.
        is_lean = type(x) is type(y) is np.ndarray and endpoint.queues.is_idle()
        if is_lean and (terms := self._known.get(_layout(x, y))):
            address = x.ctypes.data
            accumulator.clear()
            accumulator.add(terms, address, address if y is x else y.ctypes.data)
            if not (self._launcher and self._launch(self._launcher, words, words)):
                endpoint.run(self._all_reduce.job())
        else:
            with endpoint.refusing_on_error():
                job = self._job(self._check(x, y))
            endpoint.run(job)
            self._launcher = self._launcher or self._all_reduce.launcher()
        return tally.rounded(words, self._factors)

    def _check(self, *arrays: Any) -> list[Buffer]:
        operands = [_describe(*named) for named in zip(arrays, self._names, strict=False)]
        x, y = operands[0], operands[-1]
        if x.shape != y.shape:
            raise ValueError(f"x has shape {x.shape} and y has {y.shape}, but they must be equal")
        if x.on_device != y.on_device:
            raise TypeError("x and y must both be host arrays, or both be device arrays")
        return operands

    def _job(self, operands: list[Buffer]) -> Job:
        formats = tuple(map(_format, operands, self._names))
        x, y = operands[0], operands[-1]
        if x.on_device:
            raise TypeError("x must be a host array")
        key = _layout(x, y)
        terms = self._known.get(key)
        if terms is None:
            terms = self._known[key] = Terms(formats, walk.plan(x.shape, x.strides, y.strides))

        def steps() -> Job:
            self._accumulator.clear()
            self._accumulator.add(terms, x.address, y.address)
            yield from self._all_reduce.job()

        return steps()


def _layout(x: Any, y: Any) -> Hashable:
    return x.shape, x.strides, x.dtype, y.shape, y.strides, y.dtype


def _describe(array: Any, name: str) -> Buffer:
    try:
        boxed = scalars.as_array(array)
    except ValueError:
        raise ValueError(f"{name} is {array}, which does not fit in int64") from None
    return describe(boxed, name)


def _format(operand: Buffer, name: str) -> Format:
    form = format_of(operand.dtype)
    if form is None:
        raise TypeError(
            f"{name} has dtype {operand.dtype}, but must be real: bool, an integer, float16, "
            "bfloat16, float32 or float64"
        )
    return form
