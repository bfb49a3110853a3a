"""Turns a slow wait into a diagnosis.

Fingerprints catch a disagreement when a message arrives. But ranks that chose different
algorithms or roots may never send each other one. So a rank that has waited a while asks the
peers that it awaits what they have called.

Shortly before a warning or a timeout is due, one rank calls the roll, and then speaks for all.
"""

import math
import sys
import time
from collections.abc import Callable

from hpccoll.config import CollectiveConfig
from hpccoll.engine import job_end, shutdown, side_channel
from hpccoll.engine.diagnosis import Diagnosis, Stall
from hpccoll.engine.operation import Operation
from hpccoll.engine.reports import EXITING, Purpose, Wait, has_closed
from hpccoll.engine.roster import Identity
from hpccoll.engine.side_channel import SideChannel
from hpccoll.engine.vigil import FIRST_QUESTION_SECONDS, Vigil
from hpccoll.errors import CollectiveTimeout, GroupBrokenError, MismatchError

ROLL_CALL_SECONDS = 1.0
SHORTEST_ROLL_CALL_SECONDS = 0.25
# For each doubling of the rank. Low ranks go first, so that few start a roll call at once.
STAGGER_SECONDS = 0.05
DEFERENCE_SECONDS = 2.5  # that another rank's roll call is given to end
DEATH_SECONDS = 1.0  # a peer's last messages have arrived by then
DEADLOCK_SECONDS = 3.0  # without progress on either side, where one rank is exiting

_collective_stalled_at = -math.inf  # in any group


