"""The CPU kernel of "minloc" and "maxloc", on records of a value and its index."""

from typing import Any

import numpy as np

# A number of Python's. An integer is `value` plus `rest`, so it compares exactly with any float.
EXACT_PAIR = np.dtype([("value", "f8"), ("index", "i8"), ("rest", "i8"), ("type", "i8")])


def build(op: str, dtype: np.dtype[Any]) -> Any:
    """Return the `numba.cfunc` that `cpu.reduction_kernel` describes. A NaN beats any number."""
    import numba

    from hpccoll_kernels.cpu.intrinsics import record_at
    from hpccoll_kernels.cpu.kernel import FINISHED, SIGNATURE
    from hpccoll_kernels.float_control import enter_default_mode, restore_mode

    value, index, *_ = dtype.names or ()
    rest = "rest" if dtype == EXACT_PAIR else value
    at, itemsize, is_min = record_at(dtype), dtype.itemsize, op == "minloc"

    def is_better(one: Any, other: Any) -> Any:
        is_nan, other_is_nan = one[value] != one[value], other[value] != other[value]
        if is_nan or other_is_nan:
            return is_nan and (not other_is_nan or one[index] < other[index])
        if one[value] != other[value]:
            return (one[value] < other[value]) == is_min
        if one[rest] != other[rest]:
            return (one[rest] < other[rest]) == is_min
        return one[index] < other[index]

    def kernel(
        sources: Any, source_count: int, targets: Any, target_count: int, count: int, _divisor: int
    ) -> int:
        mode = enter_default_mode()  # or subnormals could compare as equal
        for element in range(count):
            offset = element * itemsize
            best = sources[0] + offset
            for source in range(1, source_count):
                if beats(at(sources[source] + offset), at(best)):
                    best = sources[source] + offset
            for target in range(target_count):
                for byte in range(itemsize):
                    byte_at(targets[target] + offset + byte)["byte"] = byte_at(best + byte)["byte"]
        restore_mode(mode)
        return FINISHED

    beats = numba.njit(is_better, inline="always")
    byte_at = record_at(np.dtype([("byte", "u1")]))
    return numba.cfunc(SIGNATURE, debug=False, error_model="numpy")(kernel)
