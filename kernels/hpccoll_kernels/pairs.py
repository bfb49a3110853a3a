"""The CPU kernel of "minloc" and "maxloc", on records of a value and its index."""

from typing import Any

import numpy as np

# A number of Python's. An integer is `value` plus `rest`, so it compares exactly with any float.
EXACT_PAIR = np.dtype([("value", "f8"), ("index", "i8"), ("rest", "i8"), ("type", "i8")])


def build(op: str, dtype: np.dtype[Any]) -> Any:
    """Return the `numba.cfunc` that `cpu.reduction_kernel` describes. A NaN beats any number."""
    import numba

    from hpccoll_kernels.cpu.intrinsics import mover, record_at
    from hpccoll_kernels.cpu.kernel import FINISHED, SIGNATURE
    from hpccoll_kernels.float_control import enter_default_mode, restore_mode

    value, index, *_ = dtype.names or ()
    rest = "rest" if dtype == EXACT_PAIR else value
    at, itemsize, is_min = record_at(dtype), dtype.itemsize, op == "minloc"

    def is_better(one: Any, other: Any) -> Any:
        """It has no branch, which random data would mispredict half the time."""
        is_nan, other_is_nan = one[value] != one[value], other[value] != other[value]
        is_level = (one[value] == other[value]) | (is_nan & other_is_nan)
        if is_min:
            wins, rest_wins = one[value] < other[value], one[rest] < other[rest]
        else:
            wins, rest_wins = one[value] > other[value], one[rest] > other[rest]
        is_tie = ~(one[rest] < other[rest]) & ~(one[rest] > other[rest])
        wins_on_level = rest_wins | (is_tie & (one[index] < other[index]))
        return wins | (is_nan & ~other_is_nan) | (is_level & wins_on_level)

    def kernel(
        sources: Any, source_count: int, targets: Any, target_count: int, count: int, _divisor: int
    ) -> int:
        mode = enter_default_mode()  # or subnormals could compare as equal
        if source_count == 2 and target_count <= 2:  # the usual case, with no inner loop
            left, right = sources[0], sources[1]
            first, last = targets[0], targets[target_count - 1]
            for offset in range(0, count * itemsize, itemsize):
                best = better(left + offset, right + offset)
                copy(first + offset, best)
                copy(last + offset, best)
        else:
            for offset in range(0, count * itemsize, itemsize):
                best = sources[0] + offset
                for source in range(1, source_count):
                    best = better(best, sources[source] + offset)
                for target in range(target_count):
                    copy(targets[target] + offset, best)
        restore_mode(mode)
        return FINISHED

    def better_of(left: int, right: int) -> Any:
        return left + (right - left) * beats(at(right), at(left))

    beats = numba.njit(is_better, inline="always")
    better, copy = numba.njit(better_of, inline="always"), mover(itemsize)
    return numba.cfunc(SIGNATURE, debug=False, error_model="numpy")(kernel)
