"""Turns a slow wait into a diagnosis.

Fingerprints catch a disagreement when a message arrives. But ranks that chose different
algorithms or roots may never send each other one. So a rank that has waited a while asks the
peers that it awaits what they have called.

Shortly before a warning or a timeout is due, one rank queries all ranks, and then speaks for all.
"""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from hpccoll.config import CollectiveConfig
from hpccoll.diagnostics import exit_state, out_of_band
from hpccoll.diagnostics.fingerprints import CALLS_SHOWN, CallRecord
from hpccoll.diagnostics.out_of_band import (
    EXITING,
    Identity,
    OutOfBandChannel,
    PeerTable,
    Purpose,
    Report,
    Wait,
    has_closed,
    last_number,
    locate_in_world,
    name_ranks,
)
from hpccoll.errors import CollectiveTimeout, GroupBrokenError, MismatchError

# A rank can finish these, and go back to its program, before all the others have arrived.
ONE_WAY_CALLS = ("reduce(", "broadcast", "gather", "scatter", "scan", "exclusive_scan")
MOST_WAITS_SHOWN = 8


class Stall(NamedTuple):
    """A wait that is taking long, as its own rank sees it."""

    label: str
    awaited: set[int]
    calls: Sequence[CallRecord]
    is_collective: bool  # and then it is the last of `calls`
    waited: float


class Diagnosis:
    """Sorts the ranks that hold a wait up.

    Attributes:
        absent: They have not arrived, and are not waiting in hpccoll.
        detained: They have not arrived, since they are waiting for something else.
        stopped: They have arrived, but are not doing their part.
        fellows: The ranks that have waited about as long, for whatever reason.
        absent_elsewhere: They hold up a fellow, but not this rank.
    """

    def __init__(
        self,
        peer_table: PeerTable,
        stall: Stall,
        reports: Mapping[int, Report],
        has_sent_in: Callable[[int, int], bool],
    ) -> None:
        """`has_sent_in(peer, number)` may know of a peer's arrival without a word from it."""
        self._peer_table = peer_table
        self._stall = stall
        self._reports = reports
        self._waits = {peer: report.wait for peer, report in reports.items() if report.wait}

        blockers = self._blockers()
        late = set(peer_table.peers if self._needs_everyone() else blockers)
        if stall.is_collective:
            number = last_number(stall.calls)
            late -= {peer for peer in reports if last_number(reports[peer].calls) >= number}
            late -= {peer for peer in late if has_sent_in(peer, number)}
        self.absent = late - self._waits.keys()
        self.detained = (late & self._waits.keys()) - self._held_up_by(self.absent)
        self.stopped = set() if late else blockers - self._waits.keys()

        is_here = {peer for peer in self._waits if reports[peer].waits_here}
        self.fellows = {peer for peer in is_here if self._waits[peer].waited >= stall.waited / 2}
        fellows_blockers = _closure(self.fellows, self._awaited_by) - {peer_table.rank}
        self.absent_elsewhere = fellows_blockers - self._waits.keys() - self.missing

    @property
    def missing(self) -> set[int]:
        return self.absent | self.detained | self.stopped

    def speaks_for(self) -> set[int]:
        """Return the waiting ranks that would have nothing to add to `describe`."""
        return (self.fellows | self._held_up_by(self.missing)) & self._waits.keys()

    def is_for_another_group_to_report(self, warn_after: float) -> bool:
        """One absent rank may stall hundreds of groups. Those that it belongs to speak for all."""

        def will_warn(wait: Wait) -> bool:
            is_in_time = wait.warn_after is not None and wait.warn_after <= warn_after
            return bool(wait.culprits) and is_in_time

        elsewhere = [peer for peer in self.detained if not self._reports[peer].waits_here]
        is_only_detained = bool(elsewhere) and self.missing | self.absent_elsewhere == self.detained
        return is_only_detained and all(will_warn(self._waits[peer]) for peer in elsewhere)

    def describe(self) -> str:
        peer_table, stall = self._peer_table, self._stall
        ranks = self.missing or stall.awaited
        whom = name_ranks(ranks) if ranks else "its GPU"
        lines = [
            f"rank {peer_table.rank} has waited {stall.waited:.1f} s for {whom} in {stall.label}"
        ]
        if self.absent:
            lines.append(f"  absent, and not waiting in hpccoll: {peer_table.locate(self.absent)}")
        if self.stopped:
            lines.append(f"  in the call, but not advancing it: {peer_table.locate(self.stopped)}")
        lines += self._describe_detained()
        if self.absent_elsewhere:
            lines.append(f"  other ranks wait for: {peer_table.locate(self.absent_elsewhere)}")
        if stall.label == EXITING:
            lines.append("  this is harmless if they have work of their own to finish")
        if stall.calls:
            lines.append(f"  the last calls of rank {peer_table.rank}:")
        lines += [f"    call {call.number}: {call}" for call in stall.calls[-CALLS_SHOWN:]]
        return "\n".join(lines)

    def _describe_detained(self) -> list[str]:
        ranks_by_wait = defaultdict(list)
        for peer in sorted(self.detained):
            wait = self._waits[peer]
            where = "" if self._reports[peer].waits_here else " outside this group"
            causes = wait.culprits or wait.awaited
            cause = f", for {locate_in_world(causes)}" if causes else ""
            ranks_by_wait[f"waiting{where} in {wait.label}{cause}"].append(peer)
        lines = [
            f"  {wait}: {self._peer_table.locate(ranks)}" for wait, ranks in ranks_by_wait.items()
        ]
        return lines[:MOST_WAITS_SHOWN]

    def _needs_everyone(self) -> bool:
        """Return whether a silent rank cannot simply have finished the call."""
        if not self._stall.is_collective or str(self._stall.calls[-1]).startswith(ONE_WAY_CALLS):
            return False
        number = last_number(self._stall.calls)
        return all(last_number(report.calls) <= number for report in self._reports.values())

    def _blockers(self) -> set[int]:
        """Return the ranks that this one is waiting for, and those that they are, and so on."""
        first = set(self._stall.awaited)
        if self._stall.is_collective:
            for peer, wait in self._waits.items():
                if self._reports[peer].waits_here and wait.label == self._stall.label:
                    first |= self._awaited_by(peer)
        return _closure(first, self._awaited_by) - {self._peer_table.rank}

    def _held_up_by(self, ranks: set[int]) -> set[int]:
        waiters = defaultdict(list)
        for peer in self._waits:
            for awaited in self._awaited_by(peer):
                waiters[awaited].append(peer)
        return _closure(ranks, waiters.__getitem__)

    def _awaited_by(self, peer: int) -> set[int]:
        wait = self._waits.get(peer)
        return self._peer_table.ranks_of(wait.awaited | wait.culprits) if wait else set()


