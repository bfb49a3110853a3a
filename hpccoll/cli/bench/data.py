"""Random inputs, and the results that NumPy expects of them."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import COMPLEXES, INTEGERS, DType

# Inputs repeat with this period, so any rank can cheaply remake all of them. It is a prime, so a
# misplaced chunk never lines up.
PERIOD = 65_521
# Around 1, so that neither sums nor products cancel or overflow.
FLOAT_RANGE = (0.5, 1.5)

UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
    "land": np.logical_and,
    "lor": np.logical_or,
}


def contribution(rank: int, count: int, dtype: DType) -> NDArray[Any]:
    """Return one period of a rank's input."""
    generator = np.random.default_rng(rank)
    length = min(count, PERIOD)
    if dtype.kind == "b":
        return generator.random(length) < 0.5
    if dtype in INTEGERS:
        return np.frombuffer(generator.bytes(length * dtype.itemsize), dtype)
    values = generator.uniform(*FLOAT_RANGE, length)
    if dtype in COMPLEXES:
        return (values + 1j * generator.uniform(*FLOAT_RANGE, length)).astype(dtype)
    return values.astype(dtype)


def reduction(op: str, size: int, count: int, dtype: DType) -> NDArray[Any]:
    """Return one period of the result, in double precision where it is inexact."""
    exact = dtype if dtype in INTEGERS else np.result_type(dtype, np.float64)
    inputs = (contribution(rank, count, dtype).astype(exact) for rank in range(size))
    result: NDArray[Any] = reduce(UFUNCS[op], inputs)
    if op in ("land", "lor"):
        return result.astype(bool).astype(exact)
    return result / size if op == "mean" else result


def count_wrong(
    result: NDArray[Any], expected: NDArray[Any], roundings: int, start: int = 0
) -> int:
    """Count the elements that are further from `expected` than `roundings` can explain.

    `result` begins at element `start` of an array that repeats `expected`.
    """
    expected = np.roll(expected, -start)
    wrong = 0
    for first in range(0, result.size, PERIOD):
        period = result[first : first + PERIOD].astype(expected.dtype)
        wanted = expected[: period.size]
        if result.dtype in INTEGERS:
            is_right = period == wanted
        else:
            tolerance = roundings * float(np.spacing(np.ones(1, result.dtype).real)[0])
            is_right = np.isclose(period, wanted, rtol=tolerance, atol=0)
        wrong += int(np.count_nonzero(~is_right))
    return wrong