class Watch:
    def __init__(
        self,
        channel: SideChannel,
        config: CollectiveConfig,
        has_sent_in: Callable[[int, int], bool],
    ) -> None:
        self._channel = channel
        self._roster = channel.roster
        self._config = config
        self._has_sent_in = has_sent_in
        shutdown.note_timeout(limit_of(config.timeout))

    def look(self, vigil: Vigil) -> None:
        """Talk to peers about a call that is taking long, and warn or raise when it is time."""
        global _collective_stalled_at
        stall = self._stall(vigil)
        if vigil.operation.label is None:
            _collective_stalled_at = time.monotonic()
        if vigil.is_waited_for and not stall.is_collective:
            self._check_still_open(vigil.operation, stall)
            self._check_can_finish_at_exit(vigil.operation, stall)
        if vigil.is_waited_for:
            side_channel.publish(self._wait(stall), self._channel)
        try:
            self._channel.read()
        except CollectiveTimeout as relayed:
            raise self._own_timeout(stall, relayed) from None
        vigil.first_look = min(vigil.first_look, time.monotonic())
        if not vigil.is_waited_for:
            return
        if vigil.waited >= FIRST_QUESTION_SECONDS:
            attend_to_other_groups()
        if vigil.is_time_to_ask():
            self._channel.ask(stall.awaited)
            if vigil.waited >= DEATH_SECONDS:
                self._check_alive(stall)
        self._keep_deadlines(vigil, stall)

    def _stall(self, vigil: Vigil) -> Stall:
        operation = vigil.operation
        calls = self._channel.recent_calls()
        is_collective = operation.label in (None, EXITING)
        label = operation.label or f"call {calls[-1].number}, {calls[-1]}"
        return Stall(label, operation.awaited(), calls, is_collective, vigil.waited)

    def _wait(self, stall: Stall) -> Wait:
        roster = self._roster
        culprits: set[Identity] = set()
        waiting = {roster.rank}
        for peer in stall.awaited:
            if wait := self._channel.wait_of(peer):
                culprits |= wait.culprits
                waiting.add(peer)
        culprits |= roster.identities_of(stall.awaited)
        culprits -= roster.identities_of(waiting)
        awaited = roster.identities_of(stall.awaited)
        return Wait(
            stall.label,
            awaited,
            frozenset(culprits),
            self._config.warn_after,
            stall.waited,
            is_exiting=shutdown.is_winding_down,
        )

    def _own_timeout(self, stall: Stall, relayed: CollectiveTimeout) -> CollectiveTimeout:
        """Another rank has timed out first, but messages can be held up by different ranks."""
        silent = {peer for peer in stall.awaited if self._channel.wait_of(peer) is None}
        is_own = silent and silent.isdisjoint(relayed.missing_ranks) and not stall.is_collective
        if not is_own or stall.waited < side_channel.ANSWER_SECONDS:
            return relayed
        error = CollectiveTimeout(
            f"rank {self._roster.rank} has waited {stall.waited:.1f} s for "
            f"{self._roster.locate(silent)} in {stall.label}, and {relayed}",
            silent,
        )
        error._is_relayed = True
        return error

    def _check_still_open(self, operation: Operation, stall: Stall) -> None:
        """Point-to-point has no fingerprints. An earlier look's news leaves a last message time."""
        if operation.can_be_dropped and shutdown.is_winding_down:
            return
        for peer in stall.awaited & self._channel.reports.keys():
            report = self._channel.reports[peer]
            if has_closed(report.calls):
                cause = f", after {report.exception}" if report.exception else ""
                raise departure(
                    f"rank {self._roster.rank} waits in {stall.label} for rank {peer}, "
                    f"which has closed the group or exited{cause}"
                )

    def _check_can_finish_at_exit(self, operation: Operation, stall: Stall) -> None:
        """A message keeps its group open, so a peer that never takes it would wait for ever."""
        if not shutdown.is_winding_down or operation.can_be_dropped:
            return
        # A collective that is unfinished here may yet let the peer go on.
        if min(stall.waited, time.monotonic() - _collective_stalled_at) < DEADLOCK_SECONDS:
            return
        roster = self._roster
        for peer in stall.awaited:
            wait = self._channel.wait_of(peer)
            if wait is None or wait.waited < DEADLOCK_SECONDS:
                continue
            if wait.is_exiting or roster.rank in roster.ranks_of(wait.awaited | wait.culprits):
                raise departure(
                    f"rank {roster.rank} has exited with {stall.label} unfinished, "
                    f"and rank {peer} waits in {wait.label} instead"
                )

    def _check_alive(self, stall: Stall) -> None:
        """Not every launcher ends a job that has lost a process."""
        if dead := set(filter(self._roster.has_died, stall.awaited)):
            raise GroupBrokenError(
                f"rank {self._roster.rank} waits in {stall.label} for "
                f"{self._roster.locate(dead)}, whose process has ended"
            )

    def _keep_deadlines(self, vigil: Vigil, stall: Stall) -> None:
        vigil.has_warned |= self._channel.warning_at > vigil.first_look
        timeout = limit_of(None if stall.label == EXITING else self._config.timeout)
        if job_end.is_aborting:
            timeout = min(timeout, job_end.COLLECTIVE_SECONDS)
        if stall.label == EXITING and self._config.warn_after is not None:
            shutdown.leave_warning_to_group()
        warn_after = limit_of(None if vigil.has_warned else self._config.warn_after)
        if not self._has_called_roll(vigil, min(warn_after, timeout)):
            return
        assert vigil.roll_call_at is not None
        reports = self._channel.heard_since(vigil.roll_call_at)
        diagnosis = Diagnosis(self._roster, stall, reports, self._has_sent_in)
        if vigil.waited >= timeout and warn_after >= timeout:
            raise CollectiveTimeout(diagnosis.describe(), diagnosis.missing)
        if not diagnosis.is_for_another_group_to_report(warn_after):
            warn(diagnosis.describe())
        self._channel.tell(Purpose.WARNED, diagnosis.speaks_for())
        vigil.has_warned, vigil.roll_call_at = True, None

    def _has_called_roll(self, vigil: Vigil, limit: float) -> bool:
        """Take the next step towards speaking at `limit`, and return whether it is time to."""
        channel, now = self._channel, time.monotonic()

        def defers_to(roll_call_at: float) -> bool:
            is_current = roll_call_at > max(vigil.first_look, now - DEFERENCE_SECONDS)
            return is_current and vigil.waited < limit + DEFERENCE_SECONDS

        lead = min(ROLL_CALL_SECONDS, limit / 2)
        start = limit - lead + STAGGER_SECONDS * self._roster.rank.bit_length()
        if vigil.waited < start:
            vigil.roll_call_at = None
        elif vigil.roll_call_at is None:
            if not defers_to(channel.roll_call_at):
                vigil.roll_call_at = now
                channel.tell(Purpose.ROLL_CALL, self._roster.peers)
        elif defers_to(channel.senior_roll_call_at):
            vigil.roll_call_at = None
        else:
            has_listened = now - vigil.roll_call_at >= max(lead, SHORTEST_ROLL_CALL_SECONDS)
            return has_listened and vigil.waited >= limit
        return False


def attend_to_other_groups() -> None:
    """Their ranks may be waiting for this one, and want to know what is keeping it."""
    side_channel.answer_everywhere()
    shutdown.advance_if_allowed()
    shutdown.advance_interrupted_calls()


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
