"""Owns the memory behind a group's `post`. See `compiled/post.py` for what that does."""

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Generator, Hashable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.adapt import note_write_to_tensor
from hpccoll.arrays.buffer import Template
from hpccoll.arrays.devices import Streams
from hpccoll.arrays.dtypes import BYTE, REDUCIBLE, DType
from hpccoll.diagnostics.fingerprints import GPU_SET_UP
from hpccoll.native import machine_code, post_layout, signals
from hpccoll.native.layout import BUCKET_BYTES, WORD_BYTES, Status
from hpccoll.native.post_layout import (
    DECLINED,
    DESCRIPTION_WORDS,
    DTYPE_WORD,
    HEAD_BUCKETS,
    MOST_AXES,
    MOST_POLLED,
    MOST_POSTED,
    NUMBER,
    PICKLED,
    STAGING_BYTES,
    Action,
    Binding,
    Form,
    NumberType,
    PostedRequest,
)
from hpccoll.runtime import adapters, scheduler
from hpccoll.runtime.gpu import GroupGpu
from hpccoll.runtime.host import HostCall, HostEngine
from hpccoll.runtime.messages import PointToPoint
from hpccoll.runtime.program_cache import ProgramCache
from hpccoll.runtime.queues import Queues
from hpccoll.runtime.scheduler import Job, Operation
from hpccoll.runtime.work import PostedWork
from hpccoll.schedules.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    COLLECTIVES,
    GATHER,
    Collective,
    Part,
)

AUTO = "auto"
BUCKET = "bucket"  # of an `all_reduce_many`, which Python has packed
SCATTER_OPENING = "scatter (counts)"
MEETINGS = ("barrier", "plan", "empty", "split")  # which move no data
# A scatter's description gives a dtype by its place here.
DESCRIBED_DTYPES = [np.dtype(name) for name in REDUCIBLE.names if name != "bfloat16"]
NUMBER_TYPES = (float, np.float64, int, np.int64, bool, complex)  # which it takes by itself
WITH_COUNTS = (Form.JOIN, Form.SPLIT, Form.SCATTER, Form.TRANSPOSE)
WORDS_PER_LOOP = 3
MOST_POOLED = 64  # requests that stay in the pool when the scheduler takes over
STEPS_OF_FORM = {
    **dict.fromkeys((Form.ELEMENTS, Form.NEIGHBOURS), machine_code.ELEMENTS),
    **dict.fromkeys(WITH_COUNTS, machine_code.BLOCKS),
    Form.BUCKETS: machine_code.BUCKETS,
    Form.MESSAGES: machine_code.MESSAGES,
}


class Exchange(NamedTuple):
    """The call with which a collective opens, if it must learn its counts."""

    call: str
    schedule: str


class GpuKey(NamedTuple):
    """What the programs of a call on GPU arrays are filed under."""

    call: str


class CallKind(NamedTuple):
    """How `post` makes the calls of one name."""

    schedule: str  # the collective that carries them, if any
    form: Form
    exchange: Exchange | None = None


def _kind_of(collective: Collective, name: str) -> CallKind:
    """Its record says which blocks it moves, and so what its ranks must first learn."""
    opening = f"{name} (counts)" if name == collective.name else name
    if not collective.has_counts:
        return CallKind(collective.name, Form.ELEMENTS)
    if collective.is_personalized:
        return CallKind(collective.name, Form.TRANSPOSE, Exchange(opening, ALL_TO_ALL.name))
    if collective.reads is Part.OWN_BLOCK:
        return CallKind(collective.name, Form.JOIN, Exchange(opening, ALL_GATHER.name))
    if collective.has_root:
        return CallKind(collective.name, Form.SCATTER, Exchange(opening, BROADCAST.name))
    return CallKind(collective.name, Form.SPLIT)


_CARRIED_BY = {
    **COLLECTIVES,
    **dict.fromkeys(MEETINGS, ALL_REDUCE),
    "exact_sum": ALL_REDUCE,
    "exact_dot": ALL_REDUCE,
    "broadcast_object": BROADCAST,
    "all_gather_object": ALL_GATHER,
    "gather_object": GATHER,
    BUCKET: ALL_REDUCE,
    SCATTER_OPENING: BROADCAST,
}
CALLS = {
    **dict.fromkeys(("send", "recv", "sendrecv"), CallKind("", Form.MESSAGES)),
    **{name: _kind_of(collective, name) for name, collective in _CARRIED_BY.items()},
    "all_reduce_many": CallKind(ALL_REDUCE.name, Form.BUCKETS),
    GPU_SET_UP: _kind_of(ALL_GATHER, GPU_SET_UP),
    "halo": CallKind("", Form.NEIGHBOURS),
}
_GPU_KEYS = {name: GpuKey(name) for name in CALLS}
_TABLE = (post_layout.PostedKind * len(CALLS))(
    *(
        post_layout.PostedKind(
            name=id(name),
            form=each.form,
            on_gpu=id(_GPU_KEYS[name]),
            exchange=id(each.exchange),
            returns_input=each.schedule == "broadcast",
            is_barrier=name == "barrier",
            takes_numbers=name in ("all_reduce", "broadcast"),
        )
        for name, each in CALLS.items()
    )
)


