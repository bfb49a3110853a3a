"""Proves an algorithm correct for one size, root and arity, without MPI and without numbers.

A dry run plays all ranks' schedules against each other. Nothing is buffered: a sender waits until
its message is taken. What completes here therefore completes on any transport.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.steps import Cut, Position, Receive, Reduce, Round, Schedule, Send
from hpccoll.schedules.verify.rules import ScheduleError, check_round, sources
from hpccoll.schedules.verify.symbolic import Forest, Payload, SymbolicRank, Value

__all__ = ["Proof", "ScheduleError", "verify"]


@dataclass(slots=True)
class _Message:
    step: Send
    payload: Payload
    sent_at: int
    taken_at: int | None = None


class _Wait(NamedTuple):
    peer: int
    action: str  # what the peer has yet to do


def dry_run(ranks: list[SymbolicRank]) -> int:
    """Run `ranks` to the end of their schedules, and count the rounds on the critical path."""
    return _DryRun(ranks).run()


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
