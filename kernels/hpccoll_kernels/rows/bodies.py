"""The order of the arithmetic, written once so that the CPU and the GPU give the same bits."""

from collections.abc import Callable
from typing import Any

from hpccoll_kernels.rows.arithmetic import DOT_LANES
from hpccoll_kernels.rows.steps import RowSteps

Inline = Callable[[Callable[..., Any]], Callable[..., Any]]  # compiles a function into its callers

NO_DIVISOR = 1


def pack_summer(steps: RowSteps, inline: Inline) -> Callable[..., None]:
    """Return a function that writes one pack of a target row, from terms `first` to `stop`."""
    load, add, finish, store, look_up, zeros, weigh, _ = steps

    @inline
    def term_at(sources: int, weights: int, term: int, column: int) -> Any:
        pack = load(look_up(sources, term), column)
        if weights != 0:
            pack = weigh(pack, weights, term)
        return pack

    @inline
    def sum_pack(row: int, column: int, sources: int, weights: int, first: int, stop: int) -> None:
        total = zeros()
        if first < stop:
            total = term_at(sources, weights, first, column)  # adding it to 0 would lose a -0
            for term in range(first + 1, stop):
                total = add(total, term_at(sources, weights, term, column))
        store(row, column, finish(total, NO_DIVISOR))

    return sum_pack


def dotter(
    lane_steps: RowSteps, element_steps: RowSteps, sum_lanes: Callable[..., Any], inline: Inline
) -> Callable[..., Any]:
    """Return a function that gives the bits of two rows' dot product.

    Each of `DOT_LANES` lanes sums the columns that are equal to it modulo that number. `sum_lanes`
    then adds the upper half of the lanes to the lower until one is left, and the columns that fill
    no whole round come last. The caller holds as many lanes as `lane_steps` do, from `lane` on.
    """
    sum_rounds = _product_summer(lane_steps, DOT_LANES, inline)
    sum_tail = _product_summer(element_steps, 1, inline)
    zeros, finish = lane_steps.zeros, element_steps.finish

    @inline
    def dot(left: int, right: int, lane: int, width: int) -> Any:
        tail = width - width % DOT_LANES
        partial_sums = sum_rounds(zeros(), left, right, lane, tail)
        return finish(sum_tail(sum_lanes(partial_sums), left, right, tail, width), NO_DIVISOR)

    return dot


def _product_summer(steps: RowSteps, stride: int, inline: Inline) -> Callable[..., Any]:
    load, add, multiply = steps.load, steps.add, steps.multiply

    @inline
    def sum_products(initial: Any, left: int, right: int, start: int, stop: int) -> Any:
        total, column = initial, start
        while column < stop:
            total = add(total, multiply(load(left, column), load(right, column)))
            column += stride
        return total

    return sum_products