@signals.deferred
def _load_steps(name: str) -> None:
    form = CALLS[name].form
    if form == Form.MESSAGES:
        machine_code.load_together(machine_code.TRANSFERS, machine_code.MESSAGES)
    _TABLE[list(CALLS).index(name)].take_stage = machine_code.address_of(*STEPS_OF_FORM[form])


class Arguments(NamedTuple):
    """Those of `post`, as in `PostArguments`."""

    collective: str
    x: Any
    out: Any = None
    op: Any = None
    root: Any = None
    algorithm: Any = None
    async_op: Any = False
    counts: Any = None
    recv_counts: Any = None
    return_counts: Any = False
    split_axis: Any = 0
    concat_axis: Any = 0

    def for_post(self) -> tuple[Any, ...]:
        has_counts = CALLS[self.collective].form in WITH_COUNTS
        return tuple(self) if has_counts else self[: self._fields.index("counts")]


class Helper(Protocol):
    """What `post` leaves to Python."""

    def plan(
        self, key: Hashable, op: Any, algorithm: Any, dtype: DType, root: int | None, elements: int
    ) -> bool:
        """Check the arguments, and cache their program if `post` can move that dtype."""

    def rest_of(self, request: "RequestMemory") -> Job:
        """Return the job that goes on with a request which is handed over to the scheduler."""

    def fall_back(self, *arguments: Any) -> Any:
        """Take a call that has been declined, and return its result or its `Work`."""

    def on_refusal(self, error: BaseException, name: str) -> None:
        """A call has raised `error` before it was queued."""


class Heard(NamedTuple):
    """What a call's opening exchange has brought. A scatter's may say that a pickle will tell."""

    counts: list[int]
    template: Template | None = None  # of a scatter's array


class RequestMemory:
    """The memory of one request."""

    def __init__(self, fields: PostedRequest, size: int) -> None:
        """`size` is the group's, or 0 for a message."""
        self.fields = fields
        self.event: object = None
        self._held: list[Any] = [None]
        lengths = {
            **dict.fromkeys(("sent", "received", "offered"), size),
            **dict.fromkeys(("input_bounds", "output_bounds"), size + 1),
            **dict.fromkeys(("shape", "strides", "box"), MOST_AXES),
            "loops": WORDS_PER_LOOP * MOST_AXES,
            "description": DESCRIPTION_WORDS,
        }
        self._words = np.empty(sum(lengths.values()), np.int64)
        address = self._words.ctypes.data
        for name, length in lengths.items():
            setattr(fields, name, address)
            address += length * self._words.itemsize
        fields.held = id(self._held)
        self.address = ctypes.addressof(fields)

    def object_in(self, name: str) -> Any:
        address = getattr(self.fields, name)
        return ctypes.cast(address, ctypes.py_object).value if address else None

    def heard(self) -> Heard:
        fields = self.fields
        counts = _words_at(fields.received, fields.size)
        if post_layout.PostedKind.from_address(fields.collective).form != Form.SCATTER:
            return Heard(counts)
        if _words_at(fields.description, DESCRIPTION_WORDS)[DTYPE_WORD] == PICKLED:
            return Heard([])
        shape = (sum(counts), *_words_at(fields.shape, fields.ndim)[1:])
        is_torch = bool(fields.returns_tensor)
        return Heard(counts, Template(shape, self.object_in("dtype"), is_torch, on_device=False))


