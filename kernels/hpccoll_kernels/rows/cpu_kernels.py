"""The CPU's row kernels, which cross each row in wide packs, narrow packs, then single elements."""

from collections.abc import Callable
from typing import Any

import numba
from numba import types

from hpccoll_kernels.cpu.intrinsics import CpuLanes, keep_loops_rolled
from hpccoll_kernels.cpu.kernel import pack_lengths
from hpccoll_kernels.float_control import enter_default_mode, restore_mode
from hpccoll_kernels.lanes import Lanes
from hpccoll_kernels.reduction import Reduction
from hpccoll_kernels.rows import bodies
from hpccoll_kernels.rows.arithmetic import DOT_LANES
from hpccoll_kernels.rows.steps import RowSteps, lane_sum_for, row_steps_for

_inline: bodies.Inline = numba.njit(inline="always")


def gather(reduction: Reduction) -> Any:
    wide, narrow, single = (_copy_sweep(reduction, length) for length in pack_lengths(reduction))
    look_up = _steps(reduction, 1).look_up

    def kernel(target: int, sources: int, count: int, row_bytes: int) -> None:
        keep_loops_rolled()
        for index in range(count):
            row, source = target + index * row_bytes, look_up(sources, index)
            done = wide(0, row_bytes, row, source)
            done = narrow(done, row_bytes, row, source)
            single(done, row_bytes, row, source)

    return _c_function(kernel)


def weighted_sum(reduction: Reduction) -> Any:
    wide, narrow, single = (_sum_sweep(reduction, length) for length in pack_lengths(reduction))
    look_up = _steps(reduction, 1).look_up
    itemsize = reduction.target.itemsize

    def kernel(
        target: int, starts: int, sources: int, weights: int, count: int, width: int
    ) -> None:
        keep_loops_rolled()  # a row has too few terms to repay unrolling
        mode = enter_default_mode()
        for index in range(count):
            row = target + index * width * itemsize
            first, stop = look_up(starts, index), look_up(starts, index + 1)
            done = wide(0, width, row, sources, weights, first, stop)
            done = narrow(done, width, row, sources, weights, first, stop)
            single(done, width, row, sources, weights, first, stop)
        restore_mode(mode)

    return _c_function(kernel)


def dots(reduction: Reduction) -> Any:
    element_steps = _steps(reduction, 1)
    sum_lanes = lane_sum_for(reduction, DOT_LANES, CpuLanes, _sum_by_halves)
    dot = bodies.dotter(_steps(reduction, DOT_LANES), element_steps, sum_lanes, _inline)
    look_up, store = element_steps.look_up, element_steps.store

    def kernel(target: int, left: int, right: int, count: int, width: int) -> None:
        keep_loops_rolled()
        mode = enter_default_mode()
        for index in range(count):
            store(target, index, dot(look_up(left, index), look_up(right, index), 0, width))
        restore_mode(mode)

    return _c_function(kernel)


def _copy_sweep(reduction: Reduction, pack_length: int) -> Callable[..., int]:
    """Return a function that copies as many whole packs as fit, and says where it stopped."""
    steps = _steps(reduction, pack_length)
    load, store = steps.load, steps.store

    @_inline
    def sweep(column: int, width: int, row: int, source: int) -> int:
        while column + pack_length <= width:
            store(row, column, load(source, column))
            column += pack_length
        return column

    return sweep


def _sum_sweep(reduction: Reduction, pack_length: int) -> Callable[..., int]:
    """Return a function that sums as many whole packs as fit, and says where it stopped."""
    sum_pack = bodies.pack_summer(_steps(reduction, pack_length), _inline)

    @_inline
    def sweep(
        column: int, width: int, row: int, sources: int, weights: int, first: int, stop: int
    ) -> int:
        while column + pack_length <= width:
            sum_pack(row, column, sources, weights, first, stop)
            column += pack_length
        return column

    return sweep


def _sum_by_halves(sums: Lanes) -> Lanes:
    while half := len(sums) // 2:
        sums = sums[:half] + sums[half:]
    return sums


def _steps(reduction: Reduction, pack_length: int) -> RowSteps:
    return row_steps_for(reduction, pack_length, CpuLanes, CpuLanes)


def _c_function(kernel: Callable[..., None]) -> Any:
    parameters = [types.int64] * kernel.__code__.co_argcount
    return numba.cfunc(types.void(*parameters), error_model="numpy")(kernel)
