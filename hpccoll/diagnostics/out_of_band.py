"""A group's out-of-band messages: questions about its ranks' calls, and news of its failure.

A rank answers whenever it has waited a while, in this group or in any other.
"""

import itertools
import math
import os
import socket
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from hpccoll.diagnostics.fingerprints import CallRecord, encode, find_mismatch
from hpccoll.errors import CollectiveTimeout, GroupBrokenError, HpccollError, MismatchError
from hpccoll.native.layout import WATCH_TAG
from hpccoll.native.mpi import poll

MOST_RANKS_NAMED = 16
MOST_HOSTS_NAMED = 8


class Identity(NamedTuple):
    """Names a process in the same way in all of its groups."""

    world_rank: int
    host: str
    pid: int = 0
    pid_scope: object = None  # equal where a pid means the same process; None if unknown


def identify(world_rank: int) -> Identity:
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            scope = (boot.read(), os.stat("/proc/self/ns/pid").st_ino)
    except OSError:
        scope = None
    return Identity(world_rank, socket.gethostname(), os.getpid(), scope)


class PeerTable:
    def __init__(self, members: Sequence[Identity], rank: int) -> None:
        self.members = members
        self.rank = rank
        self.peers = frozenset(range(len(members))) - {rank}
        self._rank_of = {member: index for index, member in enumerate(members)}

    def ranks_of(self, identities: Iterable[Identity]) -> set[int]:
        """Leave out those that are not members."""
        return {self._rank_of[each] for each in identities if each in self._rank_of}

    def identities_of(self, ranks: Iterable[int]) -> frozenset[Identity]:
        return frozenset(self.members[rank] for rank in ranks)

    def locate(self, ranks: Iterable[int]) -> str:
        """Return, for example, "ranks 2, 3 (world ranks 6, 7) on n2"."""
        phrases = []
        for host, neighbours in _by_host((self.members[rank], rank) for rank in ranks).items():
            world_ranks = [self.members[rank].world_rank for rank in neighbours]
            alias = "" if world_ranks == neighbours else f" (world {name_ranks(world_ranks)})"
            phrases.append(f"{name_ranks(neighbours)}{alias} on {host}")
        return _join_hosts(phrases)

    def has_died(self, rank: int) -> bool:
        """Only a death on this machine can be seen."""
        own, peer = self.members[self.rank], self.members[rank]
        if own.pid_scope is None or (own.pid_scope, own.host) != (peer.pid_scope, peer.host):
            return False
        return not os.path.exists(f"/proc/{peer.pid}") and os.path.exists(f"/proc/{own.pid}")


def locate_in_world(identities: Iterable[Identity]) -> str:
    hosts = _by_host((each, each.world_rank) for each in identities)
    return _join_hosts([f"world {name_ranks(ranks)} on {host}" for host, ranks in hosts.items()])


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    named = ", ".join(map(str, ordered[:MOST_RANKS_NAMED]))
    if len(ordered) > MOST_RANKS_NAMED:
        named += f" and {len(ordered) - MOST_RANKS_NAMED} more"
    return f"rank {named}" if len(ordered) == 1 else f"ranks {named}"


def _by_host(numbered: Iterable[tuple[Identity, int]]) -> dict[str, list[int]]:
    hosts = defaultdict(list)
    for identity, number in sorted(numbered, key=lambda pair: pair[1]):
        hosts[identity.host].append(number)
    return hosts


def _join_hosts(phrases: Sequence[str]) -> str:
    unnamed = len(phrases) - MOST_HOSTS_NAMED
    rest = [f"others on {unnamed} more host(s)"] if unnamed > 0 else []
    return "; ".join([*phrases[:MOST_HOSTS_NAMED], *rest])


CREATING = "the creation of a group"
EXITING = "its exit"

# A waiting rank looks at its messages far more often than this. One that does not has moved on.
ANSWER_SECONDS = 0.5

_open: weakref.WeakValueDictionary[int, "OutOfBandChannel"] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


class Wait(NamedTuple):
    """What a process is waiting in, in whichever of its groups."""

    label: str
    awaited: frozenset[Identity] = frozenset()
    culprits: frozenset[Identity] = frozenset()  # where those waits lead, as far as it has heard
    warn_after: float | None = None
    waited: float = 0.0
    is_exiting: bool = False  # so it will start no more calls


class Purpose(Enum):
    ANSWER = auto()
    QUESTION = auto()
    STATUS_QUERY = auto()  # a question to all, by a rank that is about to warn or time out
    WARNED = auto()  # the sender has dealt with the warning, so nobody else need


