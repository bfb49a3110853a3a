"""What the ranks hold during a dry run: reduction trees in the place of numbers."""

from dataclasses import dataclass

from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.rules import ScheduleError
from hpccoll.schedules.steps import Position, Receive, Reduce, Schedule, Send, Step


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """One rank's contribution, or the result of combining `operands` from left to right."""

    contributors: int  # a set of ranks, one bit each
    operands: tuple["Value", ...] = ()

    def __str__(self) -> str:
        if not self.operands:
            return f"x{self.contributors.bit_length() - 1}"
        return f"({' + '.join(map(str, self.operands))})"


class Forest:
    """Makes each reduction tree once, so that comparing two is comparing their identities."""

    def __init__(self) -> None:
        self._trees: dict[tuple[Value, ...], Value] = {}

    def combine(self, operands: tuple[Value, ...]) -> Value:
        if operands not in self._trees:
            contributors = 0
            for operand in operands:
                if repeated := contributors & operand.contributors:
                    raise ScheduleError(f"ranks {_members(repeated)} are counted twice")
                contributors |= operand.contributors
            self._trees[operands] = Value(contributors, operands)
        return self._trees[operands]


class SymbolicRank:
    """One rank's value for each chunk. It refuses any step that misuses them.

    The engine keeps contributions, partial results and finished results in different buffers, and
    works out from one rank's schedule alone which of them a step uses. The checks here make sure
    that it can.
    """

    def __init__(
        self, algorithm: Algorithm, position: Position, schedule: Schedule, forest: Forest
    ) -> None:
        collective = algorithm.collective
        self.rank = position.rank
        self._single_hop = algorithm.single_hop
        self.rounds = schedule.rounds
        self.gets_result = collective != "reduce" or position.rank == position.root
        self._contribution = Value(1 << position.rank)
        self.values = [self._contribution] * schedule.chunk_count
        self._forest = forest
        self._last_writing_round = _last_writing_rounds(schedule)
        all_ranks = (1 << position.size) - 1
        self._wanted = 1 << position.root if collective == "broadcast" else all_ranks

    def send(self, step: Send) -> list[Value]:
        self._check_one_state(step)
        return self._values_of(step)

    def receive(self, step: Receive, message: list[Value]) -> None:
        self._check_one_state(step)
        if not all(map(self._is_finished, message)):
            raise ScheduleError(f"{step} takes an unfinished result")
        self.values[step.chunks.start : step.chunks.stop] = message

    def reduce(self, step: Reduce, messages: list[list[Value]], round_index: int) -> None:
        """`messages` are those of the other ranks, in the order in which `step` lists them."""
        self._check_one_state(step)
        operands = messages.copy()
        operands.insert(step.ranks.index(self.rank), self._values_of(step))
        for index, chunk_operands in zip(step.chunks, zip(*operands, strict=True), strict=True):
            value = self._forest.combine(chunk_operands)
            self.values[index] = value
            is_result = self.gets_result and self._last_writing_round[index] == round_index
            if is_result or self._single_hop:
                self.check_finished(index)
            elif self._is_finished(value):
                raise ScheduleError(f"{step} finishes chunk {index} but is not this rank's result")
        self._check_one_state(step)

    def check_finished(self, index: int) -> None:
        value = self.values[index]
        if not self._is_finished(value):
            raise ScheduleError(
                f"chunk {index} ends with the contributions of ranks "
                f"{_members(value.contributors)}, not of {_members(self._wanted)}"
            )

    def _values_of(self, step: Step) -> list[Value]:
        return self.values[step.chunks.start : step.chunks.stop]

    def _check_one_state(self, step: Step) -> None:
        if len(step.chunks) > 1:
            states = {self._state(value) for value in set(self._values_of(step))}
            if len(states) > 1:
                raise ScheduleError(f"{step} mixes {' and '.join(sorted(states))} chunks")

    def _state(self, value: Value) -> str:
        if self._is_finished(value):
            return "finished"
        return "untouched" if value is self._contribution else "partial"

    def _is_finished(self, value: Value) -> bool:
        return value.contributors == self._wanted


def _last_writing_rounds(schedule: Schedule) -> dict[int, int]:
    last_round = {}
    for round_index, steps in enumerate(schedule.rounds):
        for step in steps:
            if not isinstance(step, Send):
                for index in step.chunks:
                    last_round[index] = round_index
    return last_round


def _members(rank_set: int) -> list[int]:
    return [rank for rank in range(rank_set.bit_length()) if rank_set >> rank & 1]
