"""A schedule is one list of actions per rank. It is built, checked and printed without MPI.

An order gives each rank's forward and backward passes. `build` places the transfers around them.
"""

from __future__ import annotations

import enum
import functools
import heapq
import itertools
import math
from collections import Counter, deque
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


class Kind(enum.Enum):
    POST = "post the receive for"
    RUN = "run"  # wait for the input, compute, and start to send the result
    WAIT = "finish the send of"


class Action(NamedTuple):
    kind: Kind
    work: Pass

    def __str__(self) -> str:
        return f"{self.kind.value} {self.work}"


class ScheduleError(AssertionError):
    """A schedule would hang or lose work. This is a fault in hpccoll, never in its caller."""


@dataclass(frozen=True)
class Schedule:
    shape: Shape
    actions: tuple[tuple[Action, ...], ...]  # by rank
    has_backward: bool

    def __str__(self) -> str:
        """A grid with a row per rank and a column per time slot, if all passes take as long."""
        slots = simulate(self)
        length = max(slots.values()) + 1
        rows = [["."] * length for _ in self.actions]
        for work, slot in slots.items():
            label = f"{'B' if work.is_backward else 'F'}{work.microbatch}"
            chunk = f"/{self.shape.chunk_of(work)}" if self.shape.chunks > 1 else ""
            rows[self.shape.rank_of(work)][slot] = label + chunk
        width = max(len(cell) for row in rows for cell in row)
        digits = len(str(self.shape.ranks - 1))
        return "\n".join(
            f"rank {rank:{digits}}: " + " ".join(cell.ljust(width) for cell in row).rstrip()
            for rank, row in enumerate(rows)
        )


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


# Interleaving is what 1F1B does with several chunks per rank.
ORDERS = {
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "interleaved": one_forward_one_backward,
}


@functools.lru_cache(maxsize=64)
def build(name: str, shape: Shape, has_backward: bool = True) -> Schedule:
    """Return the named schedule, checked."""
    order = ORDERS[name] if has_backward else forward_only
    is_bounded = order is one_forward_one_backward and shape.chunks == 1
    limit = shape.ranks if is_bounded else math.inf
    passes = [order(shape, rank) for rank in range(shape.ranks)]
    positions = {work: position for own in passes for position, work in enumerate(own)}
    actions = tuple(_with_transfers(shape, own, positions, limit) for own in passes)
    schedule = Schedule(shape, actions, has_backward)
    simulate(schedule)
    return schedule


def _with_transfers(
    shape: Shape, passes: list[Pass], positions: dict[Pass, int], limit: float
) -> tuple[Action, ...]:
    """Post each receive one pass early, unless the rank would hold over `limit` microbatches.

    A send is waited for only where that costs nothing: before an input that the same peer
    produces after it has taken the send.
    """
    actions: list[Action] = []
    posted: set[Pass] = set()
    unfinished: dict[int, list[tuple[int, Pass]]] = {}  # by peer, with the consumer's position
    holds: Counter[int] = Counter()  # receives, saved activations and sends, by microbatch

    def release(work: Pass) -> None:
        holds[work.microbatch] -= 1
        if not holds[work.microbatch]:
            del holds[work.microbatch]

    def post(work: Pass) -> None:
        if work not in posted and shape.producer(work):
            posted.add(work)
            holds[work.microbatch] += 1
            actions.append(Action(Kind.POST, work))

    def wait_for_sends(peer: int, reached: float) -> None:
        sends = unfinished.get(peer, [])
        while sends and sends[0][0] <= reached:
            _, sent = heapq.heappop(sends)
            release(sent)
            actions.append(Action(Kind.WAIT, sent))

    for work, following in itertools.zip_longest(passes, passes[1:]):
        if producer := shape.producer(work):
            wait_for_sends(shape.rank_of(producer), positions[producer])
        post(work)
        if not work.is_backward:
            holds[work.microbatch] += 1
        if following and (following.microbatch in holds or len(holds) < limit):
            post(following)
        actions.append(Action(Kind.RUN, work))
        if consumer := shape.consumer(work):
            holds[work.microbatch] += 1
            sends = unfinished.setdefault(shape.rank_of(consumer), [])
            heapq.heappush(sends, (positions[consumer], work))
        if producer:
            release(work)
        if work.is_backward:
            release(work)
    for peer in unfinished:
        wait_for_sends(peer, math.inf)
    return tuple(actions)


def simulate(schedule: Schedule) -> dict[Pass, int]:
    """Run a schedule without MPI. Return each pass's time slot, or raise `ScheduleError`.

    Nothing is buffered: a send finishes only once the receiver runs the pass that needs it.
    """
    _check_complete(schedule)
    shape = schedule.shape
    slots: dict[Pass, int] = {}
    remaining = [deque(actions) for actions in schedule.actions]
    clocks = [0] * shape.ranks

    def advance(rank: int) -> bool:
        if not remaining[rank]:
            return False
        kind, work = remaining[rank][0]
        if kind is Kind.RUN and (producer := shape.producer(work)):
            if producer not in slots:
                return False
            clocks[rank] = max(clocks[rank], slots[producer] + 1)
        if kind is Kind.WAIT and (consumer := shape.consumer(work)):
            if consumer not in slots:
                return False
            clocks[rank] = max(clocks[rank], slots[consumer])
        if kind is Kind.RUN:
            slots[work] = clocks[rank]
            clocks[rank] += 1
        remaining[rank].popleft()
        return True

    while any(remaining):
        if not sum(advance(rank) for rank in range(shape.ranks)):
            stuck = [
                f"  rank {rank} waits to {own[0]}" for rank, own in enumerate(remaining) if own
            ]
            raise ScheduleError("\n".join(["the schedule deadlocks:", *stuck]))
    return slots


def _check_complete(schedule: Schedule) -> None:
    """Every rank has each of its actions once, in an order that it can carry out."""
    shape = schedule.shape
    for rank, actions in enumerate(schedule.actions):
        positions = {action: position for position, action in enumerate(actions)}
        expected = 0
        stages = range(rank, shape.stages, shape.ranks)
        for stage, microbatch in itertools.product(stages, range(shape.microbatches)):
            forward, backward = Pass(stage, microbatch), Pass(stage, microbatch, is_backward=True)
            for work in (forward, backward) if schedule.has_backward else (forward,):
                posts = [Action(Kind.POST, work)] if shape.producer(work) else []
                waits = [Action(Kind.WAIT, work)] if shape.consumer(work) else []
                chain = [*posts, Action(Kind.RUN, work), *waits]
                _check_order(rank, positions, chain)
                expected += len(chain)
            if schedule.has_backward:
                runs = [Action(Kind.RUN, forward), Action(Kind.RUN, backward)]
                _check_order(rank, positions, runs)
        if len(actions) != expected:
            raise ScheduleError(f"rank {rank} repeats an action, or has one that is not its own")


def _check_order(rank: int, positions: dict[Action, int], chain: list[Action]) -> None:
    for action in chain:
        if action not in positions:
            raise ScheduleError(f"rank {rank} is never told to {action}")
    for first, second in itertools.pairwise(chain):
        if positions[first] > positions[second]:
            raise ScheduleError(f"rank {rank} is told to {second}, and only later to {first}")
