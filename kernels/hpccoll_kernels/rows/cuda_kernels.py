"""The GPU's row kernels, in which a team of neighbouring threads shares each row.

A team has `2**team_bits` members, so that finding a thread's row takes no 64-bit division. It moves
128-bit packs if all the rows that it touches are aligned for them, and single elements otherwise.
"""

import inspect
from collections.abc import Callable
from typing import Any

from numba import cuda, types

from hpccoll_kernels.cuda import compiler
from hpccoll_kernels.cuda.intrinsics import ElementLanes, PackLanes
from hpccoll_kernels.cuda.kernel import inlined
from hpccoll_kernels.cuda.launch import Capability
from hpccoll_kernels.cuda.packs import ACCESS_BYTES, Packing
from hpccoll_kernels.reduction import Reduction
from hpccoll_kernels.rows import bodies
from hpccoll_kernels.rows.arithmetic import DOT_LANES
from hpccoll_kernels.rows.steps import RowSteps, lane_sum_for, row_steps_for

Kernel = Callable[..., None]


def compile_ptx(kernel: str, reduction: Reduction, capability: Capability, name: str) -> str:
    """Return the PTX of a kernel called `name`, all of whose parameters are 64-bit integers."""

    def steps_for(pack_length: int) -> RowSteps:
        lanes = PackLanes if pack_length > 1 else ElementLanes
        return row_steps_for(reduction, pack_length, lanes, ElementLanes)

    sum_lanes = lane_sum_for(reduction, 1, ElementLanes, sum_across_warp)
    function = define(kernel, reduction, steps_for, sum_lanes)
    signature = (types.int64,) * len(inspect.signature(function).parameters)
    return compiler.ptx_of(function, signature, capability, name)


def define(
    kernel: str,
    reduction: Reduction,
    steps_for: Callable[[int], RowSteps],
    sum_lanes: Callable[..., Any],
) -> Kernel:
    """Return a kernel's Python function. `steps_for` gives the steps for a length of pack."""
    if kernel == "dots":
        return _dots(steps_for(1), sum_lanes)
    pack_length = Packing(reduction).length
    if kernel == "gather":
        return _gather(steps_for(pack_length), steps_for(1), pack_length)
    itemsize = reduction.target.itemsize
    return _weighted_sum(steps_for(pack_length), steps_for(1), pack_length, itemsize)


def sum_across_warp(sums: ElementLanes) -> ElementLanes:
    distance = DOT_LANES
    while distance := distance // 2:
        sums = sums + sums.from_partner(distance)
    return sums


def _gather(pack_steps: RowSteps, element_steps: RowSteps, pack_length: int) -> Kernel:
    load_pack, store_pack = pack_steps.load, pack_steps.store
    load, store, look_up = element_steps.load, element_steps.store, element_steps.look_up
    packed_width = _width_finder(pack_length)

    def gather(target: int, sources: int, count: int, row_bytes: int, team_bits: int) -> None:
        team_size = 1 << team_bits
        seat = cuda.grid(1)
        while seat < count << team_bits:
            index, member = seat >> team_bits, seat & (team_size - 1)
            row, source = target + index * row_bytes, look_up(sources, index)
            packed = packed_width(row | source, row_bytes)

            column = member * pack_length
            while column < packed:
                store_pack(row, column, load_pack(source, column))
                column += team_size * pack_length
            column = packed + member
            while column < row_bytes:
                store(row, column, load(source, column))
                column += team_size
            seat += cuda.gridsize(1)

    return gather


def _weighted_sum(
    pack_steps: RowSteps, element_steps: RowSteps, pack_length: int, itemsize: int
) -> Kernel:
    sum_pack = bodies.pack_summer(pack_steps, inlined)
    sum_element = bodies.pack_summer(element_steps, inlined)
    look_up = element_steps.look_up
    packed_width = _width_finder(pack_length)

    def weighted_sum(
        target: int, starts: int, sources: int, weights: int, count: int, width: int, team_bits: int
    ) -> None:
        team_size = 1 << team_bits
        seat = cuda.grid(1)
        while seat < count << team_bits:
            index, member = seat >> team_bits, seat & (team_size - 1)
            row = target + index * width * itemsize
            first, stop = look_up(starts, index), look_up(starts, index + 1)
            any_address_bits = row
            for term in range(first, stop):
                any_address_bits |= look_up(sources, term)
            packed = packed_width(any_address_bits, width)

            column = member * pack_length
            while column < packed:
                sum_pack(row, column, sources, weights, first, stop)
                column += team_size * pack_length
            column = packed + member
            while column < width:
                sum_element(row, column, sources, weights, first, stop)
                column += team_size
            seat += cuda.gridsize(1)

    return weighted_sum


def _dots(steps: RowSteps, sum_lanes: Callable[..., Any]) -> Kernel:
    dot = bodies.dotter(steps, steps, sum_lanes, inlined)
    look_up, store = steps.look_up, steps.store

    def dots(target: int, left: int, right: int, count: int, width: int) -> None:
        seat = cuda.grid(1)
        while seat < count * DOT_LANES:  # the team is a warp, so it enters or leaves as one
            index, lane = seat // DOT_LANES, seat % DOT_LANES
            bits = dot(look_up(left, index), look_up(right, index), lane, width)
            if lane == 0:
                store(target, index, bits)
            seat += cuda.gridsize(1)

    return dots


def _width_finder(pack_length: int) -> Callable[..., int]:
    @inlined
    def packed_width(any_address_bits: int, width: int) -> int:
        """Return how many of a row's columns can be moved in packs."""
        return 0 if any_address_bits % ACCESS_BYTES else width - width % pack_length

    return packed_width
