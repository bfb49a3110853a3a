"""Reduces and broadcasts single numbers, which combine as Python's do, whatever each rank's type.

A number travels as one `Number` record, on the call's usual program. Nearly always that gives the
result. Where it cannot, as for an integer beyond 62 bits, it tells all ranks so, and they go on to
exchange the numbers themselves.
"""

import copy
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import adapt, dtypes
from hpccoll.arrays.adapt import describe, note_write
from hpccoll.arrays.buffer import Template, check_output
from hpccoll.config.values import as_integer
from hpccoll.errors import MismatchError
from hpccoll.group.calls import objects
from hpccoll.group.calls.call import Call, Context, as_checked
from hpccoll.native import signals
from hpccoll.native.post_layout import (
    COMPLEX,
    FIRST_DTYPE,
    INTEGER,
    INTEGER_LIMIT,
    NUMBER,
    PYTHON,
    REAL,
    UNSETTLED,
)
from hpccoll.planning.placement import detail_of
from hpccoll.planning.planner import Request
from hpccoll.runtime.post import Arguments
from hpccoll.runtime.scheduler import Failed, Job, ResultError
from hpccoll_kernels.float_mode import in_default_mode
from hpccoll_kernels.pairs import EXACT_PAIR
from hpccoll_kernels.user_op import UserOp

Record: TypeAlias = NDArray[np.void]

SEEN_BY_ALL = ("all_reduce", "broadcast")  # whose record is the same on all ranks

# Narrower floats travel as arrays, since they round as no number of Python's does.
NUMPY_TYPES = tuple(np.dtype(code).type for code in "?bhilqBHILQdD")
_DTYPES = tuple(dict.fromkeys(map(np.dtype, NUMPY_TYPES)))
_TYPE_BITS = {"b": 0, "i": INTEGER, "u": INTEGER, "f": REAL, "c": COMPLEX}
KINDS: dict[type, int] = {
    **{kind: _TYPE_BITS[np.dtype(kind).kind] | PYTHON for kind in (bool, int, float, complex)},
    **{
        kind: _TYPE_BITS[np.dtype(kind).kind] | FIRST_DTYPE << _DTYPES.index(np.dtype(kind))
        for kind in NUMPY_TYPES
    },
}
# `post` matches dtypes by identity. With one for each type, it knows which ops suit it.
RECORD_DTYPES = {kind: copy.copy(NUMBER) for kind in KINDS}
_KIND_OF_RECORD = {id(dtype): kind for kind, dtype in RECORD_DTYPES.items()}
PAIR_TYPES: tuple[type, ...] = (
    float,
    int,
    bool,
    *(np.dtype(code).type for code in "?bhilqBHILQefd"),
)


class DoesNotFitError(ResultError, OverflowError, ValueError):
    pass


def is_number(x: object) -> bool:
    is_subclass = isinstance(x, int | float | complex) and not isinstance(x, np.generic)
    return type(x) in KINDS or is_subclass


def kind_of_record(dtype: dtypes.DType) -> type | None:
    return _KIND_OF_RECORD.get(id(dtype))


def check(context: Context, given: Arguments, kind: type) -> Request:
    """Return what a call on a number of that type asks for."""
    op = given.op
    is_mean = isinstance(op, str) and op.lower() == "mean"
    dtype: dtypes.DType = np.dtype(float if is_mean and kind in (bool, int) else kind)
    like = Template((), dtype, is_torch=False, on_device=False)
    # Python runs a user's function on its own integers, so Numba need not be able to.
    if isinstance(op, UserOp) and kind in (bool, int) and given.collective != "exclusive_scan":
        return context.check(given._replace(op="sum"), like)._replace(op=op)
    return context.check(given, like)


def plain(x: Any) -> Any:
    """Return an instance of a subclass, such as an `IntEnum`, as the number that it stands for."""
    if type(x) in KINDS:
        return x
    bases: tuple[Any, ...] = (int, float, complex)
    return next(base(x) for base in bases if isinstance(x, base))


def encode(x: Any) -> Record:
    kinds, dtype = KINDS[type(x)], RECORD_DTYPES[type(x)]
    if kinds & REAL:
        return np.array((0, x, 0.0, kinds), dtype)
    if kinds & COMPLEX:
        return np.array((0, x.real, x.imag, kinds), dtype)
    if -INTEGER_LIMIT < (whole := int(x)) < INTEGER_LIMIT:
        return np.array((whole, whole, 0.0, kinds), dtype)
    return np.array((0, 0.0, 0.0, kinds | UNSETTLED), dtype)