def _closure(first: set[int], following: Callable[[int], Iterable[int]]) -> set[int]:
    reached, frontier = set(first), first
    while frontier:
        frontier = {after for rank in frontier for after in following(rank)} - reached
        reached |= frontier
    return reached


FIRST_QUESTION_SECONDS = 0.2
LONGEST_PAUSE_SECONDS = 2.0  # between questions, which start often and back off
LOOK_EVERY_SECONDS = 0.04
LONGEST_GAP_SECONDS = 1.0

STATUS_QUERY_SECONDS = 1.0
SHORTEST_STATUS_QUERY_SECONDS = 0.25
# For each doubling of the rank. Low ranks go first, so that few start a status query at once.
STAGGER_SECONDS = 0.05
DEFERENCE_SECONDS = 2.5  # that another rank's status query is given to end
DEATH_SECONDS = 1.0  # a peer's last messages have arrived by then
DEADLOCK_SECONDS = 3.0  # without progress on either side, where one rank is exiting

_collective_stalled_at = -math.inf  # in any group


class Watched(Protocol):
    """What the watchdog needs to know of an `Operation`."""

    label: str | None

    @property
    def can_be_dropped(self) -> bool: ...

    def progress(self) -> int: ...

    def awaited(self) -> set[int]: ...


class WaitTimer:
    """How long an operation has been waited for since it last got further."""

    def __init__(self, operation: Watched) -> None:
        self.operation = operation
        self.is_waited_for = False
        self._last_look = time.monotonic()
        self._restart()

    def _restart(self) -> None:
        self.waited = 0.0
        self.has_warned = False
        self.status_query_at: float | None = None
        self.first_look = math.inf  # what was heard before may be about an earlier wait
        self._next_question = FIRST_QUESTION_SECONDS
        self._progress = self.operation.progress()

    def is_due(self, is_waited_for: bool) -> bool:
        """Add up the time, and return whether the watchdog should take a look."""
        now = time.monotonic()
        if now - self._last_look < LOOK_EVERY_SECONDS:
            return False
        if self.operation.progress() != self._progress:
            self._restart()
        elif is_waited_for:
            # A long gap is time that the program spent computing, not waiting.
            self.waited += min(now - self._last_look, LONGEST_GAP_SECONDS)
        self.is_waited_for = is_waited_for
        self._last_look = now
        return True

    def is_time_to_ask(self) -> bool:
        if self.waited < self._next_question:
            return False
        self._next_question = self.waited + min(self.waited, LONGEST_PAUSE_SECONDS)
        return True


