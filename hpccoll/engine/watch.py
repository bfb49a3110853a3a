"""Turns a slow wait into a diagnosis.

Fingerprints catch a disagreement when a message arrives. But ranks that chose different
algorithms or roots may never send each other one. So a rank that has waited a while asks the
peers that it awaits what they have called, out of band, and they answer when they wait too.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from mpi4py import MPI

from hpccoll.config import CollectiveConfig
from hpccoll.engine.layout import WATCH_TAG
from hpccoll.engine.mismatch import find_mismatch
from hpccoll.engine.operation import Operation
from hpccoll.engine.signature import CallRecord, encode
from hpccoll.errors import CollectiveTimeout, GroupBrokenError, HpccollError, MismatchError

FIRST_QUESTION_SECONDS = 0.2
LONGEST_PAUSE_SECONDS = 2.0  # between questions, which start often and back off
LOOK_EVERY_SECONDS = 0.04
LONGEST_GAP_SECONDS = 1.0
MOST_RANKS_NAMED = 16


class Vigil:
    """How long an operation has been waited for since it last got further."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.waited = 0.0
        self.next_question = FIRST_QUESTION_SECONDS
        self.has_warned = False
        self._progress = operation.progress()
        self._last_look = time.monotonic()

    def is_due(self, is_waited_for: bool) -> bool:
        """Add up the time, and return whether the watch should take a look."""
        now = time.monotonic()
        if now - self._last_look < LOOK_EVERY_SECONDS:
            return False
        if self.operation.progress() != self._progress:
            self._progress = self.operation.progress()
            self.waited, self.next_question, self.has_warned = 0.0, FIRST_QUESTION_SECONDS, False
        elif is_waited_for:
            # A long gap is time that the program spent computing, not waiting.
            self.waited += min(now - self._last_look, LONGEST_GAP_SECONDS)
        self._last_look = now
        return True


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

    def look(self, vigil: Vigil) -> None:
        """Talk to peers about a call that is taking long, and warn or raise when it is time."""
        operation, waited = vigil.operation, vigil.waited
        awaited = operation.awaited()
        if operation.label is not None:
            self._check_still_there(awaited, operation.label)
        self.read_messages(awaited if operation.label is None else set())
        if waited >= vigil.next_question:
            self.ask(awaited)
            vigil.next_question = waited + min(waited, LONGEST_PAUSE_SECONDS)
        is_timeout = _has_passed(self._config.timeout, waited)
        must_warn = _has_passed(self._config.warn_after, waited) and not vigil.has_warned
        if not (is_timeout or must_warn):
            return
        missing = self._missing(awaited) if operation.label is None else awaited
        description = self._describe_wait(operation, waited, missing or awaited)
        if is_timeout:
            raise CollectiveTimeout(description, missing)
        vigil.has_warned = True
        sys.stderr.write(f"hpccoll: {description}\n")
        sys.stderr.flush()

    def _check_still_there(self, peers: set[int], label: str) -> None:
        """Point-to-point has no fingerprints. An earlier look's news leaves a last message time."""
        for peer in peers & self._answers.keys():
            calls = self._answers[peer].calls
            if calls and calls[-1].signature == encode("close"):
                raise MismatchError(
                    f"rank {self._comm.rank} waits in {label} for rank {peer}, "
                    "which has closed the group or exited"
                )

    def ask(self, peers: Iterable[int]) -> None:
        # One open question per peer, so that a rank that never waits does not pile them up.
        for peer in set(peers) - self._unanswered:
            self._unanswered.add(peer)
            self._send(Report(True, self._recent_calls(), frozenset()), peer)

    def tell_all(self) -> None:
        """Leave every peer this rank's calls, for when it will not be there to be asked."""
        for peer in range(self._comm.size):
            if peer != self._comm.rank:
                self._send(Report(False, self._recent_calls(), frozenset()), peer)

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
        while self._receive(MPI.ANY_TAG):
            pass

    def has_sent_all(self) -> bool:
        self._requests = [request for request in self._requests if not request.Test()]
        return not self._requests

    def announce(self, error: BaseException) -> None:
        """Tell all other ranks why this one has stopped, unless one of them has already."""
        if self._was_notified:
            return
        missing = error.missing_ranks if isinstance(error, CollectiveTimeout) else []
        notice = Notice(
            _last_number(self._recent_calls()), type(error).__name__, str(error), missing
        )
        for peer in range(self._comm.size):
            if peer != self._comm.rank:
                self._send(notice, peer)
        self.has_sent_all()

    def _send(self, message: Report | Notice, peer: int) -> None:
        self.has_sent_all()
        self._requests.append(self._comm.isend(message, peer, WATCH_TAG))
        self.sent[peer] += 1

    def _receive(self, tag: int = WATCH_TAG) -> tuple[int, Report | Notice] | None:
        status = MPI.Status()
        handle = self._comm.improbe(MPI.ANY_SOURCE, tag, status)
        if handle is None:
            return None
        self.received += 1
        return status.source, handle.recv()

    def _missing(self, awaited: set[int]) -> frozenset[int]:
        """Follow the waits: a peer that has reached this call is itself held up by others."""
        number = _last_number(self._recent_calls())
        answers = self._answers.items()
        arrived = {peer: report for peer, report in answers if _last_number(report.calls) >= number}
        missing: set[int] = set()
        for peer in awaited:
            missing |= arrived[peer].missing if peer in arrived else {peer}
        return frozenset(missing - arrived.keys() - {self._comm.rank})

    def _describe_wait(self, operation: Operation, waited: float, ranks: Collection[int]) -> str:
        label = operation.label
        if label is None:
            call = self._recent_calls()[-1]
            label = f"call {call.number}, {call}"
        whom = name_ranks(ranks) if ranks else "its GPU"
        return f"rank {self._comm.rank} has waited {waited:.1f} s for {whom} in {label}"

    def _error_from(self, notice: Notice, peer: int) -> HpccollError:
        if notice.kind == MismatchError.__name__:
            return MismatchError(notice.message)
        is_held_up_too = self._comm.rank not in notice.missing
        if notice.kind == CollectiveTimeout.__name__ and is_held_up_too:
            return CollectiveTimeout(notice.message, notice.missing)
        cause = f"{notice.kind}: {notice.message}".removesuffix(": ")
        return GroupBrokenError(f"rank {peer} left call {notice.number} with {cause}")


def _last_number(calls: Sequence[CallRecord]) -> int:
    return calls[-1].number if calls else 0


def _has_passed(limit: float | None, waited: float) -> bool:
    return limit is not None and waited >= limit


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    named = ", ".join(map(str, ordered[:MOST_RANKS_NAMED]))
    if len(ordered) > MOST_RANKS_NAMED:
        named += f" and {len(ordered) - MOST_RANKS_NAMED} more"
    return f"rank {named}" if len(ordered) == 1 else f"ranks {named}"