def _decode(record: Record) -> Any:
    integer, real, imaginary, kinds = record.item()
    if kinds & COMPLEX:
        return complex(real, imaginary)
    if kinds & REAL:
        return real
    return integer if kinds & INTEGER else bool(integer)


def converted(value: Any, dtype: dtypes.DType, may_wrap: bool = False) -> Any:
    """Return a NumPy scalar of the same value."""
    if may_wrap and dtype.kind in "iu":
        return np.uint64(value % 2**64).astype(dtype)
    if may_wrap or _fits(value, dtype):
        return dtype.type(value)
    raise DoesNotFitError(f"the result is {value!r}, which does not fit this rank's {dtype}")


def _fits(value: Any, dtype: dtypes.DType) -> bool:
    if isinstance(value, complex):
        return dtype.kind == "c"
    if dtype.kind in "fc":
        return isinstance(value, float) or abs(value) <= np.finfo(np.float64).max.item()
    lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(lowest <= value <= highest and value == int(value))


def _ordered(choose: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    def place(value: Any) -> tuple[Any, float]:
        return value, 1.0 if value else math.copysign(1.0, value)

    def combine(a: Any, b: Any) -> Any:
        has_nan = any(isinstance(value, float) and math.isnan(value) for value in (a, b))
        return math.nan if has_nan else choose(a, b, key=place)

    return combine


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "min": _ordered(min),
    "max": _ordered(max),
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
    "land": operator.and_,
    "lor": operator.or_,
}


@in_default_mode
def _fold(op: str, values: list[Any]) -> Any:
    """Combine neighbours level by level, which is the order of `reproducible`."""
    count, widest = len(values), max(map(type, values), key=KINDS.__getitem__)
    combine = op.function if isinstance(op, UserOp) else _OPERATORS[op]
    is_logical = op in ("land", "lor")
    values = list(map(bool, values)) if is_logical else values
    while len(values) > 1:
        values = [functools.reduce(combine, values[i : i + 2]) for i in range(0, len(values), 2)]
    if is_logical:
        return widest(values[0])
    return values[0] / count if op == "mean" else values[0]


