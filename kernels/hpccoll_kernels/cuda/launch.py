"""Chooses the kernel and the grid for a reduction on the GPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from hpccoll_kernels import cpu, elements
from hpccoll_kernels.cuda.packs import Packing
from hpccoll_kernels.reduction import Reduction
from hpccoll_kernels.user_op import UserOp

# Source addresses travel as kernel parameters, padded to one of these numbers. The commonest
# fan-ins need no padding, so that no branch keeps their loads from being in flight together.
EXACT_CAPACITIES = (1, 2)
CAPACITIES = (*EXACT_CAPACITIES, 8, 128)
MOST_SOURCES = CAPACITIES[-1]

Capability = tuple[int, int]
Launch = Callable[[int, int, Sequence[int]], None]  # (useful threads, stream, kernel arguments)


class Runtime(Protocol):
    """All that reductions ask of a GPU."""

    def launcher(self, reduction: Reduction, capacity: int) -> Launch: ...

    def function(self, reduction: Reduction, capacity: int) -> int: ...

    def scratch(self, size: int, stream: int) -> AbstractContextManager[int]: ...


def reduce(
    op: str,
    source: np.dtype[Any],
    target: np.dtype[Any],
    sources: Sequence[int],
    target_address: int,
    count: int,
    divisor: int,
    stream: int,
) -> None:
    """Queue on `stream` what `cpu.reduction_kernel` computes, to the bit, for a single target.

    Addresses are those of device memory, and `stream` is a `CUstream` of the current context.
    """
    if len(sources) > MOST_SOURCES:
        _reduce_through_scratch(op, source, target, sources, target_address, count, divisor, stream)
        return
    launch, packing, padding = _prepare(op, source, target, len(sources))
    if count == 0:
        return
    body_start, body_stop = packing.body(sources, target_address, count)
    body_length = body_stop - body_start
    threads = max(body_length // packing.length, count - body_length)
    scalars = (len(sources), target_address, count, body_start, body_stop, divisor)
    launch(threads, stream, (*sources, *padding, *scalars))


class LoadedKernel(NamedTuple):
    function: int  # a `CUfunction` of the current context
    capacity: int
    pack_length: int


def check(op: str, dtype: np.dtype[Any], source_count: int) -> None:
    """Raise what `load` would for such a reduction, and load nothing."""
    _check_source_count(source_count)
    _reduction_of(op, dtype, dtype)


def load(op: str, source: np.dtype[Any], target: np.dtype[Any], source_count: int) -> LoadedKernel:
    """Return the kernel for a caller that launches it by itself."""
    _check_source_count(source_count)
    reduction, capacity = _reduction_of(op, source, target), _capacity_for(source_count)
    return LoadedKernel(
        runtime().function(reduction, capacity), capacity, Packing(reduction).length
    )


def _check_source_count(source_count: int) -> None:
    if source_count > MOST_SOURCES:
        raise ValueError(
            f"a GPU reduces at most {MOST_SOURCES} arrays at once, and this algorithm has "
            f"{source_count}; name another, or none"
        )


def _reduction_of(op: str, source: np.dtype[Any], target: np.dtype[Any]) -> Reduction:
    reduction = Reduction.of(op, source, target)
    if isinstance(op, UserOp) and cpu.can_raise(reduction):
        raise TypeError(
            f"{op!r} can raise an exception on {source} numbers, which a GPU would ignore. "
            "Take out any raise, assert or unchecked index, and guard each integer division"
        )
    return reduction


def _capacity_for(source_count: int) -> int:
    return min(capacity for capacity in CAPACITIES if capacity >= source_count)


def runtime() -> Runtime:
    from hpccoll_kernels.cuda import driver  # needs the CUDA extras

    return driver


@cache
def _prepare(
    op: str, source: np.dtype[Any], target: np.dtype[Any], source_count: int
) -> tuple[Launch, Packing, tuple[int, ...]]:
    if source_count == 0:
        raise ValueError("a reduction needs at least one source")
    reduction, capacity = _reduction_of(op, source, target), _capacity_for(source_count)
    padding = (0,) * (capacity - source_count)
    return runtime().launcher(reduction, capacity), Packing(reduction), padding


def _reduce_through_scratch(
    op: str,
    source: np.dtype[Any],
    target: np.dtype[Any],
    sources: Sequence[int],
    target_address: int,
    count: int,
    divisor: int,
    stream: int,
) -> None:
    """Fold more sources than one launch takes, keeping the total unrounded and undivided."""
    is_half = Reduction.of(op, source, target).source in elements.HALVES
    if count == 0:
        return
    wide = np.dtype(np.float32) if is_half else source
    fold = "sum" if op == "mean" else op
    size = count * wide.itemsize
    with runtime().scratch(size, stream) as total, runtime().scratch(size, stream) as widened:
        reduce(fold, source, wide, sources[:MOST_SOURCES], total, count, divisor, stream)
        for address in sources[MOST_SOURCES:]:
            reduce(fold, source, wide, [address], widened, count, divisor, stream)
            reduce(fold, wide, wide, [total, widened], total, count, divisor, stream)
        reduce(op, wide, target, [total], target_address, count, divisor, stream)
