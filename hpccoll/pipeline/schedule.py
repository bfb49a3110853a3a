"""A schedule is one list of actions per rank. It is printed and checked without MPI."""

import enum
import itertools
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from hpccoll.pipeline.orders import Pass, Shape


class Verb(enum.Enum):
    POST = "post the receive for"
    RUN = "run"  # wait for the input, compute, and start to send the result
    SETTLE = "finish the send of"


class Action(NamedTuple):
    verb: Verb
    work: Pass

    def __str__(self) -> str:
        return f"{self.verb.value} {self.work}"


class ScheduleError(AssertionError):
    """A schedule would hang or lose work. This is a fault in hpccoll, never in its caller."""


@dataclass(frozen=True)
class Schedule:
    shape: Shape
    actions: tuple[tuple[Action, ...], ...]  # by rank
    has_backward: bool

    def __str__(self) -> str:
        """A grid with a row per rank and a column per time slot, if all passes take as long."""
        slots = rehearse(self)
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


def rehearse(schedule: Schedule) -> dict[Pass, int]:
    """Play a schedule through without MPI. Return each pass's time slot, or raise `ScheduleError`.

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
        verb, work = remaining[rank][0]
        if verb is Verb.RUN and (producer := shape.producer(work)):
            if producer not in slots:
                return False
            clocks[rank] = max(clocks[rank], slots[producer] + 1)
        if verb is Verb.SETTLE and (consumer := shape.consumer(work)):
            if consumer not in slots:
                return False
            clocks[rank] = max(clocks[rank], slots[consumer])
        if verb is Verb.RUN:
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
                posts = [Action(Verb.POST, work)] if shape.producer(work) else []
                settles = [Action(Verb.SETTLE, work)] if shape.consumer(work) else []
                chain = [*posts, Action(Verb.RUN, work), *settles]
                _check_order(rank, positions, chain)
                expected += len(chain)
            if schedule.has_backward:
                runs = [Action(Verb.RUN, forward), Action(Verb.RUN, backward)]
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
