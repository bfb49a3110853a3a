"""A trace in memory. Times are in nanoseconds, and ranks are world ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from hpccoll.schedules.collectives import COLLECTIVES

SEND, RECEIVE = "send", "recv"
NANOSECONDS_PER_SECOND = 1_000_000_000
MOST_RANGES = 8

# No rank finishes one of these before all have begun it.
_SYNCHRONISING = {
    *(name for name, collective in COLLECTIVES.items() if collective.synchronises),
    *("all_reduce_many", "barrier", "split", "empty", "plan", "all_gather_object"),
}


class TraceError(Exception):
    """The files cannot be used."""


class Group(NamedTuple):
    created: int
    members: list[int | None]  # None stands for a process of another world


@dataclass(slots=True)
class Call:
    """One rank's part in a collective, or one end of a message."""

    rank: int
    group: int
    name: str
    number: int  # a message's counts those of its direction, peer and tag
    details: dict[str, Any]
    nbytes: int
    begin: int
    end: int | None = None

    @property
    def is_message(self) -> bool:
        return self.name in (SEND, RECEIVE)

    @property
    def synchronises(self) -> bool:
        return self.name in _SYNCHRONISING

    @property
    def last_seen(self) -> int:
        return self.begin if self.end is None else self.end


@dataclass
class Process:
    path: Path
    rank: int
    size: int
    host: str
    pid: int
    clock: str
    epoch: int  # added to a time of its clock, gives the time since 1970
    lifetime: tuple[int, int] = (0, 0)  # of the first and last records, since 1970
    groups: dict[int, Group] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    is_cut_short: bool = False


class Run:
    """The processes of one job."""

    def __init__(self, processes: Iterable[Process]) -> None:
        self.processes = sorted(processes, key=lambda process: process.rank)
        self.started = min(process.lifetime[0] for process in self.processes)
        self.size = self.processes[0].size
        self.hosts = {process.rank: process.host for process in self.processes}
        self.members: dict[int, list[int | None]] = {}
        creations = [
            (group.created + process.epoch, identity, group.members)
            for process in self.processes
            for identity, group in process.groups.items()
        ]
        for _, identity, members in sorted(creations, key=lambda creation: creation[0]):
            self.members.setdefault(identity, members)
        self.group_names = {
            identity: f"group {index} ({name_ranks(rank for rank in members if rank is not None)})"
            for index, (identity, members) in enumerate(self.members.items())
        }

    def untraced(self) -> list[range]:
        """Return the stretches of ranks that left no trace."""
        bounds = pairwise([-1, *sorted(self.hosts), self.size])
        return [range(before + 1, after) for before, after in bounds if after > before + 1]

    def calls(self) -> Iterable[Call]:
        return (call for process in self.processes for call in process.calls)


def name_ranks(ranks: Iterable[int]) -> str:
    """Return, say, "ranks 0-3, 8"."""
    stretches = []
    for _, stretch in groupby(enumerate(sorted(ranks)), key=lambda item: item[1] - item[0]):
        members = [rank for _, rank in stretch]
        stretches.append(range(members[0], members[-1] + 1))
    return name_stretches(stretches)


def name_stretches(stretches: Sequence[range]) -> str:
    count = sum(map(len, stretches))
    names = [f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in stretches]
    if len(names) > MOST_RANGES:
        names[MOST_RANGES:] = [f"... {count} in all"]
    return f"{'rank' if count == 1 else 'ranks'} {', '.join(names)}"
