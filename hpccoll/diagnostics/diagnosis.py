"""Works out from a status query which ranks a wait is really for, and puts that into words."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from hpccoll.diagnostics.fingerprints import CALLS_SHOWN, CallRecord
from hpccoll.diagnostics.out_of_band import EXITING, Report, Wait, last_number
from hpccoll.diagnostics.peer_table import PeerTable, locate_in_world, name_ranks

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