def run(context: Context, given: Arguments) -> Any:
    """Make a blocking call with no `out`. `type(x)` is one of `KINDS`."""
    collective, x, _, op, root, algorithm, *_ = given
    post, rank = context.post.call, context.endpoint.host.rank
    record = verdict = encode(x)
    post(collective, record, None, op, root, algorithm, False)
    if collective not in SEEN_BY_ALL:
        verdict = _verdict(x, record)
        post("all_reduce", verdict, None, "lor", None, None, False)
    kinds = verdict.item()[-1]
    seen = kinds | KINDS[type(x)]
    is_first = collective == "exclusive_scan" and rank == 0
    if kinds & UNSETTLED or (seen // FIRST_DTYPE).bit_count() > 1 or is_first:
        return settle(context, given, record, kinds)
    if collective == "reduce" and root != rank:
        return None
    value = _decode(record)
    if isinstance(x, np.generic):
        return converted(value, x.dtype, may_wrap=not seen & PYTHON)
    is_reduced_bool = type(value) is bool and op is not None
    return _counted(value, dtypes.op_name(op, np.dtype(bool))) if is_reduced_bool else value


@signals.deferred
def settle(context: Context, given: Arguments, record: Record, kinds: int) -> Any:
    """Go on with a call whose `record` has been reduced. `kinds` are those of all ranks."""
    call = NumberCall(context, given)
    context.endpoint.run(call.settle(record, kinds))
    return call.result()


def _verdict(x: Any, record: Record) -> Record:
    """Return what this rank has seen, which a further call tells the others."""
    return np.array((0, 0.0, 0.0, KINDS[type(x)] | record.item()[-1]), RECORD_DTYPES[bool])


def _counted(value: Any, op: str | None) -> Any:
    """A lone bool reaches a scan's second rank without passing through any kernel."""
    return int(value) if isinstance(value, bool) and op in ("sum", "prod") else value


class NumberCall(Call):
    def __init__(self, context: Context, given: Arguments) -> None:
        self.x = x = plain(given.x)
        self._context, self._rank = context, context.endpoint.host.rank
        self._dtype = np.dtype(type(x))
        self._is_pythons = not isinstance(x, np.generic)
        self._request = request = check(context, given, type(x))
        self._given = as_checked(given, request)._replace(out=None)
        self._has_result = request.collective != "reduce" or self._rank == request.root
        target = describe(given.out, "out") if self._has_result and given.out is not None else None
        if target is not None:
            check_output(target, Template((), request.dtype, is_torch=False, on_device=False), 1)
        # A plan is asked for the type of its result before it has run.
        expected = _counted(request.dtype.type().item(), request.op) if self._is_pythons else x
        self._value = (expected if target is None else given.out) if self._has_result else None
        super().__init__([target], lambda: self._value)

    def fingerprint(self) -> int:
        task = self._context.planner.task(self._request._replace(dtype=NUMBER), NUMBER.itemsize)
        return detail_of(task.signature, task.types_digest)

    def job(self) -> Job:
        record = verdict = encode(self.x)
        yield from self._context.post.job(self._given._replace(x=record))
        if self._request.collective not in SEEN_BY_ALL:
            verdict = _verdict(self.x, record)
            yield from self._context.post.job(Arguments("all_reduce", verdict, op="lor"))
        yield from self.settle(record, verdict.item()[-1])

    def settle(self, record: Record, kinds: int) -> Job:
        request = self._request
        seen = kinds | KINDS[type(self.x)]  # a broadcast's record has only the root's
        seen_dtypes = [dtype for i, dtype in enumerate(_DTYPES) if seen & FIRST_DTYPE << i]
        if len(seen_dtypes) > 1:
            names = " and ".join(map(str, seen_dtypes))
            error = MismatchError(f"ranks disagree about {request.call}: its scalars are {names}")
            yield Failed(error)
        if not kinds & UNSETTLED:
            value = _decode(record)
        elif isinstance(request.op, UserOp) and (seen_dtypes or kinds & (REAL | COMPLEX)):
            widest = complex if kinds & COMPLEX else float if kinds & REAL else seen_dtypes[0]
            value = yield from self._reduce_as_array(np.dtype(widest))
        else:
            value = yield from self._exchange()
        if request.collective == "exclusive_scan" and self._rank == 0:
            value = dtypes.identity(request.op or "", self._dtype).item()
        self._value = self._delivered(_counted(value, request.op), may_wrap=not seen & PYTHON)

    def _reduce_as_array(self, dtype: dtypes.DType) -> Job:
        box = np.asarray(converted(adapt.as_python(self.x), dtype))
        yield from self._context.post.job(self._given._replace(x=box))
        return box.item()

    def _exchange(self) -> Job:
        collective, op = self._request.collective, self._request.op
        own = adapt.as_python(self.x)
        values = yield from objects.all_gather(self._context.post, "all_gather_object", own)
        if op is None:
            return values[self._request.root or 0]
        stop = {"scan": self._rank + 1, "exclusive_scan": self._rank}.get(collective, len(values))
        if not (stop and self._has_result):
            return None
        try:
            return _fold(op, values[:stop])
        except ArithmeticError as error:
            raise DoesNotFitError(f"the ranks' numbers cannot be combined: {error}") from error

    def _delivered(self, value: Any, may_wrap: bool) -> Any:
        (target,) = self.buffers
        if not self._has_result:
            return None
        if target is None:
            return value if self._is_pythons else converted(value, self._dtype, may_wrap)
        note_write(target.array)
        target.owner[...] = converted(value, dtypes.native(target.dtype), may_wrap)
        return target.array


def is_pair(x: object, op: object) -> bool:
    return isinstance(x, tuple) and op is not None and dtypes.is_locating(op)


def encode_pair(x: tuple[Any, ...]) -> Record:
    if len(x) != 2 or not isinstance(x[0], int | float | np.integer | np.floating | np.bool):
        raise TypeError(f"x must be a tuple of a real number and an integer, not {x!r}")
    value, index = x[0], as_integer("x's index", x[1])
    kind = PAIR_TYPES.index(type(value) if type(value) in PAIR_TYPES else type(plain(value)))
    try:
        rest = int(value) - int(float(value)) if isinstance(value, int | np.integer) else 0
        return np.array((float(value), index, rest, kind), EXACT_PAIR)
    except OverflowError:
        raise ValueError(f"x has an integer that is too long: {x!r}") from None


def decode_pair(record: Record) -> tuple[Any, int]:
    value, index, rest, kind = record.item()
    is_whole = issubclass(PAIR_TYPES[kind], int | np.integer)
    return PAIR_TYPES[kind](int(value) + rest if is_whole else value), index
