"""The row kernels for CUDA GPUs. Importing this needs neither CUDA nor Numba.

Each function queues on `stream`, a `CUstream` of the current context, what its namesake in
`rows.cpu` computes, to the bit. Arrays and tables are in device memory.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hpccoll_kernels.cuda.launch import Launch
from hpccoll_kernels.cuda.packs import Packing
from hpccoll_kernels.reduction import Reduction
from hpccoll_kernels.rows import arithmetic

__all__ = ["dots", "gather", "weighted_sum"]

MOST_TEAM_BITS = 10  # a longer row gives each thread several packs


def gather(target: int, sources: int, count: int, row_bytes: int, stream: int) -> None:
    launch, pack_length = _gather()
    if count and row_bytes:
        team_bits = _team_bits(row_bytes, pack_length)
        launch(count << team_bits, stream, (target, sources, count, row_bytes, team_bits))


def weighted_sum(
    target: int,
    target_dtype: np.dtype[Any],
    starts: int,
    sources: int,
    weights: int,
    source_dtype: np.dtype[Any],
    count: int,
    width: int,
    stream: int,
) -> None:
    launch, pack_length = _weighted_sum(source_dtype, target_dtype)
    if count and width:
        team_bits = _team_bits(width, pack_length)
        arguments = (target, starts, sources, weights, count, width, team_bits)
        launch(count << team_bits, stream, arguments)


def dots(
    target: int, left: int, right: int, dtype: np.dtype[Any], count: int, width: int, stream: int
) -> None:
    launch = _dots(dtype)
    if count:
        launch(count * arithmetic.DOT_LANES, stream, (target, left, right, count, width))


def launcher(kernel: str, reduction: Reduction) -> Launch:
    """All that row kernels ask of a GPU."""
    from hpccoll_kernels.cuda import driver  # needs the CUDA extras

    build = (f"{__package__}.cuda_kernels:compile_ptx", kernel, reduction)
    name = arithmetic.kernel_name(kernel, reduction)
    return driver.Kernel(name, build, Path(__file__).parent).launch


@cache
def _gather() -> tuple[Launch, int]:
    reduction = arithmetic.for_copying()
    return launcher("gather", reduction), Packing(reduction).length


@cache
def _weighted_sum(source: np.dtype[Any], target: np.dtype[Any]) -> tuple[Launch, int]:
    reduction = arithmetic.for_summing(source, target)
    return launcher("weighted_sum", reduction), Packing(reduction).length


@cache
def _dots(dtype: np.dtype[Any]) -> Launch:
    return launcher("dots", arithmetic.for_dots(dtype))


def _team_bits(width: int, pack_length: int) -> int:
    """Return the logarithm of the fewest threads that can take one of a row's packs each."""
    last_pack = (width - 1) // pack_length
    return min(last_pack.bit_length(), MOST_TEAM_BITS)