def _words_at(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


def _slot_of(name: str) -> int:
    """Return which word of a `PostedWork` holds that attribute."""
    probe = PostedWork.__new__(PostedWork)
    setattr(probe, name, name)
    return _words_at(id(probe), PostedWork.__basicsize__ // WORD_BYTES).index(id(name))


class Post:
    """Its builtins are valid for as long as it lives. `compiled/post.py` gives their arguments.

    Attributes:
        call: Makes any call.
        attempt: Makes a call, or returns `DECLINED`.
    """

    def __init__(
        self,
        host: HostEngine,
        gpu: GroupGpu,
        cache: ProgramCache,
        queues: Queues,
        point_to_point: PointToPoint,
        helper: Helper,
        number_types: Iterable[tuple[type, int, DType]],
    ) -> None:
        """`number_types` are `NUMBER_TYPES`, each with its kinds and the dtype of its record."""
        self._host, self._queues, self._point_to_point = host, queues, point_to_point
        self._helper, self._gpu, self._entry = helper, gpu, cache.entry
        self._requests: dict[int, RequestMemory] = {}  # by address
        self._retired = weakref.WeakValueDictionary[int, RequestMemory]()
        readers = adapters.Adapters(gpu)
        self._objects = {
            **_CONSTANTS,
            "array_types": readers.by_type,
            "long_staging": [None, None],
            "queues": queues,
            "queue_table": queues.table,
            "adapt": readers.adapt,
            "load_steps": _load_steps,
            "view_of_tensor": readers.view_of_tensor,
            "new_request": self._new_request,
            "new_event": self._new_event,
            "plan": helper.plan,
            "wait": self._wait,
            "leave": self._leave,
            "on_refusal": helper.on_refusal,
            "on_interrupt": self._on_interrupt,
        }
        shared_bucket = host.fifos.bucket() if host.fifos else None
        self._memory: dict[str, NDArray[Any]] = {
            "heads": np.empty(MOST_POSTED, np.int64),
            "head_buckets": np.zeros(HEAD_BUCKETS, np.int64),
            "polled": np.empty(MOST_POLLED, np.int64),
            "source_staging": np.empty(STAGING_BYTES, BYTE),
            "target_staging": np.empty(STAGING_BYTES, BYTE),
            "bucket": np.empty(BUCKET_BYTES, BYTE) if shared_bucket is None else shared_bucket,
            "number": (number := np.zeros((), NUMBER)),
        }
        real, integer = number["real"].reshape(1), number["integer"].reshape(1)
        self._values = {
            **dict.fromkeys((int, bool), integer.data),
            float: real.data,
            complex: _AsComplex(number),
            np.float64: real,
            np.int64: integer,
        }
        rows = [
            NumberType(id(kind), kinds, id(dtype), id(self._values[kind]))
            for kind, kinds, dtype in number_types
        ]
        self._number_types = (NumberType * len(rows))(*rows)
        addresses = {name: id(each) for name, each in self._objects.items()}
        self._state = post_layout.Post(
            entry=ctypes.addressof(cache.entry),
            objects=post_layout.Objects(**addresses, **_SLOTS),
            collectives=ctypes.addressof(_TABLE),
            collective_count=len(_TABLE),
            number_types=ctypes.addressof(self._number_types),
            number_type_count=len(rows),
            tensor_api=ctypes.addressof(adapters.api),
            is_prompt=queues.is_prompt,
            **{name: memory.ctypes.data for name, memory in self._memory.items()},
        )
        self._bindings: list[Binding] = []

        def builtin(action: Action, fallback: int = 0) -> Callable[..., Any]:
            self._bindings.append(Binding(ctypes.addressof(self._state), action, fallback))
            return cache.builtin(*machine_code.POST, self._bindings[-1])

        self._fall_back = helper.fall_back
        self.call, self.attempt = builtin(Action.POST, id(self._fall_back)), builtin(Action.POST)
        self.wait, self.resume = builtin(Action.WAIT), builtin(Action.RESUME)
        self._hand_over, self._describe = builtin(Action.HAND_OVER), builtin(Action.DESCRIBE)
        queues.posted = self

    def job(self, given: Arguments, detail: int = 0) -> Job:
        """Make a checked call in a job's turn. Its arrays are plain, and may be `Buffer`s.

        `detail` is a hash of what else the ranks must agree on.
        """
        request = self._blank_request(is_message=False, is_for_job=True, detail=detail)
        work = PostedWork(self._queues, ())
        if (yield from self._run(request, given, work)) != Status.DONE:
            raise MemoryError("the call is too large, or there is no memory in which to pack it")
        return work._result

    def learn_counts(self, given: Arguments) -> Generator[Operation, None, Heard]:
        """Like `job`, but make only the exchange with which the call opens."""
        request = self._blank_request(is_message=False, is_for_job=True, stops_at_counts=True)
        yield from self._run(request, given, None)
        return request.heard()

    def _run(self, request: RequestMemory, given: Arguments, work: PostedWork | None) -> Job:
        if (status := self._describe(request.address, *given.for_post())) != Status.WAITING:
            return status
        request.fields.work, operation = id(work), HostCall(self._host)
        operation.resume = functools.partial(self.resume, request.address)
        yield operation
        return operation.status

    def hand_over(self) -> list[tuple[PostedWork, Job, int]]:
        """Empty the queue. Return each request's `Work`, its job and the key of its queue."""
        requests = [self._requests[address] for address in self._hand_over()]
        for request in requests:
            if len(self._requests) > MOST_POOLED:
                self.retire(request)
        return [
            (request.object_in("work"), self._helper.rest_of(request), request.fields.queue)
            for request in requests
        ]

    def retire(self, request: RequestMemory) -> None:
        """Leave an unfinished request to its job, with which it is freed."""
        request.fields.is_pooled = False
        self._requests.pop(request.address, None)
        self._retired[request.address] = request

    def release_requests(self) -> None:
        """Free the pool, once no request is unfinished."""
        self._state.spare_collectives = self._state.spare_messages = 0
        self._requests.clear()

    def _blank_request(self, is_message: bool, **settings: int) -> RequestMemory:
        state, host = self._state, self._host
        fields = PostedRequest(
            post=ctypes.addressof(state),
            entry=state.entry,
            rank=host.rank,
            size=host.size,
            objects=state.objects,
            **settings,
        )
        if is_message:
            fields.transfer.context = self._point_to_point.load()
        return RequestMemory(fields, 0 if is_message else host.size)

    def _new_request(self, is_message: bool) -> int:
        request = self._blank_request(is_message, is_pooled=True)
        self._requests[request.address] = request
        return request.address

    def _new_event(self, address: int) -> None:
        request = self._requests.get(address) or self._retired[address]
        request.event = event = self._gpu.new_event()
        request.fields.gpu_call.ready = event.address

    @signals.deferred
    def _leave(self, work: PostedWork) -> PostedWork:
        """See to it that a call which has been started finishes by itself."""
        # A scheduler that is at work in another thread has kept `post` from starting it.
        if self._queues.is_prompt or self._entry.schedulers_inside:
            self._queues.take_posted()
            self._queues.get_going(work._requests)
        else:
            scheduler.progress_thread.attend_to(self._queues)
        return work

    @signals.deferred
    def _wait(self, work: PostedWork) -> Any:
        """Finish a blocking call."""
        work._hand_over()
        self._entry.is_posting = False
        return work.wait()

    def _on_interrupt(self, error: BaseException, work: PostedWork | None) -> None:
        if work is None or not work._is_finished():
            self._queues.fail(error, is_reported=True)


class _AsComplex:
    """A memoryview has no format for it."""

    def __init__(self, number: NDArray[Any]) -> None:
        self._parts = np.ndarray(1, complex, number, post_layout.Number.real.offset)  # type: ignore[attr-defined]

    def __getitem__(self, index: int) -> Any:
        return self._parts.item(index)


def _plain_dtypes() -> list[DType | None]:
    by_number: dict[int, DType] = {dtype.num: dtype for dtype in DESCRIBED_DTYPES}
    for twin in map(np.dtype, (np.longlong, np.ulonglong)):
        by_number[twin.num] = np.dtype(twin.name)
    return [by_number.get(number) for number in range(max(by_number) + 1)]


_SLOTS = {
    f"{name}_slot": _slot_of(f"_{name}")
    for name in ("queues", "requests", "request", "is_posted", "result", "on_gpu")
}
_CONSTANTS = {
    "true": True,
    "false": False,
    "declined": DECLINED,
    "auto": AUTO,
    "x_name": "x",
    "out_name": "out",
    "recv_name": "recv",
    "list": list,
    "tuple": tuple,
    "int64_type": np.int64,
    "int32_type": np.int32,
    "int64": np.dtype(np.int64),
    "int32": np.dtype(np.int32),
    "byte": BYTE,
    "dtypes": DESCRIBED_DTYPES,
    "plain_dtypes": _plain_dtypes(),
    "empty": np.empty,
    "work_type": PostedWork,
    "no_requests": (),
    "data_ptr_name": "data_ptr",
    "sort_name": "sort",
    "asarray": np.asarray,
    "memoryview": memoryview,
    "new_tensor": adapters.new_tensor,
    "new_gpu_array": adapters.new_gpu_array,
    "current_streams": Streams.current,
    "modules": sys.modules,
    "cupy_name": "cupy",
    "torch_name": "torch",
    "note_write": note_write_to_tensor,
}
