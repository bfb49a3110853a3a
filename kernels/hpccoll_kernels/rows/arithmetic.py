"""Checks the types of rows, and names the reduction whose steps a kernel borrows."""

from typing import Any

import numpy as np

from hpccoll_kernels import elements
from hpccoll_kernels.reduction import Reduction

FLOATS = (*elements.HALVES, elements.FLOAT32, elements.FLOAT64)

# A dot product keeps this many partial sums: a warp's threads, or a few of the CPU's vectors.
DOT_LANES = 32


def for_copying() -> Reduction:
    return Reduction.of("sum", np.dtype(np.uint8), np.dtype(np.uint8))


def for_summing(source: np.dtype[Any], target: np.dtype[Any]) -> Reduction:
    for dtype in (source, target):
        if elements.BY_NAME.get(dtype.name) not in FLOATS:
            choices = ", ".join(element.name for element in FLOATS)
            raise TypeError(f"cannot compute with rows of {dtype}; choose from {choices}")
    return Reduction.of("sum", source, target)


def for_dots(dtype: np.dtype[Any]) -> Reduction:
    return for_summing(dtype, for_summing(dtype, dtype).source.accumulator)


def kernel_name(kernel: str, reduction: Reduction) -> str:
    return f"rows_{kernel}_{reduction.source.name}_to_{reduction.target.name}"