class Report(NamedTuple):
    purpose: Purpose
    calls: Sequence[CallRecord]
    wait: Wait | None
    waits_here: bool  # in the group that the report travels in
    exception: str | None  # by which the sender left the group


class Notice(NamedTuple):
    """Tells every rank that the group has broken."""

    number: int
    kind: str
    message: str
    missing: Sequence[int]
    is_departure: bool
    closed_at: int | None


def last_number(calls: Sequence[CallRecord]) -> int:
    return calls[-1].number if calls else 0


def has_closed(calls: Sequence[CallRecord]) -> bool:
    return bool(calls) and calls[-1].signature == encode("close")


def before_close(calls: Sequence[CallRecord]) -> Sequence[CallRecord]:
    return calls[:-1] if has_closed(calls) else calls


class _OwnWait(NamedTuple):
    wait: Wait | None = None
    serial: int | None = None  # of the channel of the group that it is in
    expiry: float = -math.inf


_own = _OwnWait()


def publish(wait: Wait, channel: "OutOfBandChannel | None") -> None:
    """Say what this process is waiting in, for as long as it keeps saying so."""
    global _own
    serial = None if channel is None else channel.serial
    _own = _OwnWait(wait, serial, time.monotonic() + ANSWER_SECONDS)


def is_from_peer(error: BaseException) -> bool:
    return isinstance(error, HpccollError) and error._is_from_peer


def open_channels() -> list["OutOfBandChannel"]:
    """The oldest comes first."""
    return [channel for reference in _open.valuerefs() if (channel := reference())]


def answer_everywhere() -> None:
    for channel in open_channels():
        channel.answer()


