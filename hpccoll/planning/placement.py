"""Decides where each value of a schedule lives: in which buffer and type, and at what length."""

import ctypes
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import FLOAT32, HALVES, DType
from hpccoll.native.layout import (
    CHUNK_GRANULE,
    LINE_BYTES,
    WORD_BYTES,
    Block,
    Cutting,
    Place,
    chunk_elements,
    round_up,
)
from hpccoll.schedules.collectives import COLLECTIVES, Collective
from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.steps import Pairs, Position, Receive, Reduce, Round, Schedule, Send, chunk


@dataclass(frozen=True)
class Task:
    """A call, less its arrays and its length."""

    algorithm: Algorithm
    position: Position
    op: str | None  # None when data only moves, and is counted in bytes
    dtype: DType
    signature: int
    types_digest: int = 0  # of an op or dtype that the signature has only some bits of

    @property
    def collective(self) -> Collective:
        return COLLECTIVES[self.algorithm.collective]

    @cached_property
    def partial_dtype(self) -> DType:
        """The type of operands. Half types are widened only if partial results must travel."""
        must_widen = self.dtype in HALVES and not self.algorithm.single_hop
        return FLOAT32 if must_widen else self.dtype

    @cached_property
    def cutting(self) -> Cutting:
        is_ragged = self.collective.is_personalized
        return Cutting.RAGGED if is_ragged else Cutting[self.algorithm.cut.name]

    @cached_property
    def chunk_count(self) -> int:
        size = self.position.size
        return self.algorithm.chunk_count(size) if size > 1 else 1

    @cached_property
    def input_chunks(self) -> range:
        return self.collective.input_chunks(self.position, self.chunk_count)

    @cached_property
    def output_chunks(self) -> range:
        return self.collective.output_chunks(self.position, self.chunk_count)

    @cached_property
    def fan_in(self) -> int:
        """How many segments' worth the busiest rank keeps in scratch for a reduction."""
        size = self.position.size
        if self.op is None:
            return 1
        if self.cutting is Cutting.PIECES:
            return size
        return max(size - 1, 1) if self.algorithm.single_hop and self.chunk_count == 1 else 1


class Span(NamedTuple):
    place: Place
    chunks: range
    dtype: DType


class Transfer(NamedTuple):
    peer: int
    span: Span


class Reduction(NamedTuple):
    """One run of a kernel. An operand is a local span, or a message into a landing."""

    op: str | None  # None copies the one operand, or in a barrier has no elements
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
    arrivals: list[Transfer | Reduction]  # in the order in which their messages match
    may_be_in_place: bool

    @property
    def reductions(self) -> list[Reduction]:
        return [arrival for arrival in self.arrivals if isinstance(arrival, Reduction)]

    def incoming(self) -> Iterator[Transfer]:
        for arrival in self.arrivals:
            if isinstance(arrival, Reduction):
                yield from arrival.messages
            else:
                yield arrival

    def overwrites(self, sent: Span) -> bool:
        """Whether the round may change `sent`. In place, the output is the input."""
        if sent.place is Place.INPUT and not self.may_be_in_place:
            return False
        return any(_may_alias(reduction.target, sent) for reduction in self.reductions)


class Bundle(NamedTuple):
    message: Transfer
    blocks: NDArray[np.int64]  # sent ones by their places in the list, and others by their sources


class PlacedHop(NamedTuple):
    sent: list[Bundle]
    received: list[Bundle]  # their blocks, in this order, are the list for the next hop


class Placement(NamedTuple):
    cutting: Cutting
    chunk_count: int
    rounds: list[PlacedRound]
    hops: Sequence[PlacedHop] = ()
    hop_bytes: int = 0  # at the start of the scratch


def _may_alias(a: Span, b: Span) -> bool:
    same_memory = (a.place is Place.PARTIAL) == (b.place is Place.PARTIAL)
    return same_memory and a.chunks.start < b.chunks.stop and b.chunks.start < a.chunks.stop