class Watchdog:
    def __init__(
        self,
        channel: OutOfBandChannel,
        config: CollectiveConfig,
        has_sent_in: Callable[[int, int], bool],
    ) -> None:
        self._channel = channel
        self._peer_table = channel.peer_table
        self._config = config
        self._has_sent_in = has_sent_in
        exit_state.longest_timeout = max(exit_state.longest_timeout, limit_of(config.timeout))

    def look(self, timer: WaitTimer) -> None:
        """Talk to peers about a call that is taking long, and warn or raise when it is time."""
        global _collective_stalled_at
        stall = self._stall(timer)
        if timer.operation.label is None:
            _collective_stalled_at = time.monotonic()
        if timer.is_waited_for and not stall.is_collective:
            self._check_still_open(timer.operation, stall)
            self._check_can_finish_at_exit(timer.operation, stall)
        if timer.is_waited_for:
            out_of_band.publish(self._wait(stall), self._channel)
        try:
            self._channel.read()
        except CollectiveTimeout as forwarded:
            raise self._own_timeout(stall, forwarded) from None
        timer.first_look = min(timer.first_look, time.monotonic())
        if not timer.is_waited_for:
            return
        if timer.waited >= FIRST_QUESTION_SECONDS:
            attend_to_other_groups()
        if timer.is_time_to_ask():
            self._channel.ask(stall.awaited)
            if timer.waited >= DEATH_SECONDS:
                self._check_alive(stall)
        self._keep_deadlines(timer, stall)

    def _stall(self, timer: WaitTimer) -> Stall:
        operation = timer.operation
        calls = self._channel.recent_calls()
        is_collective = operation.label in (None, EXITING)
        label = operation.label or f"call {calls[-1].number}, {calls[-1]}"
        return Stall(label, operation.awaited(), calls, is_collective, timer.waited)

    def _wait(self, stall: Stall) -> Wait:
        peer_table = self._peer_table
        culprits: set[Identity] = set()
        waiting = {peer_table.rank}
        for peer in stall.awaited:
            if wait := self._channel.wait_of(peer):
                culprits |= wait.culprits
                waiting.add(peer)
        culprits |= peer_table.identities_of(stall.awaited)
        culprits -= peer_table.identities_of(waiting)
        awaited = peer_table.identities_of(stall.awaited)
        return Wait(
            stall.label,
            awaited,
            frozenset(culprits),
            self._config.warn_after,
            stall.waited,
            is_exiting=exit_state.is_winding_down,
        )

    def _own_timeout(self, stall: Stall, forwarded: CollectiveTimeout) -> CollectiveTimeout:
        """Another rank has timed out first, but messages can be held up by different ranks."""
        silent = {peer for peer in stall.awaited if self._channel.wait_of(peer) is None}
        is_own = silent and silent.isdisjoint(forwarded.missing_ranks) and not stall.is_collective
        if not is_own or stall.waited < out_of_band.ANSWER_SECONDS:
            return forwarded
        error = CollectiveTimeout(
            f"rank {self._peer_table.rank} has waited {stall.waited:.1f} s for "
            f"{self._peer_table.locate(silent)} in {stall.label}, and {forwarded}",
            silent,
        )
        error._is_from_peer = True
        return error

    def _check_still_open(self, operation: Watched, stall: Stall) -> None:
        """Point-to-point has no fingerprints. An earlier look's news leaves a last message time."""
        if operation.can_be_dropped and exit_state.is_winding_down:
            return
        for peer in stall.awaited & self._channel.reports.keys():
            report = self._channel.reports[peer]
            if has_closed(report.calls):
                cause = f", after {report.exception}" if report.exception else ""
                raise departure(
                    f"rank {self._peer_table.rank} waits in {stall.label} for rank {peer}, "
                    f"which has closed the group or exited{cause}"
                )

    def _check_can_finish_at_exit(self, operation: Watched, stall: Stall) -> None:
        """A message keeps its group open, so a peer that never takes it would wait for ever."""
        if not exit_state.is_winding_down or operation.can_be_dropped:
            return
        # A collective that is unfinished here may yet let the peer go on.
        if min(stall.waited, time.monotonic() - _collective_stalled_at) < DEADLOCK_SECONDS:
            return
        peer_table = self._peer_table
        for peer in stall.awaited:
            wait = self._channel.wait_of(peer)
            if wait is None or wait.waited < DEADLOCK_SECONDS:
                continue
            if wait.is_exiting or peer_table.rank in peer_table.ranks_of(
                wait.awaited | wait.culprits
            ):
                raise departure(
                    f"rank {peer_table.rank} has exited with {stall.label} unfinished, "
                    f"and rank {peer} waits in {wait.label} instead"
                )

    def _check_alive(self, stall: Stall) -> None:
        """Not every launcher ends a job that has lost a process."""
        if dead := set(filter(self._peer_table.has_died, stall.awaited)):
            raise GroupBrokenError(
                f"rank {self._peer_table.rank} waits in {stall.label} for "
                f"{self._peer_table.locate(dead)}, whose process has ended"
            )

    def _keep_deadlines(self, timer: WaitTimer, stall: Stall) -> None:
        timer.has_warned |= self._channel.warning_at > timer.first_look
        timeout = limit_of(None if stall.label == EXITING else self._config.timeout)
        timeout = min(timeout, exit_state.longest_wait)
        if stall.label == EXITING and self._config.warn_after is not None:
            exit_state.exit_watched_at = time.monotonic()
        warn_after = limit_of(None if timer.has_warned else self._config.warn_after)
        if not self._has_queried_all(timer, min(warn_after, timeout)):
            return
        assert timer.status_query_at is not None
        reports = self._channel.heard_since(timer.status_query_at)
        diagnosis = Diagnosis(self._peer_table, stall, reports, self._has_sent_in)
        if timer.waited >= timeout and warn_after >= timeout:
            raise CollectiveTimeout(diagnosis.describe(), diagnosis.missing)
        if not diagnosis.is_for_another_group_to_report(warn_after):
            warn(diagnosis.describe())
        self._channel.tell(Purpose.WARNED, diagnosis.speaks_for())
        timer.has_warned, timer.status_query_at = True, None

    def _has_queried_all(self, timer: WaitTimer, limit: float) -> bool:
        """Take the next step towards speaking at `limit`, and return whether it is time to."""
        channel, now = self._channel, time.monotonic()

        def defers_to(status_query_at: float) -> bool:
            is_current = status_query_at > max(timer.first_look, now - DEFERENCE_SECONDS)
            return is_current and timer.waited < limit + DEFERENCE_SECONDS

        lead = min(STATUS_QUERY_SECONDS, limit / 2)
        start = limit - lead + STAGGER_SECONDS * self._peer_table.rank.bit_length()
        if timer.waited < start:
            timer.status_query_at = None
        elif timer.status_query_at is None:
            if not defers_to(channel.status_query_at):
                timer.status_query_at = now
                channel.tell(Purpose.STATUS_QUERY, self._peer_table.peers)
        elif defers_to(channel.senior_status_query_at):
            timer.status_query_at = None
        else:
            has_listened = now - timer.status_query_at >= max(lead, SHORTEST_STATUS_QUERY_SECONDS)
            return has_listened and timer.waited >= limit
        return False


def attend_to_other_groups() -> None:
    """Their ranks may be waiting for this one, and want to know what is keeping it."""
    out_of_band.answer_everywhere()
    for chore in exit_state.chores:
        chore()


def departure(message: str) -> MismatchError:
    """Return the error of a rank that waits for one that has left."""
    error = MismatchError(message)
    error._is_departure = True
    return error


def warn(message: str) -> None:
    sys.stderr.write(f"hpccoll: {message}\n")  # in one piece, which launchers do not interleave
    sys.stderr.flush()


def limit_of(seconds: float | None) -> float:
    return math.inf if seconds is None else seconds
