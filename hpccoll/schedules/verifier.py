"""Proves an algorithm correct for one size, root and arity, without MPI and without numbers."""

from typing import NamedTuple

from hpccoll.schedules.dry_run import dry_run
from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.rules import ScheduleError, check_round
from hpccoll.schedules.steps import Position, Reduce, Round, Schedule
from hpccoll.schedules.symbolic import Forest, SymbolicRank, Value

__all__ = ["Proof", "ScheduleError", "verify"]


class Proof(NamedTuple):
    """What the verifier learned from a correct algorithm."""

    results: list[Value]
    """Each chunk's reduction tree. It prints as `((x0 + x1) + x2)`."""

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
    results = _agreed_results([rank for rank in ranks if rank.gets_result])
    return Proof(results, rounds, schedules)


def _check_rounds(algorithm: Algorithm, position: Position, schedule: Schedule) -> None:
    for round_index, steps in enumerate(schedule.rounds):
        try:
            check_round(steps, position, schedule.chunk_count)
            if algorithm.single_hop:
                _check_single_hop(steps, position.size)
        except ScheduleError as error:
            raise ScheduleError(f"rank {position.rank}, round {round_index}: {error}") from None


def _check_single_hop(steps: Round, size: int) -> None:
    # One operand per rank is enough: the dry run shows that no contribution is in two of them.
    for step in steps:
        if isinstance(step, Reduce) and len(step.ranks) != size:
            raise ScheduleError(f"{step} leaves ranks out, so the algorithm is not single_hop")


def _agreed_results(ranks: list[SymbolicRank]) -> list[Value]:
    first = ranks[0]
    for rank in ranks:
        for index, (value, expected) in enumerate(zip(rank.values, first.values, strict=True)):
            try:
                rank.check_finished(index)
            except ScheduleError as error:
                raise ScheduleError(f"rank {rank.rank}: {error}") from None
            if value is not expected:
                raise ScheduleError(
                    f"ranks may round chunk {index} differently: "
                    f"rank {first.rank} has {expected}, but rank {rank.rank} has {value}"
                )
    return first.values