def place(task: Task) -> Placement:
    schedule = task.algorithm.schedule(task.position)
    rounds = list(_Placer(task, schedule).rounds())
    return Placement(task.cutting, schedule.chunk_count, rounds, *_place_hops(task))


def _place_hops(task: Task) -> tuple[list[PlacedHop], int]:
    """A block is numbered by its source and then its target. Return the scratch's bytes too."""
    if task.algorithm.hops is None:
        return [], 0
    rank, size, *_ = task.position

    def numbered(side: dict[int, list[Pairs]]) -> dict[int, NDArray[np.int64]]:
        return {
            peer: np.concatenate(
                [np.add.outer(np.multiply(sources, size), to).ravel() for sources, to in bundle]
            )
            for peer, bundle in side.items()
        }

    hops = [(numbered(hop.sent), numbered(hop.received)) for hop in task.algorithm.hops(rank)]
    longest_list = max(size, *(sum(map(len, received.values())) for _, received in hops))
    end = longest_list * ctypes.sizeof(Block)

    def room_for(blocks: NDArray[np.int64]) -> Span:
        nonlocal end
        start = round_up(end, LINE_BYTES)
        end = start + WORD_BYTES + len(blocks) * (WORD_BYTES + task.algorithm.short_bytes)
        return Span(Place.BUNDLE, range(start, end), task.dtype)

    placed_hops, listed = [], rank * size + np.arange(size)
    for sent, received in hops:
        placed, order = PlacedHop([], []), listed.argsort()
        rooms = {peer: room_for(blocks) for peer, blocks in sent.items()}
        for peer, blocks in sent.items():
            places = order[listed.searchsorted(blocks, sorter=order)]
            placed.sent.append(Bundle(Transfer(peer, rooms[peer]), places))
        for peer, blocks in received.items():
            room = rooms[peer] if peer == rank else room_for(blocks)
            placed.received.append(Bundle(Transfer(peer, room), blocks // size))
        placed_hops.append(placed)
        listed = np.concatenate([listed[:0], *received.values()])
    return placed_hops, round_up(end, LINE_BYTES)


class _Placer:
    def __init__(self, task: Task, schedule: Schedule) -> None:
        self._task = task
        self._schedule = schedule
        self._outputs = task.output_chunks
        self._may_be_in_place = task.cutting is Cutting.EVEN
        self._is_ragged = task.cutting is Cutting.RAGGED
        self._places = [Place.INPUT] * schedule.chunk_count
        self._last_written = [0] * schedule.chunk_count
        for index, steps in enumerate(schedule.rounds):
            for step in steps:
                if not isinstance(step, Send):
                    for written in step.chunks:
                        self._last_written[written] = index

    def rounds(self) -> Iterator[PlacedRound]:
        if self._task.partial_dtype != self._task.dtype:
            yield PlacedRound([], list(self._widenings()), self._may_be_in_place)
        for index, steps in enumerate(self._schedule.rounds):
            yield self._round(index, steps)

    def _widenings(self) -> Iterator[Reduction]:
        inputs = self._task.input_chunks
        for chunks in map(chunk, inputs) if self._task.cutting is Cutting.PIECES else [inputs]:
            contribution = self._current(chunks)
            yield Reduction("sum", [contribution], self._move(chunks, Place.PARTIAL))

    def _round(self, index: int, steps: Round) -> PlacedRound:
        if self._is_ragged:
            return self._ragged_round(index, steps)
        sends = [Transfer(s.peer, self._current(s.chunks)) for s in steps if isinstance(s, Send)]
        arrivals: list[Transfer | Reduction] = []
        for step in steps:
            if isinstance(step, Receive):
                arrivals.append(Transfer(step.peer, self._written(index, step.chunks)))
            elif isinstance(step, Reduce):
                arrivals.append(self._reduction(index, step))
        return PlacedRound(sends, arrivals, self._may_be_in_place)

    def _reduction(self, index: int, step: Reduce) -> Reduction:
        task = self._task
        landing = Span(Place.LANDING, step.chunks, task.partial_dtype)
        own = self._current(step.chunks)
        operands: list[Span | Transfer] = [
            own if rank == task.position.rank else Transfer(rank, landing) for rank in step.ranks
        ]
        target = self._written(index, step.chunks)
        finishes = target.place is Place.OUTPUT or task.algorithm.single_hop
        return Reduction("sum" if task.op == "mean" and not finishes else task.op, operands, target)

    def _ragged_round(self, index: int, steps: Round) -> PlacedRound:
        """An all-to-all's blocks go straight from the input to the output."""
        dtype, source, target = self._task.dtype, Place.INPUT, Place.OUTPUT
        placed = PlacedRound([], [], self._may_be_in_place)
        for step in steps:
            if isinstance(step, Send):
                placed.sends.append(Transfer(step.peer, Span(source, step.chunks, dtype)))
            elif isinstance(step, Receive):
                placed.arrivals.append(Transfer(step.peer, Span(target, step.chunks, dtype)))
            else:
                placed.arrivals.append(self._reduction(index, step))
        return placed

    def _written(self, index: int, chunks: range) -> Span:
        is_wanted = chunks.start in self._outputs and chunks[-1] in self._outputs
        is_result = is_wanted and self._last_written[chunks.start] == index
        return self._move(chunks, Place.OUTPUT if is_result else Place.PARTIAL)

    def _current(self, chunks: range) -> Span:
        where = self._places[chunks.start]
        dtype = self._task.partial_dtype if where is Place.PARTIAL else self._task.dtype
        return Span(where, chunks, dtype)

    def _move(self, chunks: range, where: Place) -> Span:
        self._places[chunks.start : chunks.stop] = [where] * len(chunks)
        return self._current(chunks)


def whole_granules(elements: int) -> int:
    """Round a segment down, so that the next one is as well aligned as the first."""
    return elements - elements % CHUNK_GRANULE


def _partial_spans(placement: Placement) -> list[Span]:
    arrivals = (arrival for placed in placement.rounds for arrival in placed.arrivals)
    targets = (each.target if isinstance(each, Reduction) else each.span for each in arrivals)
    return [span for span in targets if span.place is Place.PARTIAL]


class ScratchLayout:
    def __init__(
        self, segment_elements: int, placement: Placement, holds_partials: bool = True
    ) -> None:
        self._segment_elements = segment_elements
        self._chunk_elements = segment_elements  # any one block may fill a segment
        if placement.cutting is Cutting.EVEN:
            self._chunk_elements = chunk_elements(segment_elements, placement.chunk_count)
        partials = _partial_spans(placement) if holds_partials else []
        itemsize = max((span.dtype.itemsize for span in partials), default=0)
        segments = placement.chunk_count if placement.cutting is Cutting.PIECES else 1
        self._partial_bytes = round_up(segments * segment_elements * itemsize, LINE_BYTES)
        self._partial_bytes += placement.hop_bytes  # an all-to-all has no partial results
        self._used = self._partial_bytes
        self.nbytes = self._used

    def start_round(self) -> None:
        self._used = self._partial_bytes

    def reserve(self, nbytes: int) -> int:
        """Return the offset of `nbytes` that nothing else in this round uses."""
        offset = self._used
        self._used += round_up(nbytes, LINE_BYTES)
        self.nbytes = max(self.nbytes, self._used)
        return offset

    def reserve_span(self, span: Span) -> int:
        elements = min(len(span.chunks) * self._chunk_elements, self._segment_elements)
        return self.reserve(elements * span.dtype.itemsize)


DETAIL_BYTES = 7  # so that it fits a signed word


def detail_of(*facts: object) -> int:
    """Hash numbers and names, the same way on every rank."""
    content = b"".join(fact if isinstance(fact, bytes) else repr(fact).encode() for fact in facts)
    return int.from_bytes(hashlib.blake2b(content, digest_size=DETAIL_BYTES).digest()) | 1
