"""Turns a slow wait into a diagnosis.

Fingerprints catch a disagreement when a message arrives. But ranks that chose different
algorithms or roots may never send each other one. So a rank that has waited a while asks the
peers that it awaits what they have called, out of band, and they answer when they wait too.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from mpi4py import MPI

from hpccoll.config import CollectiveConfig
from hpccoll.engine.layout import WATCH_TAG
from hpccoll.engine.mismatch import find_mismatch
from hpccoll.engine.signature import CallRecord
from hpccoll.errors import CollectiveTimeout, GroupBrokenError, HpccollError, MismatchError

FIRST_QUESTION_SECONDS = 0.2
LONGEST_PAUSE_SECONDS = 2.0  # between questions, which start often and back off
MOST_RANKS_NAMED = 16


class Operation(Protocol):
    """A call under way."""

    def advance(self) -> bool:
        """Work on it for a fraction of a second, and return whether it is done."""

    def progress(self) -> int:
        """Return a number that changes whenever the call gets further."""

    def awaited(self) -> set[int]:
        """Return the peers that it is waiting for."""


class Report(NamedTuple):
    is_question: bool
    calls: Sequence[CallRecord]
    missing: frozenset[int]


class Notice(NamedTuple):
    """Tells every rank that the group has broken."""

    number: int
    kind: str
    message: str
    missing: Sequence[int]


class Watch:
    def __init__(
        self,
        comm: MPI.Intracomm,
        config: CollectiveConfig,
        recent_calls: Callable[[], list[CallRecord]],
    ) -> None:
        self.sent: Counter[int] = Counter()
        self.received = 0
        self._comm = comm
        self._config = config
        self._recent_calls = recent_calls
        self._requests: list[MPI.Request] = []
        self._unanswered: set[int] = set()
        self._answers: dict[int, Report] = {}
        self._was_notified = False

    def wait(self, operation: Operation) -> None:
        self._answers.clear()
        progress = None
        while not operation.advance():
            now = time.monotonic()
            if operation.progress() != progress:
                progress = operation.progress()
                since, next_question, has_warned = now, FIRST_QUESTION_SECONDS, False
            waited = now - since
            awaited = operation.awaited()
            self.read_messages(awaited)
            if waited >= next_question:
                self.ask(awaited)
                next_question = waited + min(waited, LONGEST_PAUSE_SECONDS)
            if _has_passed(self._config.timeout, waited):
                missing = self._missing(awaited)
                raise CollectiveTimeout(self._describe_wait(waited, missing, awaited), missing)
            if _has_passed(self._config.warn_after, waited) and not has_warned:
                has_warned = True
                warning = self._describe_wait(waited, self._missing(awaited), awaited)
                sys.stderr.write(f"hpccoll: {warning}\n")
                sys.stderr.flush()

    def ask(self, peers: Iterable[int]) -> None:
        # One open question per peer, so that a rank that never waits does not pile them up.
        for peer in set(peers) - self._unanswered:
            self._unanswered.add(peer)
            self._send(Report(True, self._recent_calls(), frozenset()), peer)

    def read_messages(self, awaited: set[int]) -> None:
        """Answer questions, and raise if a message shows that the group is broken."""
        while received := self._receive():
            peer, message = received
            if isinstance(message, Notice):
                self._was_notified = True
                raise self._error_from(message, peer)
            ours = self._recent_calls()
            if error := find_mismatch(self._comm.rank, ours, peer, message.calls):
                raise error
            self._answers[peer] = message
            if message.is_question:
                self._send(Report(False, ours, self._missing(awaited)), peer)
            else:
                self._unanswered.discard(peer)

    def discard_messages(self) -> None:
        while self._comm != MPI.COMM_NULL and self._receive():
            pass

    def has_sent_all(self) -> bool:
        self._requests = [request for request in self._requests if not request.Test()]
        return not self._requests

    def announce(self, error: BaseException) -> None:
        """Tell all other ranks why this one has stopped, unless one of them has already."""
        if self._was_notified:
            return
        missing = error.missing_ranks if isinstance(error, CollectiveTimeout) else []
        notice = Notice(self._recent_calls()[-1].number, type(error).__name__, str(error), missing)
        for peer in range(self._comm.size):
            if peer != self._comm.rank:
                self._send(notice, peer)
        self.has_sent_all()

    def _send(self, message: Report | Notice, peer: int) -> None:
        self.has_sent_all()
        self._requests.append(self._comm.isend(message, peer, WATCH_TAG))
        self.sent[peer] += 1

    def _receive(self) -> tuple[int, Report | Notice] | None:
        status = MPI.Status()
        handle = self._comm.improbe(MPI.ANY_SOURCE, WATCH_TAG, status)
        if handle is None:
            return None
        self.received += 1
        return status.source, handle.recv()

    def _missing(self, awaited: set[int]) -> frozenset[int]:
        """Follow the waits: a peer that has reached this call is itself held up by others."""
        number = self._recent_calls()[-1].number
        missing: set[int] = set()
        for peer in awaited:
            answer = self._answers.get(peer)
            has_arrived = answer is not None and answer.calls[-1].number >= number
            missing |= answer.missing if answer and has_arrived else {peer}
        arrived = {peer for peer, a in self._answers.items() if a.calls[-1].number >= number}
        return frozenset(missing - arrived - {self._comm.rank})

    def _describe_wait(self, waited: float, missing: frozenset[int], awaited: set[int]) -> str:
        call = self._recent_calls()[-1]
        return (
            f"rank {self._comm.rank} has waited {waited:.1f} s for "
            f"{name_ranks(missing or awaited)} in call {call.number}, {call}"
        )

    def _error_from(self, notice: Notice, peer: int) -> HpccollError:
        if notice.kind == MismatchError.__name__:
            return MismatchError(notice.message)
        is_held_up_too = self._comm.rank not in notice.missing
        if notice.kind == CollectiveTimeout.__name__ and is_held_up_too:
            return CollectiveTimeout(notice.message, notice.missing)
        cause = f"{notice.kind}: {notice.message}".removesuffix(": ")
        return GroupBrokenError(f"rank {peer} left call {notice.number} with {cause}")


def _has_passed(limit: float | None, waited: float) -> bool:
    return limit is not None and waited >= limit


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    named = ", ".join(map(str, ordered[:MOST_RANKS_NAMED]))
    if len(ordered) > MOST_RANKS_NAMED:
        named += f" and {len(ordered) - MOST_RANKS_NAMED} more"
    return f"rank {named}" if len(ordered) == 1 else f"ranks {named}"
