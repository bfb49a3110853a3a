"""The order in which each rank runs its forward and backward passes. Plain data, without MPI."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple


class Pass(NamedTuple):
    """One stage's work on one microbatch, in one direction."""

    stage: int
    microbatch: int
    is_backward: bool = False

    def __str__(self) -> str:
        direction = "backward" if self.is_backward else "forward"
        return f"the {direction} pass of stage {self.stage} on microbatch {self.microbatch}"


@dataclass(frozen=True)
class Shape:
    """Stage `chunk * ranks + rank` is that rank's chunk."""

    ranks: int
    chunks: int
    microbatches: int

    @property
    def stages(self) -> int:
        return self.ranks * self.chunks

    def rank_of(self, work: Pass) -> int:
        return work.stage % self.ranks

    def chunk_of(self, work: Pass) -> int:
        return work.stage // self.ranks

    def producer(self, work: Pass) -> Pass | None:
        """The pass of another stage whose result this one needs."""
        return self._beside(work, 1 if work.is_backward else -1)

    def consumer(self, work: Pass) -> Pass | None:
        """The pass of another stage that needs this one's result."""
        return self._beside(work, -1 if work.is_backward else 1)

    def _beside(self, work: Pass, offset: int) -> Pass | None:
        stage = work.stage + offset
        return Pass(stage, work.microbatch, work.is_backward) if 0 <= stage < self.stages else None


def even_parts(count: int, parts: int) -> list[range]:
    """Divide `range(count)` as `numpy.array_split` does, and leave out the empty parts."""
    size, longer = divmod(count, parts)
    bounds = [part * size + min(part, longer) for part in range(min(parts, count) + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def forward_only(shape: Shape, rank: int) -> list[Pass]:
    return _passes(shape, rank, is_backward=False)


def gpipe(shape: Shape, rank: int) -> list[Pass]:
    return forward_only(shape, rank) + _passes(shape, rank, is_backward=True)


def one_forward_one_backward(shape: Shape, rank: int) -> list[Pass]:
    """Run forwards until the first gradient is due, and then alternate."""
    forwards = forward_only(shape, rank)
    backwards = _passes(shape, rank, is_backward=True)
    later_ranks = shape.ranks - 1 - rank
    if shape.chunks == 1:
        warm_up = later_ranks
    else:
        # A round passes every earlier chunk first. Then its first microbatch goes out and back.
        longest_round = len(_rounds(shape)[0])
        warm_up = (shape.chunks - 1) * longest_round + 2 * later_ranks
    steady = forwards[warm_up:]
    alternating = itertools.chain.from_iterable(zip(steady, backwards, strict=False))
    return [*forwards[:warm_up], *alternating, *backwards[len(steady) :]]


def _rounds(shape: Shape) -> list[range]:
    """The microbatches that go through a chunk together, before the rank turns to its next.

    With fewer of them than ranks, a rank would idle until the first had come round. So a
    remainder is spread over the other rounds.
    """
    return even_parts(shape.microbatches, max(1, shape.microbatches // shape.ranks))


def _passes(shape: Shape, rank: int, is_backward: bool) -> list[Pass]:
    stages = range(rank, shape.stages, shape.ranks)
    return [
        Pass(stage, microbatch, is_backward)
        for microbatches in _rounds(shape)
        for stage in (reversed(stages) if is_backward else stages)
        for microbatch in microbatches
    ]
