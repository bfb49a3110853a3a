"""What one rank holds during a dry run, and where. Reduction trees stand in for numbers."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.steps import Position, Receive, Reduce, Schedule, Send, Step
from hpccoll.schedules.verify.rules import ScheduleError


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """One rank's contribution, or the result of combining `operands` from left to right."""

    contributors: int  # a set of ranks, one bit each
    operands: tuple["Value", ...] = ()
    in_rank_order: bool = True

    def __str__(self) -> str:
        if not self.operands:
            return f"x{self.contributors.bit_length() - 1}"
        return f"({' + '.join(map(str, self.operands))})"


class Forest:
    """Makes each reduction tree once, so that comparing two is comparing their identities."""

    def __init__(self) -> None:
        self._trees: dict[tuple[Value, ...], Value] = {}

    def combine(self, operands: tuple[Value, ...]) -> Value:
        if len(operands) == 1:
            return operands[0]
        if operands not in self._trees:
            contributors = 0
            in_rank_order = True
            for operand in operands:
                if repeated := contributors & operand.contributors:
                    raise ScheduleError(f"ranks {members(repeated)} are counted twice")
                lowest_bit = operand.contributors & -operand.contributors
                in_rank_order &= operand.in_rank_order and contributors < lowest_bit
                contributors |= operand.contributors
            self._trees[operands] = Value(contributors, operands, in_rank_order)
        return self._trees[operands]


def _rank_set(ranks: range) -> int:
    return (1 << ranks.stop) - (1 << ranks.start)


def members(rank_set: int) -> list[int]:
    return [rank for rank in range(rank_set.bit_length()) if rank_set >> rank & 1]


class Place(StrEnum):
    NOWHERE = "missing"
    INPUT = "input"
    SCRATCH = "scratch"
    OUTPUT = "output"


class Payload(NamedTuple):
    """The values of some chunks, and where they were read."""

    values: list[Value]
    place: Place


class SymbolicRank:
    """One rank's value for each chunk. It refuses any step that misuses them.

    The engine works out from one rank's schedule alone which buffer a step uses, and so whether a
    value is rounded. This follows the same rule, and checks that both ends of a message agree.
    """

    def __init__(
        self, algorithm: Algorithm, position: Position, schedule: Schedule, forest: Forest
    ) -> None:
        collective, chunk_count = COLLECTIVES[algorithm.collective], schedule.chunk_count
        self.rank = position.rank
        self.rounds = schedule.rounds
        self._position = position
        self._collective = collective
        self._single_hop = algorithm.single_hop
        self._forest = forest
        self._contribution = Value(1 << position.rank)
        self._values = [self._contribution] * chunk_count
        self._places = [Place.NOWHERE] * chunk_count
        self._move(collective.input_chunks(position, chunk_count), Place.INPUT)
        self._outputs = collective.output_chunks(position, chunk_count)
        self._last_writing_round = _last_writing_rounds(schedule)

    def send(self, step: Send) -> Payload:
        if self._collective.is_personalized:
            return Payload([self._contribution], Place.INPUT)
        return self._read(step)

    def matches(self, step: Receive | Reduce, send: Send) -> bool:
        """Whether `step` and a peer's `send` mean the same data."""
        # In an all-to-all each end names the chunk after the other, as `rules` has checked.
        return self._collective.is_personalized or step.chunks == send.chunks

    def receive(self, step: Receive, message: Payload, round_index: int) -> None:
        target = self._target(step, round_index)
        may_relay = not (self._collective.has_op or self._collective.is_personalized)
        if target is not Place.OUTPUT and not may_relay:
            raise ScheduleError(f"{step} does not write to the output")
        is_unrounded = message.place is not Place.OUTPUT and not self._single_hop
        if is_unrounded and self._collective.has_op:
            raise ScheduleError(f"{step} takes an unfinished value from {message.place}")
        self._write(step, message.values, target)

    def reduce(self, step: Reduce, messages: list[Payload], round_index: int) -> None:
        """`messages` are those of the other ranks, in the order in which `step` lists them."""
        operands = messages.copy()
        if self.rank in step.ranks:
            operands.insert(step.ranks.index(self.rank), self._read(step))
        if any(operand.place is Place.OUTPUT for operand in operands):
            raise ScheduleError(f"{step} takes a rounded result as an operand")
        by_chunk = zip(*(operand.values for operand in operands), strict=True)
        values = [self._forest.combine(chunk_operands) for chunk_operands in by_chunk]
        self._write(step, values, self._target(step, round_index))

    def results(self) -> dict[int, Value]:
        """The output's values by chunk, once the schedule has run."""
        for index in self._outputs:
            if self._places[index] is not Place.OUTPUT:
                raise ScheduleError(f"rank {self.rank}: no step writes chunk {index} to the output")
        return {index: self._values[index] for index in self._outputs}

    def _read(self, step: Step) -> Payload:
        span = slice(step.chunks.start, step.chunks.stop)
        places = set(self._places[span])
        if len(places) > 1:
            raise ScheduleError(f"{step} mixes {' and '.join(sorted(places))} chunks")
        if Place.NOWHERE in places:
            raise ScheduleError(f"{step} reads chunks that this rank does not have")
        return Payload(self._values[span], places.pop())

    def _target(self, step: Step, round_index: int) -> Place:
        chunks = step.chunks
        if chunks[0] not in self._outputs or chunks[-1] not in self._outputs:
            return Place.SCRATCH
        is_last = {self._last_writing_round[index] == round_index for index in chunks}
        if len(is_last) > 1:
            raise ScheduleError(f"{step} is the last write of only some of its chunks")
        return Place.OUTPUT if is_last.pop() else Place.SCRATCH

    def _write(self, step: Step, values: list[Value], target: Place) -> None:
        if target is Place.OUTPUT:
            for index, value in zip(step.chunks, values, strict=True):
                self._check_finished(index, value)
        self._values[step.chunks.start : step.chunks.stop] = values
        self._move(step.chunks, target)

    def _move(self, chunks: range, place: Place) -> None:
        self._places[chunks.start : chunks.stop] = [place] * len(chunks)

    def _check_finished(self, index: int, value: Value) -> None:
        wanted = _rank_set(self._collective.contributors(self._position, index))
        if value.contributors != wanted:
            raise ScheduleError(
                f"chunk {index} ends with the contributions of ranks "
                f"{members(value.contributors)}, not of {members(wanted)}"
            )
        if self._collective.is_scan and not value.in_rank_order:
            raise ScheduleError(f"chunk {index} ends as {value}, which is not in rank order")


def _last_writing_rounds(schedule: Schedule) -> dict[int, int]:
    last_round = {}
    for round_index, steps in enumerate(schedule.rounds):
        for step in steps:
            if not isinstance(step, Send):
                for index in step.chunks:
                    last_round[index] = round_index
    return last_round
