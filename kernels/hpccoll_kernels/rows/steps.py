"""The reductions' steps, and the few more that rows need, as Numba intrinsics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from hpccoll_kernels.lanes import Lanes, vector_type
from hpccoll_kernels.reduction import Reduction
from hpccoll_kernels.steps import Definition, PackType, element_address, intrinsic, steps_for

TABLE_ENTRY = np.dtype(np.int64)


class RowSteps(NamedTuple):
    load: Callable[..., Any]  # these four are those of `Steps`
    add: Callable[..., Any]
    finish: Callable[..., Any]
    store: Callable[..., Any]
    look_up: Callable[..., Any]  # (table address, entry index) -> int64
    zeros: Callable[..., Any]  # () -> partial result
    weigh: Callable[..., Any]  # (partial result, address of weights, weight index) -> the product
    multiply: Callable[..., Any]  # (partial result, partial result) -> their product


def row_steps_for(
    reduction: Reduction, pack_length: int, lanes: type[Lanes], single_lane: type[Lanes]
) -> RowSteps:
    """Define the steps on packs in `lanes`. Tables and weights are read with `single_lane`."""
    accumulator = reduction.source.accumulator
    partial_type = PackType(accumulator, pack_length)

    def read(builder: Any, array: Any, index: Any, dtype: np.dtype[Any]) -> Lanes:
        address = element_address(builder, array, index, dtype.itemsize)
        return single_lane.load(builder, address, dtype, 1)

    @intrinsic
    def look_up(typing: Any, table: Any, index: Any) -> Definition:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            table, index = arguments
            [entry] = read(builder, table, index, TABLE_ENTRY).scalars()
            return entry

        return types.int64(types.int64, types.int64), emit

    @intrinsic
    def zeros(typing: Any) -> Definition:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return vector_type(accumulator, pack_length)(None)

        return partial_type(), emit

    @intrinsic
    def weigh(typing: Any, pack: Any, weights: Any, index: Any) -> Definition:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pack, weights, index = arguments
            weight = read(builder, weights, index, accumulator)
            return (lanes(builder, pack, accumulator) * weight.repeat(pack_length)).value

        return partial_type(partial_type, types.int64, types.int64), emit

    @intrinsic
    def multiply(typing: Any, left: Any, right: Any) -> Definition:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            left, right = (lanes(builder, value, accumulator) for value in arguments)
            return (left * right).value

        return partial_type(partial_type, partial_type), emit

    return RowSteps(*steps_for(reduction, pack_length, lanes), look_up, zeros, weigh, multiply)


def lane_sum_for(
    reduction: Reduction, pack_length: int, lanes: type[Lanes], total_of: Callable[[Any], Lanes]
) -> Callable[..., Any]:
    """Define the step that turns a dot product's partial sums into one, as `total_of` does."""
    accumulator = reduction.source.accumulator

    @intrinsic
    def sum_lanes(typing: Any, partial_sums: Any) -> Definition:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            [partial_sums] = arguments
            return total_of(lanes(builder, partial_sums, accumulator)).value

        return PackType(accumulator, 1)(PackType(accumulator, pack_length)), emit

    return sum_lanes
