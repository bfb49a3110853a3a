"""Owns the memory behind a group's `post`. See `compiled/post.py` for what that does."""

import array
import ctypes
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import kinds, tensors
from hpccoll.arrays.adapt import describe, note_write
from hpccoll.arrays.buffer import Template, view_of_addresses
from hpccoll.arrays.dtypes import BYTE, REDUCIBLE, DType
from hpccoll.arrays.libraries import is_tensor
from hpccoll.arrays.scalars import SCALAR_TYPES
from hpccoll.native import post_layout
from hpccoll.native.number_layout import NUMBER
from hpccoll.native.post_layout import (
    DECLINED,
    DESCRIPTION_WORDS,
    MOST_AXES,
    STAGING_BYTES,
    Binding,
    Form,
    NumberType,
)
from hpccoll.planning.planner import Memo
from hpccoll.runtime.program_cache import ProgramCache

AUTO = "auto"
# A scatter's description gives a dtype by its place here.
DESCRIBED_DTYPES = [np.dtype(name) for name in REDUCIBLE.names if name != "bfloat16"]
BUFFER_TYPES = (bytes, bytearray, array.array)  # whose elements are always plain
NUMBER_TYPES = (float, np.float64, int, np.int64)  # the commonest, which it takes by itself
WORDS_PER_LOOP = 3
_MODULE = "runtime.compiled.post"


class Exchange(NamedTuple):
    """The call with which a collective opens, if it must learn its counts."""

    call: str
    schedule: str


class Collective(NamedTuple):
    schedule: str  # the collective of `schedules.registry` that carries it
    form: Form
    exchange: Exchange | None = None


# By the names in their signatures, the commonest first.
COLLECTIVES = {
    "all_reduce": Collective("all_reduce", Form.ELEMENTS),
    "barrier": Collective("all_reduce", Form.ELEMENTS),
    "broadcast": Collective("broadcast", Form.ELEMENTS),
    "reduce": Collective("reduce", Form.ELEMENTS),
    "all_gather": Collective(
        "all_gather", Form.JOIN, Exchange("all_gather (counts)", "all_gather")
    ),
    "gather": Collective("gather", Form.JOIN, Exchange("gather (counts)", "all_gather")),
    "reduce_scatter": Collective("reduce_scatter", Form.SPLIT),
    "scatter": Collective("scatter", Form.SCATTER, Exchange("scatter (counts)", "broadcast")),
    "all_to_all": Collective(
        "all_to_all", Form.TRANSPOSE, Exchange("all_to_all (counts)", "all_to_all")
    ),
    "scan": Collective("scan", Form.ELEMENTS),
    "exclusive_scan": Collective("exclusive_scan", Form.ELEMENTS),
    "all_reduce_many": Collective("all_reduce", Form.ELEMENTS),
    "exact_sum": Collective("all_reduce", Form.ELEMENTS),
    "exact_dot": Collective("all_reduce", Form.ELEMENTS),
    "broadcast_object": Collective("broadcast", Form.ELEMENTS),
    "all_gather_object": Collective(
        "all_gather", Form.JOIN, Exchange("all_gather_object", "all_gather")
    ),
    "gather_object": Collective("gather", Form.JOIN, Exchange("gather_object", "all_gather")),
}
_TABLE = (post_layout.Collective * len(COLLECTIVES))(
    *(
        post_layout.Collective(
            name=id(name),
            form=each.form,
            exchange=id(each.exchange),
            returns_input=each.schedule == "broadcast",
            returns_nothing=name == "barrier",
            takes_numbers=name in ("all_reduce", "broadcast"),
        )
        for name, each in COLLECTIVES.items()
    )
)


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
        is_on_elements = COLLECTIVES[self.collective].form == Form.ELEMENTS
        return self[: self._fields.index("counts")] if is_on_elements else tuple(self)


class Helper(Protocol):
    """What `post` leaves to Python."""

    def plan(
        self, key: Hashable, op: Any, algorithm: Any, dtype: DType, root: int | None, elements: int
    ) -> None:
        """Check the arguments and cache their program, unless `post` cannot move that dtype."""

    def go_on(self, *arguments: Any) -> Any:
        """Take over a call that has begun, and return its result or its `Work`."""

    def fall_back(self, *arguments: Any) -> Any:
        """The same, for a call that has been declined."""

    def on_error(self, error: BaseException, has_sent: bool) -> None: ...

    def finished(self, result: Any) -> Any:
        """Return the `Work` of a call that is over."""


