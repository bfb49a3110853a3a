"""Python's side of `post`: plans its programs, and goes on with what it hands over or declines.

A call that `post` declines becomes a job in the group's queue. That is so for GPU arrays that
must be packed, for elements that have to be converted, and for whatever might be an error. Its
messages are alike.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import dtypes
from hpccoll.arrays.adapt import SCALAR_TYPES, box, describe
from hpccoll.arrays.buffer import Template, host_buffer
from hpccoll.arrays.devices import Streams
from hpccoll.arrays.dtypes import BYTE, DType
from hpccoll.arrays.libraries import is_tensor
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.group.calls.call import Resolution, job_of
from hpccoll.group.calls.messages import Advance, Messaging
from hpccoll.group.calls.numbers import (
    KINDS,
    RECORD_DTYPES,
    NumberCall,
    decode_pair,
    encode_pair,
    is_number,
    is_pair,
)
from hpccoll.group.calls.recipes import Recipes
from hpccoll.native import signals
from hpccoll.native.layout import Status
from hpccoll.native.post_layout import NUMBER, Form, Step
from hpccoll.planning.assembler import AssembledProgram
from hpccoll.planning.planner import meeting
from hpccoll.planning.request import Request, check_algorithm, check_request
from hpccoll.runtime.host import HostCall
from hpccoll.runtime.operation import CompiledOperation, Failed, Job
from hpccoll.runtime.post import (
    CALLS,
    NUMBER_TYPES,
    Arguments,
    Exchange,
    GpuKey,
    Post,
    RequestMemory,
)
from hpccoll.runtime.program_cache import Key
from hpccoll.runtime.queues import COLLECTIVES as COLLECTIVE_QUEUE
from hpccoll.runtime.staging import on_unmoved_tensors
from hpccoll.runtime.tensor_views import TensorView
from hpccoll.runtime.work import PostedWork

WORD_BITS = 64


class Dispatcher:
    def __init__(self, endpoint: Endpoint, recipes: Recipes) -> None:
        self._endpoint = endpoint
        self._recipes = recipes
        self._planning_error: Exception | None = None
        self._run_number = recipes.numbers.run
        number_types = [(kind, KINDS[kind], RECORD_DTYPES[kind]) for kind in NUMBER_TYPES]
        self._messaging = Messaging(endpoint)
        parts = endpoint.host, endpoint.gpu, endpoint.program_cache, endpoint.queues
        self._post = Post(*parts, endpoint.point_to_point, self, number_types)
        self.post, self.attempt = self._post.call, self._post.attempt
        recipes.numbers.attempt = self.attempt

    @signals.deferred
    def plan(
        self, key: Hashable, op: Any, algorithm: Any, dtype: DType, root: int | None, elements: int
    ) -> None:
        try:
            if isinstance(key, Exchange):
                self._plan_exchange(key, root, elements)
            else:
                self._plan_call(key, op, algorithm, dtype, root, elements)
        except Exception as error:
            self._planning_error = error
            raise

    def _plan_call(
        self, key: Any, op: Any, algorithm: Any, dtype: DType, root: int | None, elements: int
    ) -> None:
        # Which ops suit a number's record depends on the number, so `NumberCall` caches those.
        if (
            dtype.hasobject
            or not (dtype.itemsize and dtypes.travels_as_is(dtype))
            or dtype == NUMBER
        ):
            return
        name, on_device = (key.call, True) if isinstance(key, GpuKey) else (key, False)
        schedule, size = CALLS[name].schedule, self._endpoint.host.size
        if key == "barrier":
            request = meeting(key)._replace(algorithm=check_algorithm(schedule, algorithm))
        else:
            like = Template((), dtype, is_torch=False, on_device=on_device)
            request = check_request(schedule, like, op, root, algorithm, size)._replace(call=name)
        identity = None
        if schedule == "exclusive_scan" and self._endpoint.host.rank == 0:
            if on_device:
                return
            identity = np.asarray(dtypes.identity(request.op or "", dtype))
        self._recipes.elementwise.cache(Key(key, op, algorithm, dtype), request, elements, identity)

    def _plan_exchange(self, exchange: Exchange, root: int | None, elements: int) -> None:
        key = Key(exchange, None, None, None)
        if exchange.schedule == "broadcast":
            request = Request(exchange.call, exchange.schedule, BYTE, root=root)
            self._recipes.elementwise.cache(key, request, elements)
            return
        program, extent = self._recipes.rows.lay_out_exchange(exchange)
        assert isinstance(program, AssembledProgram)
        self._endpoint.host.reserve(program)
        self._endpoint.program_cache.add(key, root, range(1, 2), extent.units, program, extent)

    def rest_of(self, request: RequestMemory) -> Job:
        work, given = request.object_in("work"), request.object_in("arguments")
        operands = zip(given[1:], map(request.object_in, ("x", "out")), strict=False)
        tensors = [
            host_buffer(view)._replace(array=array)
            for array, view in operands
            if view is not None and view.size and is_tensor(array)
        ]
        if request.fields.is_on_gpu:
            work._on_gpu = self._endpoint.gpu, given[1]
        job = self._resume(request, work, Arguments(*given))
        return on_unmoved_tensors(job, tensors, bool(request.fields.has_begun))

    def _resume(self, request: RequestMemory, work: PostedWork, given: Arguments) -> Job:
        fields, form = request.fields, CALLS[given.collective].form
        operation: CompiledOperation = HostCall(self._endpoint.host)
        if form == Form.MESSAGES:
            operation = Advance(self._endpoint, fields.transfer)
        elif form == Form.NEIGHBOURS:
            operation = copy.copy(given.x)
        views = [request.object_in("x"), request.object_in("out")]

        def resume(time_slice: int) -> int:
            if any(isinstance(view, TensorView) and view.is_freed for view in views):
                raise ValueError("a tensor's storage was freed while a call was using it")
            return int(self._post.resume(request.address, time_slice))

        operation.resume = resume
        yield operation
        if operation.status == Status.DONE:
            return
        self._post.retire(request)
        streams = request.object_in("streams") and Streams(*request.object_in("streams"))
        if form == Form.MESSAGES:
            work._result = yield from self._messaging.go_on_receiving(
                fields.transfer, given.out, streams
            )
        elif form == Form.BUCKETS:  # some of which have been reduced already
            yield Failed(MemoryError("there is no memory in which to pack an array"))
        elif fields.step == Step.ON_NUMBER:
            record = np.frombuffer(bytes(fields.number), NUMBER).reshape(())
            call = NumberCall(self._recipes.numbers, *given[: Arguments._fields.index("async_op")])
            yield from call.settle(record, fields.number.kinds)
            work._result = call.result()
        else:
            work._result = yield from job_of(self._resolve(given, request.heard(form), streams))

    def on_refusal(self, error: BaseException, name: str) -> None:
        # Any other exception is a signal handler's, and no call was made.
        is_refusal = isinstance(error, TypeError | ValueError) or error is self._planning_error
        self._planning_error = None
        if is_refusal and CALLS[name].form != Form.MESSAGES:
            self._endpoint.refuse()

    def fall_back(
        self, collective: str, x: Any, out: Any, op: Any, root: Any, algorithm: Any, *rest: Any
    ) -> Any:
        is_async, form = rest[0], CALLS[collective].form
        is_scalar = isinstance(x, np.generic) or type(x) in (bool, float, complex) or _is_short(x)
        if form == Form.MESSAGES and not is_scalar:
            name = "x" if collective == "recv" else "out"
            return self._messaging.submit(x, op, out, root, algorithm, name, is_async)
        is_on_elements = form == Form.ELEMENTS
        if (
            is_on_elements
            and out is None
            and not is_async
            and (pair := _as_pair(x, op)) is not None
        ):
            result = self.post(collective, pair, None, op, root, algorithm, False)
            return None if result is None else decode_pair(result)
        if type(x) in KINDS and is_on_elements and not is_async:
            return self._run_number(collective, x, out, op, root, algorithm)
        if is_scalar and form != Form.BUCKETS:
            if not is_on_elements:
                return self.post(collective, box(x), out, op, root, algorithm, *rest)
            if not (is_number(x) or is_async or out is not None):
                result = self.post(collective, box(x), None, op, root, algorithm, False)
                return None if result is None else result[()]
        arguments = Arguments(collective, x, out, op, root, algorithm, *rest)
        return self.submit(self._resolve, arguments, async_op=is_async)

    @signals.deferred
    def submit(
        self, recipe: Callable[..., Resolution], *args: Any, async_op: bool, **kwargs: Any
    ) -> Any:
        """Queue a call as a job, with every check."""
        with self._endpoint.refusing_on_error():
            job = job_of(recipe(*args, **kwargs))
        return (
            self._endpoint.start((job, COLLECTIVE_QUEUE)) if async_op else self._endpoint.run(job)
        )

    def _resolve(
        self,
        given: Arguments,
        heard: Sequence[NDArray[np.int64]] = (),
        streams: Streams | None = None,
    ) -> Resolution:
        """`heard` is what the exchanges that have already been made have brought."""
        recipes = self._recipes
        name, x, out, op, root, algorithm, _, counts, recv_counts, return_counts, split, concat = (
            given
        )
        schedule, form, _ = CALLS[name]
        if name == "barrier":
            return recipes.barrier(algorithm=algorithm)
        if form == Form.BUCKETS:
            return recipes.all_reduce_many(x, op, algorithm=algorithm)
        if form == Form.ELEMENTS:
            return recipes.on_elements(name, x, out, op, root, algorithm)
        if form == Form.SCATTER:
            return recipes.scatter_after(list(heard), x, out, root, algorithm, counts, streams)
        operands = recipes.rows.operands(schedule, x, out, op, root, algorithm)
        operands = operands._replace(
            request=operands.request._replace(call=name), return_counts=return_counts
        )
        if form == Form.JOIN:
            return recipes.rows.join(operands, heard[0] if heard else counts)
        if form == Form.SPLIT:
            return recipes.rows.split(operands, counts)
        received = heard[0] if heard else recv_counts
        return recipes.transposes.prepare(operands, split, concat, counts, received)

    def numpy_view(self, x: Any, name: str) -> Any:
        """Like the function, for a collective: a refused call takes its number."""
        try:
            return numpy_view(x, name)
        except (TypeError, ValueError):
            with self._endpoint.refusing_on_error():
                raise


def _as_pair(x: Any, op: Any) -> Any:
    """What is wrong with one is left for a job to find."""
    try:
        return encode_pair(x) if is_pair(x, op) else None
    except (TypeError, ValueError):
        return None


def _is_short(x: Any) -> bool:
    return type(x) is int and x.bit_length() < WORD_BITS


def numpy_view(x: Any, name: str) -> Any:
    """Return a scalar or another library's host array as an ndarray."""
    if isinstance(x, SCALAR_TYPES):
        return box(x, name)
    if type(x) is np.ndarray:
        return None
    buffer = describe(x, name)
    return None if buffer.on_device else buffer.owner
