"""Python's side of `post`: plans its programs, and goes on with what it hands over or declines.

`post` declines GPU arrays that must be packed, elements that have to be converted, and whatever
might be an error. Such a call becomes a job, which checks it, stages its arrays, and posts it.
"""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from hpccoll.arrays import dtypes
from hpccoll.arrays.adapt import SCALAR_TYPES, box, describe
from hpccoll.arrays.buffer import Template, host_buffer
from hpccoll.arrays.devices import Streams
from hpccoll.arrays.dtypes import BYTE, DType
from hpccoll.arrays.libraries import is_tensor
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.diagnostics.fingerprints import GPU_SET_UP
from hpccoll.group.calls import elementwise, numbers, objects
from hpccoll.group.calls.call import Context, Resolution, job_of, on_unmoved_tensors
from hpccoll.group.calls.messages import Advance, Messaging
from hpccoll.group.calls.numbers import KINDS, RECORD_DTYPES
from hpccoll.group.calls.rows import Rows
from hpccoll.native import signals
from hpccoll.native.layout import Status
from hpccoll.native.post_layout import NUMBER, Form, Step
from hpccoll.planning.assembler import AssembledProgram
from hpccoll.planning.device_program import DeviceTask
from hpccoll.planning.planner import Planner, Request
from hpccoll.runtime.adapters import TensorView
from hpccoll.runtime.host import HostCall
from hpccoll.runtime.post import (
    CALLS,
    NUMBER_TYPES,
    Arguments,
    Exchange,
    GpuKey,
    Heard,
    Post,
    RequestMemory,
)
from hpccoll.runtime.program_cache import Key
from hpccoll.runtime.queues import COLLECTIVES as COLLECTIVE_QUEUE
from hpccoll.runtime.scheduler import CompiledOperation, Failed, Job
from hpccoll.runtime.work import PostedWork
from hpccoll.schedules.collectives import COLLECTIVES

WORD_BITS = 64
COUNT_DTYPE = np.dtype(np.int64)


class Dispatcher:
    def __init__(self, endpoint: Endpoint, planner: Planner) -> None:
        self._endpoint, self._planner = endpoint, planner
        self._planning_error: Exception | None = None
        number_types = [(kind, KINDS[kind], RECORD_DTYPES[kind]) for kind in NUMBER_TYPES]
        self._messaging = Messaging(endpoint)
        parts = endpoint.host, endpoint.gpu, endpoint.program_cache, endpoint.queues
        self._post = post = Post(*parts, endpoint.point_to_point, self, number_types)
        self.post, self.attempt = post.call, post.attempt
        self.context = Context(endpoint, planner, post)
        endpoint.release_requests = post.release_requests
        endpoint.gpu.all_gather = lambda item: objects.all_gather(post, GPU_SET_UP, item)

    @signals.deferred
    def plan(
        self, key: Hashable, op: Any, algorithm: Any, dtype: DType, root: int | None, elements: int
    ) -> bool:
        try:
            if isinstance(key, Exchange):
                self._plan_exchange(key, root, elements)
            elif dtype.hasobject or dtypes.native(dtype) != dtype:
                return False
            else:
                self._plan_call(key, op, algorithm, dtype, root, elements)
        except Exception as error:
            self._planning_error = error
            raise
        return True

    def _plan_call(
        self, key: Any, op: Any, algorithm: Any, dtype: DType, root: int | None, elements: int
    ) -> None:
        name, on_device = (key.call, True) if isinstance(key, GpuKey) else (key, False)
        like = Template((), dtype, is_torch=False, on_device=on_device)
        given = Arguments(name, None, op=op, root=root, algorithm=algorithm)
        request = elementwise.check(self.context, given, like)
        is_first = request.collective == "exclusive_scan" and self._endpoint.host.rank == 0
        identity = None
        if is_first and numbers.kind_of_record(dtype) is None:
            identity = np.asarray(dtypes.identity(request.op or "", dtype))
        is_plain = dtype.itemsize > 0 and dtypes.travels_as_is(dtype)
        is_for_jobs = not is_plain or (is_first and on_device)
        self._cache(Key(key, op, algorithm, dtype), request, elements, identity, is_for_jobs)

    def _plan_exchange(self, exchange: Exchange, root: int | None, elements: int) -> None:
        key = Key(exchange, None, None, None)
        if exchange.schedule == "broadcast":
            self._cache(key, Request(*exchange, BYTE, root=root), elements)
            return
        nbytes = COUNT_DTYPE.itemsize  # that each rank gets from each
        agreed = COLLECTIVES[exchange.schedule].agreed_bytes(self._endpoint.host.size * nbytes)
        program = self._program(Request(*exchange, COUNT_DTYPE), agreed)
        self._endpoint.program_cache.add(
            key, root, range(1, 2), nbytes, program, has_equal_blocks=True
        )

    def _program(self, request: Request, nbytes: int) -> AssembledProgram:
        program = self._planner.program(request, nbytes)
        if isinstance(program, DeviceTask):
            program = self._endpoint.gpu.program_for(program)
        self._endpoint.host.reserve(program)
        return program

    def _cache(
        self,
        key: Key,
        request: Request,
        count: int,
        identity: Any = None,
        is_for_jobs: bool = False,
    ) -> None:
        """File the program for `count` elements, and for all counts like it."""
        program = self._program(request, count * request.dtype.itemsize)
        units = request.dtype.itemsize // program.task.dtype.itemsize
        counts = self._planner.counts_like(request, count)
        self._endpoint.program_cache.add(
            key, request.root, counts, units, program, identity=identity, is_for_jobs=is_for_jobs
        )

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
            call = numbers.NumberCall(self.context, given)
            yield from call.settle(record, fields.number.kinds)
            work._result = call.result()
        else:
            work._result = yield from job_of(self.resolve(given, request.heard(), streams))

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
        given = Arguments(collective, x, out, op, root, algorithm, *rest)
        if form == Form.ELEMENTS and out is None and not is_async:
            if type(x) in KINDS:
                return numbers.run(self.context, given)
            if (pair := _as_pair(x, op)) is not None:
                result = self.post(collective, pair, None, op, root, algorithm, False)
                return None if result is None else numbers.decode_pair(result)
            if is_scalar and not numbers.is_number(x):
                result = self.post(collective, box(x), None, op, root, algorithm, False)
                return None if result is None else result[()]
        elif is_scalar and form not in (Form.ELEMENTS, Form.BUCKETS):
            return self.post(collective, box(x), out, op, root, algorithm, *rest)
        return self.submit(self.resolve, given, async_op=is_async)

    @signals.deferred
    def submit(self, prepare: Callable[..., Resolution], *args: Any, async_op: bool) -> Any:
        """Queue a call as a job, with every check."""
        with self._endpoint.refusing_on_error():
            job = job_of(prepare(*args))
        return (
            self._endpoint.start((job, COLLECTIVE_QUEUE)) if async_op else self._endpoint.run(job)
        )

    def resolve(
        self, given: Arguments, heard: Heard | None = None, streams: Streams | None = None
    ) -> Resolution:
        """Check a call. `heard` is what its exchange has brought, if `post` has made that."""
        form = CALLS[given.collective].form
        if form == Form.BUCKETS:
            return elementwise.FusedCall(self.context, given)
        if form == Form.ELEMENTS:
            return elementwise.prepare(self.context, given)
        return Rows(self.context, given, heard, streams).prepare()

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
        return numbers.encode_pair(x) if numbers.is_pair(x, op) else None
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
