"""The row kernels for the CPU. They run with the GIL released."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hpccoll_kernels import native
from hpccoll_kernels.reduction import Reduction
from hpccoll_kernels.rows import arithmetic

__all__ = ["dots", "gather", "weighted_sum"]

_HERE = Path(__file__).parent
_SOURCES = (_HERE, _HERE.parent / "cpu")


def gather(target: int, sources: int, count: int, row_bytes: int) -> None:
    """Make row r of the dense `target` a copy of the row at `sources[r]`."""
    _gather()(target, sources, count, row_bytes)


def weighted_sum(
    target: int,
    target_dtype: np.dtype[Any],
    starts: int,
    sources: int,
    weights: int,
    source_dtype: np.dtype[Any],
    count: int,
    width: int,
) -> None:
    """Make row r of the dense `target` the sum of `weights[i]` times the row at `sources[i]`.

    The terms are those with `starts[r] <= i < starts[r + 1]`, in order; none gives zeros. Weights,
    products and sums are float32, or float64 for float64 rows, and the total is rounded once.
    `weights` may be 0 for all ones. The dtypes are equal, or are a half type and float32.
    """
    _weighted_sum(source_dtype, target_dtype)(target, starts, sources, weights, count, width)


def dots(target: int, left: int, right: int, dtype: np.dtype[Any], count: int, width: int) -> None:
    """Make `target[r]` the dot product of the rows at `left[r]` and `right[r]`.

    `target` is float32, or float64 for float64 rows. The order of the sum depends only on `width`.
    """
    _dots(dtype)(target, left, right, count, width)


@cache
def _gather() -> Callable[..., None]:
    return _load("gather", arithmetic.for_copying(), parameter_count=4)


@cache
def _weighted_sum(source: np.dtype[Any], target: np.dtype[Any]) -> Callable[..., None]:
    return _load("weighted_sum", arithmetic.for_summing(source, target), parameter_count=6)


@cache
def _dots(dtype: np.dtype[Any]) -> Callable[..., None]:
    return _load("dots", arithmetic.for_dots(dtype), parameter_count=5)


def _load(kernel: str, reduction: Reduction, parameter_count: int) -> Callable[..., None]:
    build = f"{__package__}.cpu_kernels:{kernel}"
    address = native.load(arithmetic.kernel_name(kernel, reduction), _SOURCES, build, reduction)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * parameter_count)(address)
