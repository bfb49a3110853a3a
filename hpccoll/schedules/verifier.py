"""Proves an algorithm correct for one size, root and arity, without MPI and without numbers.

Each round is first checked by itself. A dry run then plays all ranks' schedules against each other,
with reduction trees in the place of numbers. Nothing is buffered: a sender waits until its message
is taken. What completes here therefore completes on any transport.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise, product
from typing import NamedTuple

from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.registry import Algorithm, find
from hpccoll.schedules.steps import (
    Cut,
    Hop,
    Pairs,
    Position,
    Receive,
    Reduce,
    Round,
    Schedule,
    Send,
    Step,
    chunk,
    sources,
)

MAX_MESSAGES_PER_EDGE = 2  # in one round and one direction; the double tree needs two


class ScheduleError(Exception):
    """An algorithm is wrong, or does something that the engine cannot run."""


def check_round(steps: Round, algorithm: Algorithm, position: Position, chunk_count: int) -> None:
    """Raise `ScheduleError` if `steps` break a rule that the engine takes for granted."""
    sends = [step for step in steps if isinstance(step, Send)]
    writes = [step for step in steps if not isinstance(step, Send)]
    for step in steps:
        _check_step(step, position, chunk_count)
        _check_suits_algorithm(step, algorithm, position)
    _check_peers([send.peer for send in sends], position)
    _check_peers([peer for step in writes for peer in sources(step, position.rank)], position)

    sent = list({send.chunks for send in sends})
    received = [step.chunks for step in writes if isinstance(step, Receive)]
    if _overlap([step.chunks for step in writes]):
        raise ScheduleError("two steps write the same chunk")
    if _overlap(sent):
        raise ScheduleError("the ranges sent are neither equal nor disjoint")
    sends_only_input = COLLECTIVES[algorithm.collective].is_personalized
    if received and not sends_only_input and _overlap(sent + received):
        raise ScheduleError("a Receive writes a chunk that is being sent")


def _check_step(step: Step, position: Position, chunk_count: int) -> None:
    chunks = step.chunks
    if chunks.step != 1 or not 0 <= chunks.start < chunks.stop <= chunk_count:
        raise ScheduleError(f"{step} does not name consecutive chunks among {chunk_count}")
    if isinstance(step, Reduce) and (not step.ranks or step.ranks.count(position.rank) > 1):
        raise ScheduleError(f"{step} must list some rank, and its own at most once")


def _check_suits_algorithm(step: Step, algorithm: Algorithm, position: Position) -> None:
    collective = COLLECTIVES[algorithm.collective]
    if algorithm.cut is Cut.PIECES and len(step.chunks) > 1:
        raise ScheduleError(f"{step} names several chunks, which Cut.PIECES does not allow")
    if isinstance(step, Reduce):
        if not collective.has_op:
            if step.ranks != (position.rank,):
                raise ScheduleError(f"{step} is not a copy, but the collective only moves data")
        # One operand per rank is enough: the dry run shows that no contribution is in two of them.
        elif algorithm.single_hop and len(step.ranks) != position.size:
            raise ScheduleError(f"{step} leaves ranks out, so the algorithm is not single_hop")
    if collective.is_personalized:
        other_end = position.rank if isinstance(step, Reduce) else step.peer
        if step.chunks != chunk(other_end):
            raise ScheduleError(f"{step} must name chunk {other_end} in an all-to-all")


def _check_peers(peers: list[int], position: Position) -> None:
    for peer in peers:
        if peer == position.rank or not 0 <= peer < position.size:
            raise ScheduleError(f"{peer} is not another rank of the group")
    if len(peers) > MAX_MESSAGES_PER_EDGE:
        peer, count = Counter(peers).most_common(1)[0]
        if count > MAX_MESSAGES_PER_EDGE:
            raise ScheduleError(f"{count} messages share one edge with rank {peer}")


def _overlap(ranges: list[range]) -> bool:
    if len(ranges) < 2:
        return False
    in_order = sorted(ranges, key=lambda chunks: chunks.start)
    return any(earlier.stop > later.start for earlier, later in pairwise(in_order))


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


@dataclass(slots=True)
class _Message:
    step: Send
    payload: Payload
    sent_at: int
    taken_at: int | None = None


class _Wait(NamedTuple):
    peer: int
    action: str  # what the peer has yet to do


class _DryRun:
    """Each rank is a coroutine that yields whenever it has to wait for a peer."""

    def __init__(self, ranks: list[SymbolicRank]) -> None:
        self._ranks = ranks
        self._edges: dict[tuple[int, int], deque[_Message]] = defaultdict(deque)
        self._clocks = [0] * len(ranks)  # a message takes one tick
        self._round_indices = [0] * len(ranks)
        self._runnable = deque(range(len(ranks)))
        self._waits: dict[int, _Wait] = {}

    def run(self) -> int:
        """Run the ranks to the end of their schedules; count the rounds on the critical path."""
        players = [self._play(rank) for rank in self._ranks]
        while self._runnable:
            rank = self._runnable.popleft()
            try:
                wait = next(players[rank], None)
            except ScheduleError as error:
                raise ScheduleError(f"{self._where(rank)}: {error}") from None
            if wait is not None:
                self._waits[rank] = wait
        if self._waits:
            raise ScheduleError(self._describe_standstill())
        return max(self._clocks)

    def _play(self, player: SymbolicRank) -> Iterator[_Wait]:
        for round_index, steps in enumerate(player.rounds):
            self._round_indices[player.rank] = round_index
            outgoing = [self._send(player, step) for step in steps if isinstance(step, Send)]
            yield from self._take_incoming(player, steps)
            for message in outgoing:
                while message.taken_at is None:
                    yield _Wait(message.step.peer, "take its message")
                self._clocks[player.rank] = max(self._clocks[player.rank], message.taken_at)

    def _send(self, player: SymbolicRank, step: Send) -> _Message:
        message = _Message(step, player.send(step), sent_at=self._clocks[player.rank])
        self._edges[player.rank, step.peer].append(message)
        self._wake(step.peer, by=player.rank)
        return message

    def _take_incoming(self, player: SymbolicRank, steps: Round) -> Iterator[_Wait]:
        rank = player.rank
        writes = [step for step in steps if not isinstance(step, Send)]
        incoming = []
        for step in writes:
            payloads = []
            for source in sources(step, rank):
                edge = self._edges[source, rank]
                while not edge:
                    yield _Wait(source, "send")
                message = edge.popleft()
                if not player.matches(step, message.step):
                    raise ScheduleError(f"{step} does not match rank {source}'s {message.step}")
                incoming.append((source, message))
                payloads.append(message.payload)
            self._apply(player, step, payloads)

        # Only now are the senders released: a round takes all of its messages, or none.
        if incoming:
            last_sent_at = max(message.sent_at for _, message in incoming)
            self._clocks[rank] = max(self._clocks[rank], last_sent_at) + 1
        for source, message in incoming:
            message.taken_at = self._clocks[rank]
            self._wake(source, by=rank)

    def _apply(self, player: SymbolicRank, step: Receive | Reduce, messages: list[Payload]) -> None:
        round_index = self._round_indices[player.rank]
        if isinstance(step, Receive):
            player.receive(step, messages[0], round_index)
        else:
            player.reduce(step, messages, round_index)

    def _wake(self, rank: int, by: int) -> None:
        if rank in self._waits and self._waits[rank].peer == by:
            del self._waits[rank]
            self._runnable.append(rank)

    def _describe_standstill(self) -> str:
        heading = "deadlock"
        lines = []
        for rank, (peer, action) in sorted(self._waits.items()):
            line = f"{self._where(rank)}: waits for rank {peer} to {action}"
            if peer not in self._waits:
                line += ", but that rank has finished"
                if self._edges[rank, peer]:
                    heading = "a message is left over"
            lines.append(line)
        return "\n  ".join([heading, *lines])

    def _where(self, rank: int) -> str:
        return f"rank {rank}, round {self._round_indices[rank]}"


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
    positions = [Position(rank, size, root, arity) for rank in range(size)]
    schedules = list(map(algorithm.schedule, positions))
    ranks, rounds = _play(algorithm, positions, schedules)
    if algorithm.hops is not None:
        _check_hops(list(map(algorithm.hops, range(size))))
    return Proof(_agreed_results(ranks), rounds, schedules)


def verify_neighbours(exchanges: Sequence[Round]) -> None:
    """Prove an exchange between neighbours, given each rank's one round."""
    size = len(exchanges)
    positions = [Position(rank, size) for rank in range(size)]
    schedules = [Schedule(size, [steps] if steps else []) for steps in exchanges]
    _play(find("all_to_all", "direct"), positions, schedules)
    for rank, steps in enumerate(exchanges):
        # A rank refills a staging buffer once it has heard from the neighbour that reads it.
        heard = {step.peer for step in steps if isinstance(step, Receive)}
        if silent := {step.peer for step in steps if isinstance(step, Send)} - heard:
            raise ScheduleError(f"rank {rank} sends to rank {min(silent)}, but never hears from it")


