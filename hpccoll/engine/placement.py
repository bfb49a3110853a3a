"""Decides in which buffer and type each value of a schedule lives. Both executors start here."""

from collections.abc import Iterator
from typing import NamedTuple

from hpccoll.arrays.dtypes import FLOAT32, HALVES, DType
from hpccoll.engine.layout import Place
from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.steps import Position, Receive, Reduce, Round, Schedule, Send


def gets_result(collective: str, is_root: bool) -> bool:
    """Return whether the collective writes to this rank's array."""
    return {"reduce": is_root, "broadcast": not is_root}.get(collective, True)


class Task(NamedTuple):
    """A call, less its arrays and its length."""

    algorithm: Algorithm
    position: Position
    op: str | None  # None when data only moves, and is counted in bytes
    dtype: DType
    signature: int

    @property
    def partial_dtype(self) -> DType:
        """The type of operands. Half types are widened only if partial results must travel."""
        must_widen = self.dtype in HALVES and not self.algorithm.single_hop
        return FLOAT32 if must_widen else self.dtype

    @property
    def fan_in(self) -> int:
        """How many whole messages the busiest rank of a direct reduction takes in at once."""
        size = self.position.size
        is_direct = self.algorithm.single_hop and self.algorithm.chunk_count(size) == 1
        return max(size - 1, 1) if is_direct and self.op is not None else 1

    @property
    def writes_output(self) -> bool:
        return gets_result(self.algorithm.collective, self.position.rank == self.position.root)


class Span(NamedTuple):
    place: Place
    chunks: range
    dtype: DType


class Transfer(NamedTuple):
    peer: int
    span: Span


class Fold(NamedTuple):
    """One run of a kernel. An operand is a local span, or a message into a landing."""

    op: str | None  # None in a barrier, which has no elements
    operands: list[Span | Transfer]
    target: Span

    @property
    def messages(self) -> list[Transfer]:
        return [operand for operand in self.operands if isinstance(operand, Transfer)]

    @property
    def source_dtype(self) -> DType:
        first = self.operands[0]
        return first.span.dtype if isinstance(first, Transfer) else first.dtype


class PlacedRound(NamedTuple):
    sends: list[Transfer]
    arrivals: list[Transfer | Fold]  # in the order in which their messages match

    @property
    def folds(self) -> list[Fold]:
        return [arrival for arrival in self.arrivals if isinstance(arrival, Fold)]

    def incoming(self) -> Iterator[Transfer]:
        for arrival in self.arrivals:
            yield from arrival.messages if isinstance(arrival, Fold) else [arrival]

    def overwrites(self, sent: Span) -> bool:
        """Whether the round may change `sent`. In place, the output is the input."""
        return any(_may_alias(fold.target, sent) for fold in self.folds)


class Placement(NamedTuple):
    chunk_count: int
    rounds: list[PlacedRound]


def _may_alias(a: Span, b: Span) -> bool:
    same_memory = (a.place is Place.PARTIAL) == (b.place is Place.PARTIAL)
    return same_memory and a.chunks.start < b.chunks.stop and b.chunks.start < a.chunks.stop


def place(task: Task) -> Placement:
    schedule = task.algorithm.schedule(task.position)
    return Placement(schedule.chunk_count, list(_Placer(task, schedule).rounds()))


class _Placer:
    def __init__(self, task: Task, schedule: Schedule) -> None:
        self._task = task
        self._schedule = schedule
        self._places = [Place.INPUT] * schedule.chunk_count
        self._last_written = [0] * schedule.chunk_count
        for index, steps in enumerate(schedule.rounds):
            for step in steps:
                if not isinstance(step, Send):
                    for chunk in step.chunks:
                        self._last_written[chunk] = index

    def rounds(self) -> Iterator[PlacedRound]:
        if self._task.partial_dtype != self._task.dtype:
            everything = range(self._schedule.chunk_count)
            contribution = self._current(everything)
            widening = Fold("sum", [contribution], self._move(everything, Place.PARTIAL))
            yield PlacedRound([], [widening])
        for index, steps in enumerate(self._schedule.rounds):
            yield self._round(index, steps)

    def _round(self, index: int, steps: Round) -> PlacedRound:
        sends = [Transfer(s.peer, self._current(s.chunks)) for s in steps if isinstance(s, Send)]
        arrivals: list[Transfer | Fold] = []
        for step in steps:
            if isinstance(step, Receive):
                arrivals.append(Transfer(step.peer, self._move(step.chunks, Place.OUTPUT)))
            elif isinstance(step, Reduce):
                arrivals.append(self._fold(index, step))
        return PlacedRound(sends, arrivals)

    def _fold(self, index: int, step: Reduce) -> Fold:
        task = self._task
        landing = Span(Place.LANDING, step.chunks, task.partial_dtype)
        own = self._current(step.chunks)
        operands: list[Span | Transfer] = [
            own if rank == task.position.rank else Transfer(rank, landing) for rank in step.ranks
        ]
        op = task.op
        if task.writes_output and self._last_written[step.chunks.start] == index:
            return Fold(op, operands, self._move(step.chunks, Place.OUTPUT))
        if op == "mean" and not task.algorithm.single_hop:
            op = "sum"  # only the fold that finishes a value divides
        return Fold(op, operands, self._move(step.chunks, Place.PARTIAL))

    def _current(self, chunks: range) -> Span:
        where = self._places[chunks.start]
        dtype = self._task.partial_dtype if where is Place.PARTIAL else self._task.dtype
        return Span(where, chunks, dtype)

    def _move(self, chunks: range, where: Place) -> Span:
        self._places[chunks.start : chunks.stop] = [where] * len(chunks)
        return self._current(chunks)
