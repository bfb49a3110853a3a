"""Proves an algorithm correct for one size, root and arity, without MPI and without numbers."""

from typing import NamedTuple

from hpccoll.schedules.dry_run import dry_run
from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.rules import ScheduleError, check_round
from hpccoll.schedules.steps import Cut, Position, Schedule
from hpccoll.schedules.symbolic import SymbolicRank
from hpccoll.schedules.values import Forest, Value

__all__ = ["Proof", "ScheduleError", "verify"]


class Proof(NamedTuple):
    """What the verifier learned from a correct algorithm."""

    results: list[Value]
    """Each chunk's reduction tree, in a scan the last rank's. It prints as `((x0 + x1) + x2)`."""

    rounds: int
    """Rounds on the critical path."""

    schedules: list[Schedule]
    """The schedules that were proved, by rank."""


def verify(algorithm: Algorithm, size: int, root: int = 0, arity: int = 2) -> Proof:
    """Run every rank's schedule symbolically, and raise `ScheduleError` at the first fault."""
    forest = Forest()
    schedules = []
    ranks = []
    for rank in range(size):
        position = Position(rank, size, root, arity)
        schedule = algorithm.schedule(position)
        _check_rounds(algorithm, position, schedule)
        schedules.append(schedule)
        ranks.append(SymbolicRank(algorithm, position, schedule, forest))

    rounds = dry_run(ranks)
    return Proof(_agreed_results(ranks), rounds, schedules)


def _check_rounds(algorithm: Algorithm, position: Position, schedule: Schedule) -> None:
    if algorithm.cut is not Cut.EVEN and schedule.chunk_count != position.size:
        raise ScheduleError(f"{algorithm.cut} needs one chunk per rank, not {schedule.chunk_count}")
    for round_index, steps in enumerate(schedule.rounds):
        try:
            check_round(steps, algorithm, position, schedule.chunk_count)
        except ScheduleError as error:
            raise ScheduleError(f"rank {position.rank}, round {round_index}: {error}") from None


def _agreed_results(ranks: list[SymbolicRank]) -> list[Value]:
    latest: dict[int, tuple[int, Value]] = {}
    for rank in ranks:
        for index, value in rank.results().items():
            earlier_rank, earlier = latest.get(index, (rank.rank, value))
            # The ranks of a scan have different contributors, and need not agree.
            if value is not earlier and value.contributors == earlier.contributors:
                raise ScheduleError(
                    f"ranks may round chunk {index} differently: "
                    f"rank {earlier_rank} has {earlier}, but rank {rank.rank} has {value}"
                )
            latest[index] = rank.rank, value
    return [value for _, (_, value) in sorted(latest.items())]