def _check_hops(hops_by_rank: list[list[Hop]]) -> None:
    """A rank forwards all that it has received, and each block ends at its target."""
    held = [_blocks_in(*hops[0].sent.values()) for hops in hops_by_rank]
    if any(source != rank for rank, blocks in enumerate(held) for source, _ in blocks):
        raise ScheduleError("a rank starts with another's block")
    for index, hop_by_rank in enumerate(zip(*hops_by_rank, strict=True)):
        sent: dict[tuple[int, int], list[tuple[int, int]]] = {}  # by edge
        received = sent.copy()
        for rank, hop in enumerate(hop_by_rank):
            if sorted(_blocks_in(*hop.sent.values())) != sorted(set(held[rank])):
                raise ScheduleError(f"rank {rank}, hop {index}: it does not send what it holds")
            held[rank] = _blocks_in(*hop.received.values())
            sent |= {(rank, peer): _blocks_in(each) for peer, each in hop.sent.items()}
            received |= {(peer, rank): _blocks_in(each) for peer, each in hop.received.items()}
        if sent != received:
            raise ScheduleError(f"hop {index}: the two ends of a bundle list different blocks")
    if any(target != rank for rank, blocks in enumerate(held) for _, target in blocks):
        raise ScheduleError("a block does not end at its target")


def _blocks_in(*bundles: list[Pairs]) -> list[tuple[int, int]]:
    return [block for bundle in bundles for pairs in bundle for block in product(*pairs)]


def _play(
    algorithm: Algorithm, positions: list[Position], schedules: list[Schedule]
) -> tuple[list[SymbolicRank], int]:
    """Return the ranks as they end, and the rounds on the critical path."""
    forest, ranks = Forest(), []
    for position, schedule in zip(positions, schedules, strict=True):
        _check_rounds(algorithm, position, schedule)
        ranks.append(SymbolicRank(algorithm, position, schedule, forest))
    return ranks, _DryRun(ranks).run()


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
