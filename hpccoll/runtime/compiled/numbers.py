"""Reduction kernels for `Number` records, with the signature of those for arrays."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from hpccoll.native.intrinsics import accessor, compiled, load
from hpccoll.native.post_layout import (
    COMPLEX,
    EXACT_IN_FLOAT,
    INTEGER,
    INTEGER_LIMIT,
    REAL,
    TYPE_BITS,
    UNSETTLED,
    Number,
)
from hpccoll_kernels.float_control import enter_default_mode, restore_mode

Value: TypeAlias = tuple[int, float, float, int]  # the fields of a `Number`

FINISHED = 1
FRACTIONAL = REAL | COMPLEX

number_at: Callable[[int], Any] = accessor(Number)


@compiled
def read(address: int) -> Value:
    number = number_at(address)
    return number.integer, number.real, number.imaginary, number.kinds


@compiled
def write(address: int, value: Value) -> None:
    number = number_at(address)
    number.integer, real, imaginary, number.kinds = value
    number.real = math.nan if math.isnan(real) else real  # the same bits in any order
    number.imaginary = math.nan if math.isnan(imaginary) else imaginary


@compiled
def arithmetic(integer: int, real: float, imaginary: float, kinds: int) -> Value:
    if kinds & FRACTIONAL:
        return 0, real, imaginary, kinds
    if not abs(real) < INTEGER_LIMIT:
        return 0, 0.0, 0.0, kinds | UNSETTLED
    return integer, float(integer), 0.0, kinds


@compiled
def add(left: Value, right: Value) -> Value:
    kinds = left[3] | right[3]
    return arithmetic(left[0] + right[0], left[1] + right[1], left[2] + right[2], kinds)


@compiled
def multiply(left: Value, right: Value) -> Value:
    kinds = left[3] | right[3]
    if not kinds & COMPLEX:
        return arithmetic(left[0] * right[0], left[1] * right[1], 0.0, kinds)
    real = left[1] * right[1] - left[2] * right[2]
    return 0, real, left[1] * right[2] + left[2] * right[1], kinds


@compiled
def precedes(left: Value, right: Value) -> bool:
    """A total order, in which -0.0 is below 0.0, and equal values go by their types."""
    if not (left[3] | right[3]) & REAL and left[0] != right[0]:
        return left[0] < right[0]
    ours = left[1], math.copysign(1.0, left[1]), left[3] & TYPE_BITS
    return ours < (right[1], math.copysign(1.0, right[1]), right[3] & TYPE_BITS)


@compiled
def choose(left: Value, right: Value, wants_left: bool) -> Value:
    is_left = math.isnan(left[1]) or (wants_left and not math.isnan(right[1]))
    winner, loser = (left, right) if is_left else (right, left)
    kinds = winner[3] | (loser[3] & ~TYPE_BITS)
    is_mixed = (left[3] ^ right[3]) & REAL
    if is_mixed and max(abs(left[0]), abs(right[0])) > EXACT_IN_FLOAT:
        kinds |= UNSETTLED
    return winner[0], winner[1], 0.0, kinds


@compiled
def minimum(left: Value, right: Value) -> Value:
    return choose(left, right, precedes(left, right))


@compiled
def maximum(left: Value, right: Value) -> Value:
    return choose(left, right, precedes(right, left))


@compiled
def whole(integer: int, left: Value, right: Value) -> Value:
    return integer, float(integer), 0.0, left[3] | right[3]


@compiled
def bitwise_and(left: Value, right: Value) -> Value:
    return whole(left[0] & right[0], left, right)


@compiled
def bitwise_or(left: Value, right: Value) -> Value:
    return whole(left[0] | right[0], left, right)


@compiled
def bitwise_xor(left: Value, right: Value) -> Value:
    return whole(left[0] ^ right[0], left, right)


@compiled
def truth(value: Value) -> int:
    return 1 if value[1] != 0 or value[2] != 0 else 0


@compiled
def logical_and(left: Value, right: Value) -> Value:
    return whole(truth(left) & truth(right), left, right)


@compiled
def logical_or(left: Value, right: Value) -> Value:
    return whole(truth(left) | truth(right), left, right)


@compiled
def postpone(left: Value, right: Value) -> Value:
    return 0, 0.0, 0.0, left[3] | right[3] | UNSETTLED


@compiled
def as_it_is(total: Value, _divisor: int) -> Value:
    return total


@compiled
def as_count(total: Value, _divisor: int) -> Value:
    return total[0], total[1], total[2], total[3] | INTEGER


@compiled
def as_truth(total: Value, _divisor: int) -> Value:
    return whole(truth(total), total, total)


@compiled
def as_mean(total: Value, divisor: int) -> Value:
    kinds = total[3] | REAL | (UNSETTLED if abs(total[0]) > EXACT_IN_FLOAT else 0)
    return 0, total[1] / divisor, total[2] / divisor, kinds


def _kernel(
    combine: Callable[[Value, Value], Value], finish: Callable[[Value, int], Value] = as_it_is
) -> Callable[..., int]:
    def kernel(
        sources: int, source_count: int, targets: int, target_count: int, count: int, divisor: int
    ) -> int:
        if count > 0:  # a call has one number, so most chunks have none
            mode = enter_default_mode()
            total = read(load(sources, 0))
            for source in range(1, source_count):
                total = combine(total, read(load(sources, source)))
            total = finish(total, divisor)
            for target in range(target_count):
                write(load(targets, target), total)
            restore_mode(mode)
        return FINISHED

    return kernel


reduce_sum = _kernel(add, as_count)
reduce_prod = _kernel(multiply, as_count)
reduce_mean = _kernel(add, as_mean)
reduce_min = _kernel(minimum)
reduce_max = _kernel(maximum)
reduce_band = _kernel(bitwise_and)
reduce_bor = _kernel(bitwise_or)
reduce_bxor = _kernel(bitwise_xor)
reduce_land = _kernel(logical_and, as_truth)
reduce_lor = _kernel(logical_or, as_truth)
reduce_user = _kernel(postpone)
