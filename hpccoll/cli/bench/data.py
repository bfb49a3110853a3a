"""Random inputs, and the results that NumPy expects of them.

Counts the wrong elements that a call has left on this rank.
"""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import COMPLEXES, HALVES, INTEGERS, DType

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


class Checker:
    def __init__(self, rank: int, size: int, root: int, op: str, x: NDArray[Any]) -> None:
        self._rank = rank
        self._size = size
        self._root = root
        self._op = op
        self._x = x

    def count_wrong(self, collective: str, out: NDArray[Any]) -> int:
        rank, size, x = self._rank, self._size, self._x
        if collective in ("reduce", "gather") and rank != self._root:
            return self._not_from(rank, x)
        match collective:
            case "broadcast":
                return self._not_from(self._root, x)
            case "scatter":
                return self._not_from(self._root, out, rank * out.size)
            case "sendrecv":
                return self._not_from((rank - 1) % size, out)
            case "all_gather" | "gather" | "all_to_all":
                start = rank * out.size // size if collective == "all_to_all" else 0
                blocks = enumerate(np.split(out, size))
                return sum(self._not_from(peer, block, start) for peer, block in blocks)
            case "reduce_scatter":
                return self._not_reduced(size, out, rank * out.size)
            case "scan":
                return self._not_reduced(rank + 1, x)
            case _:
                return self._not_reduced(size, x)

    def _not_from(self, rank: int, result: NDArray[Any], start: int = 0) -> int:
        expected = contribution(rank, self._x.size, result.dtype)
        return count_wrong(result, expected, 0, start)

    def _not_reduced(self, ranks: int, result: NDArray[Any], start: int = 0) -> int:
        expected = reduction(self._op, ranks, self._x.size, result.dtype)
        roundings = 1 if result.dtype in HALVES else 2 * ranks
        return count_wrong(result, expected, roundings, start)
