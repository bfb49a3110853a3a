"""What each op means, for the CPU and the GPU alike.

Swapping two operands never changes the bits that are stored, so ranks that combine the same pair
of values in opposite orders agree.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from hpccoll_kernels.lanes import Lanes

Combine = Callable[[Lanes, Lanes], Lanes]

# Complex numbers fill two neighbouring lanes each.
REAL = slice(0, None, 2)
IMAGINARY = slice(1, None, 2)


def _unchanged(total: Lanes, divisor: Lanes) -> Lanes:
    return total


@dataclass(frozen=True)
class Operator:
    combine: Combine
    finish: Callable[[Lanes, Lanes], Lanes] = _unchanged  # given the total and the divisor


def _integer_minimum(a: Lanes, b: Lanes) -> Lanes:
    return (a < b).select(a, b)


def _integer_maximum(a: Lanes, b: Lanes) -> Lanes:
    return (a > b).select(a, b)


def _float_minimum(a: Lanes, b: Lanes) -> Lanes:
    return _pick_float(a < b, a, b, merge_tie=operator.or_)


def _float_maximum(a: Lanes, b: Lanes) -> Lanes:
    return _pick_float(a > b, a, b, merge_tie=operator.and_)


def _pick_float(prefer_a: Lanes, a: Lanes, b: Lanes, merge_tie: Combine) -> Lanes:
    """Follow IEEE 754's `minimum` and `maximum`: a NaN on either side wins, and -0 is below +0."""
    picked = (prefer_a | a.differs_from(a)).select(a, b)
    # Equal numbers can differ only in the sign of a zero.
    bits = f"u{a.dtype.itemsize}"
    tie = merge_tie(a.view(bits), b.view(bits)).view(a.dtype)
    return a.equals(b).select(tie, picked)


def _complex_product(a: Lanes, b: Lanes) -> Lanes:
    real = a[REAL] * b[REAL] - a[IMAGINARY] * b[IMAGINARY]
    imaginary = a[REAL] * b[IMAGINARY] + a[IMAGINARY] * b[REAL]
    return real.interleave(imaginary)


# Like Python's `and` and `or`, these pass on any non-zero value as true. Were they to yield only 0
# and 1, LLVM would hold the total as single bits, which is twenty times slower on bytes.
def _both(a: Lanes, b: Lanes) -> Lanes:
    return b.equals(0).select(b, a)


def _either(a: Lanes, b: Lanes) -> Lanes:
    return a.equals(0).select(b, a)


def _exactly_one(a: Lanes, b: Lanes) -> Lanes:
    return b.equals(0).select(a, a.equals(0).astype(a.dtype))


def _zero_or_one(total: Lanes, divisor: Lanes) -> Lanes:
    return total.differs_from(0).astype(total.dtype)


def _complex_logical(connective: Combine) -> Operator:
    def truth(z: Lanes) -> Lanes:
        return z[REAL].differs_from(0) | z[IMAGINARY].differs_from(0)

    def combine(a: Lanes, b: Lanes) -> Lanes:
        result = connective(truth(a), truth(b))
        return result.interleave(result & False).astype(a.dtype)

    def finish(total: Lanes, divisor: Lanes) -> Lanes:
        return combine(total, total)  # a lone source has not yet become 0 or 1

    return Operator(combine, finish)


_SUM = Operator(operator.add)
_MEAN = Operator(operator.add, finish=operator.truediv)
_PRODUCT = Operator(operator.mul)
_ALL = Operator(_both, finish=_zero_or_one)
_ANY = Operator(_either, finish=_zero_or_one)

FOR_BOOLEANS = {
    "sum": _ANY,
    "prod": _ALL,
    "min": _ALL,
    "max": _ANY,
    "band": _ALL,
    "bor": _ANY,
    "bxor": Operator(_exactly_one, finish=_zero_or_one),
    "land": _ALL,
    "lor": _ANY,
}
FOR_INTEGERS = {
    "sum": _SUM,
    "prod": _PRODUCT,
    "min": Operator(_integer_minimum),
    "max": Operator(_integer_maximum),
    "band": Operator(operator.and_),
    "bor": Operator(operator.or_),
    "bxor": Operator(operator.xor),
    "land": _ALL,
    "lor": _ANY,
}
FOR_FLOATS = {
    "sum": _SUM,
    "prod": _PRODUCT,
    "min": Operator(_float_minimum),
    "max": Operator(_float_maximum),
    "mean": _MEAN,
    "land": _ALL,
    "lor": _ANY,
}
FOR_COMPLEX = {
    "sum": _SUM,
    "prod": Operator(_complex_product),
    "mean": _MEAN,
    "land": _complex_logical(operator.and_),
    "lor": _complex_logical(operator.or_),
}