class Post:
    """Its builtins are valid for as long as it lives.

    Attributes:
        call: Makes any call.
        attempt: Makes a call, or returns `DECLINED`.
    """

    def __init__(
        self,
        cache: ProgramCache,
        rank: int,
        size: int,
        helper: Helper,
        number_types: Iterable[tuple[type, int, DType]],
    ) -> None:
        """`number_types` are `NUMBER_TYPES`, each with its kinds and the dtype of its record."""
        self._entry = cache.entry
        self._held: list[Any] = []
        self._array_types: Memo[type, bool] = Memo()
        self._tensor_views: Memo[Hashable, NDArray[Any]] = Memo()
        self._objects = {
            "true": True,
            "false": False,
            "declined": DECLINED,
            "auto": AUTO,
            "x_name": "x",
            "out_name": "out",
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
            "array_types": self._array_types,
            "held": self._held,
            "adapt": self._adapt,
            "allocate": _allocate,
            "note_write": note_write,
            "plan": helper.plan,
            "go_on": helper.go_on,
            "on_error": helper.on_error,
            "finished": helper.finished,
        }
        self._memory = {
            **_words(("sent", "received", "offered", "input_bounds", "output_bounds"), size + 1),
            **_words(("shape", "strides", "box"), MOST_AXES),
            **_words(("loops",), WORDS_PER_LOOP * MOST_AXES),
            **_words(("description",), DESCRIPTION_WORDS),
            **_words(("source_staging", "target_staging"), STAGING_BYTES // np.int64().itemsize),
        }
        self.number = np.zeros((), NUMBER)
        real, integer = self.number["real"].reshape(1), self.number["integer"].reshape(1)
        self._values = {float: real.data, int: integer.data, np.float64: real, np.int64: integer}
        rows = [
            NumberType(id(kind), kinds, id(dtype), id(self._values[kind]))
            for kind, kinds, dtype in number_types
        ]
        self._number_types = (NumberType * len(rows))(*rows)
        self._state = post_layout.Post(
            number_types=ctypes.addressof(self._number_types),
            number_type_count=len(rows),
            number=self.number.ctypes.data,
            entry=ctypes.addressof(cache.entry),
            rank=rank,
            size=size,
            collectives=ctypes.addressof(_TABLE),
            collective_count=len(_TABLE),
            objects=post_layout.Objects(**{name: id(each) for name, each in self._objects.items()}),
            **{name: words.ctypes.data for name, words in self._memory.items()},
        )
        self.call: Callable[..., Any] = helper.fall_back
        self.attempt: Callable[..., Any] = lambda *_arguments: DECLINED
        self._fall_back = self.call
        address = ctypes.addressof(self._state)
        self._bindings = Binding(address, id(self._fall_back)), Binding(address, 0)
        if cache.is_available:
            self.call, self.attempt = (cache.builtin(_MODULE, "post", b) for b in self._bindings)
        self.conclude: Callable[[], Any] = cache.builtin(
            _MODULE, "conclude_later", self._bindings[1]
        )

    @property
    def status(self) -> int:
        return self._state.call.status

    @property
    def step(self) -> int:
        return self._state.call.step

    def give_up(self, form: Form) -> list[NDArray[np.int64]]:
        """Leave the rest of a call to Python, and return what its exchanges have brought."""
        heard = [self._memory["received"][:-1].copy()]
        if form == Form.SCATTER:
            heard = [self._memory["description"].copy(), *heard][: self.step]
        self._entry.is_posting = False
        self._held.clear()
        return heard

    def _adapt(self, given: Any, name: str) -> NDArray[Any] | None:
        """Return an ndarray on the same memory, if that is the host's."""
        if isinstance(given, SCALAR_TYPES):
            self._array_types[type(given)] = False
            return None
        if is_tensor(given):
            return self._view_of_tensor(given, name)
        if type(given) in BUFFER_TYPES:
            return np.asarray(memoryview(given))
        buffer = describe(given, name)
        if isinstance(given, np.ndarray):
            self._array_types[type(given)] = True
            return given
        view: NDArray[Any] | None = None if buffer.on_device else buffer.owner
        return view

    def _view_of_tensor(self, tensor: Any, name: str) -> NDArray[Any] | None:
        """Making one takes ten times as long as a call. It owns nothing, so it can be kept."""
        tensors.check_values_are_memory(tensor, name)
        if not tensor.is_cpu:
            return None
        placement = tensors.placement_of(tensor)
        view = self._tensor_views.get(placement)
        if view is None:
            buffer = describe(tensor, name)
            view = (
                view_of_addresses(buffer._replace(owner=None)).view(buffer.dtype)
                if buffer.size
                else buffer.owner
            )
            self._tensor_views[placement] = view
        return view


def _plain_dtypes() -> list[DType | None]:
    by_number: dict[int, DType] = {dtype.num: dtype for dtype in DESCRIBED_DTYPES}
    for twin in map(np.dtype, (np.longlong, np.ulonglong)):
        by_number[twin.num] = np.dtype(twin.name)
    return [by_number.get(number) for number in range(max(by_number) + 1)]


def _allocate(like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
    return kinds.new_host_array(Template(shape, dtype, is_tensor(like), on_device=False))


def _words(names: Iterable[str], count: int) -> dict[str, NDArray[np.int64]]:
    return {name: np.zeros(count, np.int64) for name in names}