class OutOfBandChannel:
    def __init__(
        self,
        comm: MPI.Intracomm,
        peer_table: PeerTable,
        recent_calls: Callable[[], list[CallRecord]],
    ) -> None:
        self.peer_table = peer_table
        self.recent_calls = recent_calls
        self.serial = next(_serial_numbers)
        self.sent = np.zeros(comm.size, np.int64)
        self.received = 0
        self.exception: str | None = None
        self.reports: dict[int, Report] = {}  # the latest from each peer
        self.heard_at: dict[int, float] = {}
        # When each of these was last heard of. A senior has a lower rank than this one.
        self.status_query_at = self.senior_status_query_at = self.warning_at = -math.inf
        self._comm = comm
        self._requests: list[MPI.Request] = []
        self._asked_at: dict[int, float] = {}  # for the questions that are still open
        self._failure: HpccollError | None = None
        self._was_notified = False
        self._lock = threading.RLock()  # a thread that waits in another group answers here too
        _open[self.serial] = self

    def retire(self) -> None:
        """From now on, only the group's own waits use the channel."""
        with self._lock:
            _open.pop(self.serial, None)

    def ask_if_open(self, peers: Iterable[int]) -> None:
        """Ask for a wait that is not this group's, which may be closed at any moment."""
        with self._lock:
            if self.serial in _open:
                self.ask(peers)

    def ask(self, peers: Iterable[int]) -> None:
        # One open question per peer, so that a rank that never waits does not pile them up.
        self.tell(Purpose.QUESTION, set(peers) - self._asked_at.keys())

    def tell(self, purpose: Purpose, peers: Iterable[int]) -> None:
        now, own = time.monotonic(), _own
        wait = own.wait if now < own.expiry else None
        with self._lock:
            report = Report(
                purpose, self.recent_calls(), wait, own.serial == self.serial, self.exception
            )
            self._send(report, peers := list(peers))
            if purpose in (Purpose.QUESTION, Purpose.STATUS_QUERY):
                self._asked_at = dict.fromkeys(peers, now) | self._asked_at

    def wait_of(self, peer: int) -> Wait | None:
        """Return what `peer` last said it was waiting in, unless it has since fallen silent."""
        now = time.monotonic()
        is_silent = now - self._asked_at.get(peer, now) > ANSWER_SECONDS
        return None if is_silent or peer not in self.reports else self.reports[peer].wait

    def heard_since(self, moment: float) -> dict[int, Report]:
        with self._lock:
            return {peer: self.reports[peer] for peer, at in self.heard_at.items() if at > moment}

    def answer(self) -> None:
        """Read messages for a wait in another group. A failure keeps until this one's next."""
        with self._lock:
            if self.serial in _open:
                self._read_messages()

    def read(self) -> None:
        """Answer questions, and raise if a message has shown that the group is broken."""
        with self._lock:
            self._read_messages()
        if self._failure is not None:
            raise self._failure

    def discard_messages(self) -> None:
        """The envelopes of point-to-point messages that were never received go too."""
        status = MPI.Status()
        while handle := self._comm.improbe(MPI.ANY_SOURCE, MPI.ANY_TAG, status):
            handle.Recv(bytearray(status.count))
            self.received += 1

    def has_sent_all(self) -> bool:
        self._requests = [request for request in self._requests if not request.Test()]
        return not self._requests

    def announce(self, error: BaseException) -> None:
        """Tell all other ranks why this one has stopped, unless one of them has already."""
        if isinstance(error, MismatchError) and error._peer_to_ask is not None:
            self._complete(error, error._peer_to_ask)
        self.retire()
        if self._was_notified:
            return
        missing = error.missing_ranks if isinstance(error, CollectiveTimeout) else []
        number = last_number(self.recent_calls())
        is_departure, closed_at = True, None  # by the program's own exception, such as SystemExit
        if isinstance(error, MismatchError | CollectiveTimeout):
            is_departure, closed_at = error._is_departure, error._closed_at
        notice = Notice(number, type(error).__name__, str(error), missing, is_departure, closed_at)
        self._send(notice, self.peer_table.peers)

    def _complete(self, error: MismatchError, peer: int) -> None:
        """Put the peer's own account of its call in the message, if it answers soon."""

        def has_answer() -> bool:
            self.answer()
            return self._failure is not None

        self.ask([peer])
        if poll(has_answer, ANSWER_SECONDS) and isinstance(self._failure, MismatchError):
            error.args = self._failure.args

    def _read_messages(self) -> None:
        while not self._was_notified and (received := self._receive()):
            peer, message = received
            if isinstance(message, Notice):
                self._was_notified = True
                self._failure = self._failure or self._error_from(message, peer)
            else:
                self._take(message, peer)

    def _take(self, report: Report, peer: int) -> None:
        rank = self.peer_table.rank
        self._failure = self._failure or self._compare(report, peer)
        self.reports[peer] = report
        self.heard_at[peer] = now = time.monotonic()
        if report.purpose is Purpose.ANSWER:
            self._asked_at.pop(peer, None)
        elif report.purpose is Purpose.WARNED:
            self.warning_at = now
        else:
            self.tell(Purpose.ANSWER, [peer])
        if report.purpose is Purpose.STATUS_QUERY:
            self.status_query_at = now
            if peer < rank:
                self.senior_status_query_at = now

    def _compare(self, report: Report, peer: int) -> MismatchError | None:
        rank, ours, theirs = self.peer_table.rank, self.recent_calls(), report.calls
        mismatch = find_mismatch(rank, ours, peer, theirs)
        closes = [last_number(calls) for calls in (ours, theirs) if has_closed(calls)]
        latest = max(last_number(ours), last_number(theirs))
        if mismatch is None and closes and min(closes) < latest:  # too long ago to be remembered
            mismatch = MismatchError(
                f"ranks {rank} and {peer} disagree about call {min(closes)}: "
                f"one called close(), and the other has gone on to call {latest}"
            )
        if mismatch is None:
            return None
        if report.exception is not None:
            mismatch = MismatchError(f"{mismatch}\n  rank {peer} left after {report.exception}")
        if closes and not find_mismatch(rank, before_close(ours), peer, before_close(theirs)):
            self._mark_departure(mismatch, min(closes))
        return mismatch

    def _mark_departure(self, error: HpccollError, closed_at: int | None) -> None:
        """The ranks that went on report it, so that the one that left keeps its exit status."""
        error._is_departure, error._closed_at = True, closed_at
        if closed_at is not None:
            error._is_from_peer = last_number(before_close(self.recent_calls())) < closed_at

    def _send(self, message: Report | Notice, peers: Iterable[int]) -> None:
        for peer in peers:
            self._requests.append(self._comm.isend(message, peer, WATCH_TAG))
            self.sent[peer] += 1
        self.has_sent_all()

    def _receive(self) -> tuple[int, Report | Notice] | None:
        status = MPI.Status()
        handle = self._comm.improbe(MPI.ANY_SOURCE, WATCH_TAG, status)
        if handle is None:
            return None
        self.received += 1
        return status.source, handle.recv()

    def _error_from(self, notice: Notice, peer: int) -> HpccollError:
        is_held_up_too = self.peer_table.rank not in notice.missing
        error: HpccollError
        if notice.kind == MismatchError.__name__:
            error = MismatchError(notice.message)
        elif notice.kind == CollectiveTimeout.__name__ and is_held_up_too:
            error = CollectiveTimeout(notice.message, notice.missing)
        else:
            cause = f"{notice.kind}: {notice.message}".removesuffix(": ")
            error = GroupBrokenError(f"rank {peer} left call {notice.number} with {cause}")
        error._is_from_peer = True
        if notice.is_departure:
            self._mark_departure(error, notice.closed_at)
        return error
