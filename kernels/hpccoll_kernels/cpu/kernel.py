"""The CPU kernel: fold a pack of every source in registers, then store it to every target."""

from collections.abc import Callable
from typing import Any

import numba
from numba import types

from hpccoll_kernels import native
from hpccoll_kernels.cpu.intrinsics import CpuLanes, keep_loops_rolled
from hpccoll_kernels.float_control import enter_default_mode, restore_mode
from hpccoll_kernels.reduction import Reduction
from hpccoll_kernels.steps import steps_for
from hpccoll_kernels.user_op import UserOp

# Enough to hide the cost of looping over the sources, yet few enough to stay in registers.
WIDE_PACK_BYTES = 256
NARROW_PACK_BYTES = 32

ADDRESS_LIST = types.CPointer(types.int64)
FINISHED = 1  # on an exception, a cfunc prints it and returns 0
SIGNATURE = types.int64(
    ADDRESS_LIST, types.int64, ADDRESS_LIST, types.int64, types.int64, types.int64
)


def build(reduction: Reduction) -> Any:
    """Return the `numba.cfunc` that `reduction_kernel` describes."""
    wide_sweep, narrow_sweep, scalar_sweep = (
        _sweep(reduction, length) for length in pack_lengths(reduction)
    )
    sets_mode = reduction.source.accumulator.kind == "f" and not isinstance(reduction.op, UserOp)

    def kernel(
        sources: Any, source_count: int, targets: Any, target_count: int, count: int, divisor: int
    ) -> int:
        keep_loops_rolled()  # those over sources and targets are too short to repay unrolling
        mode = enter_default_mode() if sets_mode else 0
        done = wide_sweep(0, count, sources, source_count, targets, target_count, divisor)
        done = narrow_sweep(done, count, sources, source_count, targets, target_count, divisor)
        scalar_sweep(done, count, sources, source_count, targets, target_count, divisor)
        if sets_mode:
            restore_mode(mode)
        return FINISHED

    return numba.cfunc(SIGNATURE, debug=False)(kernel)


def build_for_user(reduction: Reduction) -> Any:
    """A user's function may raise, so the mode is set around the C function that catches that."""
    catching = build(reduction)
    reduce = catching.ctypes

    def kernel(
        sources: Any, source_count: int, targets: Any, target_count: int, count: int, divisor: int
    ) -> int:
        mode = enter_default_mode()
        status: int = reduce(sources, source_count, targets, target_count, count, divisor)
        restore_mode(mode)
        return status

    compiled = numba.cfunc(SIGNATURE, debug=False)(kernel)
    compiled.callee = catching  # whose machine code lives only as long as it does
    return compiled


def can_raise(reduction: Reduction) -> bool:
    """A cfunc reports an exception by this function, which is dropped if nothing reaches it."""
    module = native.optimised_module(build(reduction))
    return any(function.name == "PyErr_WriteUnraisable" for function in module.functions)


def pack_lengths(reduction: Reduction) -> tuple[int, int, int]:
    """Return how many elements the wide, the narrow and the scalar sweep take at a time."""
    accumulator_bytes = reduction.source.components * reduction.source.accumulator.itemsize
    if isinstance(reduction.op, UserOp):  # its function is spelt out once for each element
        return NARROW_PACK_BYTES // accumulator_bytes, 1, 1
    return WIDE_PACK_BYTES // accumulator_bytes, NARROW_PACK_BYTES // accumulator_bytes, 1


def _sweep(reduction: Reduction, pack_length: int) -> Callable[..., int]:
    """Return a function that reduces as many whole packs as fit, and says where it stopped."""
    load, combine, finish, store = steps_for(reduction, pack_length, CpuLanes)

    def sweep(
        index: int,
        stop: int,
        sources: Any,
        source_count: int,
        targets: Any,
        target_count: int,
        divisor: int,
    ) -> int:
        while index + pack_length <= stop:
            # All loads come before any store, which is what makes it safe in place.
            total = load(sources[0], index)
            for source in range(1, source_count):
                total = combine(total, load(sources[source], index))
            result = finish(total, divisor)
            for target in range(target_count):
                store(targets[target], index, result)
            index += pack_length
        return index

    inlined: Callable[..., int] = numba.njit(sweep, inline="always")
    return inlined
