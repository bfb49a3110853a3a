"""The CUDA kernel: aligned packs in the body, single elements around it."""

from collections.abc import Callable
from typing import Any

from numba import cuda

from hpccoll_kernels.cuda.launch import EXACT_CAPACITIES
from hpccoll_kernels.steps import Steps


def define(
    pack_steps: Steps, element_steps: Steps, pack_length: int, capacity: int
) -> Callable[..., None]:
    """Return the kernel's Python function. Its `sources` is a tuple of `capacity` addresses."""
    reduce_pack = _reducer(pack_steps, capacity)
    reduce_element = _reducer(element_steps, capacity)

    def reduce_kernel(
        sources: tuple[int, ...],
        source_count: int,
        target: int,
        count: int,
        body_start: int,
        body_stop: int,
        divisor: int,
    ) -> None:
        # These are `while` loops because a `range` with a step costs a 64-bit division.
        thread, thread_count = cuda.grid(1), cuda.gridsize(1)

        index = body_start + thread * pack_length
        while index < body_stop:
            reduce_pack(sources, source_count, target, index, divisor)
            index += thread_count * pack_length

        # The head and the tail, or everything if the operands cannot be aligned together.
        body_length = body_stop - body_start
        leftover = thread
        while leftover < count - body_length:
            index = leftover if leftover < body_start else leftover + body_length
            reduce_element(sources, source_count, target, index, divisor)
            leftover += thread_count

    return reduce_kernel


def _reducer(steps: Steps, capacity: int) -> Any:
    load, combine, finish, store = steps
    is_exact = capacity in EXACT_CAPACITIES

    def reduce_at(
        sources: tuple[int, ...], source_count: int, target: int, index: int, divisor: int
    ) -> None:
        total = load(sources[0], index)
        for source in range(1, capacity):  # a constant bound, so that short loops are unrolled
            if is_exact or source < source_count:
                total = combine(total, load(sources[source], index))
        store(target, index, finish(total, divisor))

    return inlined(reduce_at)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    # Numba would ask the driver for a GPU to compile a device function that it does not inline.
    device_function: Callable[..., Any] = cuda.jit(function, device=True, inline="always")
    return device_function
