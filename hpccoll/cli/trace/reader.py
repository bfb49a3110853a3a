"""Reads traces into memory: each process's file, the runs that they make up, and a common clock.

A file is decoded by its own legend. Times are in nanoseconds, and ranks are world ranks.
"""

import json
import stat
import struct
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hpccoll.diagnostics.trace_format import MAGIC, RECORD_BYTES, VERSION, Kind
from hpccoll.schedules.collectives import COLLECTIVES

SEND, RECEIVE = "send", "recv"
NANOSECONDS_PER_SECOND = 1_000_000_000
MOST_RANGES = 8

# No rank finishes one of these before all have begun it.
_SYNCHRONISING = {
    *(name for name, collective in COLLECTIVES.items() if collective.synchronises),
    *("all_reduce_many", "barrier", "split", "empty", "plan", "all_gather_object"),
}

FIRST_LINE_BYTES = 32  # at most
# The records of a long job may be any number. All else has a bound, far above any real trace.
MOST_HEADER_BYTES = 64 * 2**10
MOST_RANKS = 2**24
MOST_GROUP_BYTES = MOST_RANKS * len(f"{MOST_RANKS}, ")
WORD_BITS = 64
_WORDS = range(-(2 ** (WORD_BITS - 1)), 2 ** (WORD_BITS - 1))
_BYTE_ORDERS = {"little": "<", "big": ">"}
_BEGINNINGS: dict[int, str] = {Kind.SEND_BEGIN: SEND, Kind.RECEIVE_BEGIN: RECEIVE}
_ENDS: dict[int, str] = {Kind.SEND_END: SEND, Kind.RECEIVE_END: RECEIVE}
_DAMAGE = (AttributeError, LookupError, RecursionError, TypeError, ValueError, struct.error)

MOST_DRIFT = 1e-4  # how fast two quartz clocks may part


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


class _Record(NamedTuple):
    kind: int
    time: int
    group: int
    nbytes: int
    number: int
    signature: int
    peer: int
    tag: int


def read(path: Path) -> Process | None:
    """Read one process's file as far as it goes. Return None if it holds no whole record."""
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe waits for a writer
        raise TraceError(f"{path} is not a regular file")
    with path.open("rb") as file:
        header = _read_header(file, path)
        if header is None:
            return None
        try:
            reader = _Reader(file, path, json.loads(header))
        except _DAMAGE as error:
            raise TraceError(f"{path} has a damaged header: {error}") from None
        process = reader.read_records()
    return process if process.groups else None


def _read_header(file: BinaryIO, path: Path) -> bytes | None:
    line = file.readline(FIRST_LINE_BYTES)
    if MAGIC.startswith(line):
        return None
    version = line.removeprefix(MAGIC).strip()
    if not line.startswith(MAGIC) or not version.isdigit() or int(version) < 1:
        raise TraceError(f"{path} is not an hpccoll trace")
    if int(version) > VERSION:
        raise TraceError(
            f"{path} has trace format {int(version)}, but this hpccoll reads formats up to "
            f"{VERSION}: upgrade hpccoll"
        )
    header = file.readline(MOST_HEADER_BYTES + 1)
    if len(header) > MOST_HEADER_BYTES:
        raise TraceError(f"{path} has a damaged header: it is over {MOST_HEADER_BYTES:,} bytes")
    return header if header.endswith(b"\n") else None


def _integer(name: str, value: object, allowed: range) -> int:
    if not isinstance(value, int) or value not in allowed:
        raise ValueError(f"{name} must be an integer from {allowed[0]} to {allowed[-1]}")
    return value


def _check_legend(legend: dict[str, Any]) -> None:
    widths = [_integer("a width", bits, range(WORD_BITS + 1)) for _, bits in legend["bits"]]
    if len(widths) > WORD_BITS or sum(widths) > WORD_BITS:
        raise ValueError(f"a signature has only {WORD_BITS} bits")
    for names in legend["names"].values():
        if not all(isinstance(name, str | None) for name in names):
            raise ValueError("names must be text")


class _Reader:
    def __init__(self, file: BinaryIO, path: Path, header: dict[str, Any]) -> None:
        self._file = file
        size = _integer("size", header["size"], range(1, MOST_RANKS + 1))
        self._process = Process(
            path,
            rank=_integer("rank", header["rank"], range(size)),
            size=size,
            host=str(header["host"]),
            pid=_integer("pid", header["pid"], _WORDS),
            clock=str(header["clock"]),
            epoch=_integer("epoch", header["epoch"], _WORDS),
        )
        self._words = struct.Struct(f"{_BYTE_ORDERS[header['byte_order']]}{len(_Record._fields)}q")
        self._legend = header["signature"]
        _check_legend(self._legend)
        self._decode = cache(self._decode_signature)
        self._open: dict[tuple[object, ...], Call] = {}
        self._messages: Counter[tuple[object, ...]] = Counter()

    def read_records(self) -> Process:
        process = self._process
        first = last = None
        try:
            while content := self._file.read(RECORD_BYTES):
                record = _Record(*self._words.unpack(content))
                self._take(record)
                last = record.time + process.epoch
                first = last if first is None else first
        except _DAMAGE:  # half a record, or the zeros that a crashed node leaves
            process.is_cut_short = True
        if first is not None and last is not None:
            process.lifetime = (first, last)
        return process

    def _take(self, record: _Record) -> None:
        if record.kind == Kind.GROUP:
            self._add_group(record)
            return
        members = self._process.groups[record.group].members
        if record.kind == Kind.CALL_BEGIN:
            name, details = self._decode(record.signature)
            self._begin((record.group, record.number), record, name, record.number, details)
        elif record.kind == Kind.CALL_END:
            self._open.pop((record.group, record.number)).end = record.time
        elif name := _BEGINNINGS.get(record.kind, ""):
            channel = (record.group, name, record.peer, record.tag)
            self._messages[channel] += 1
            details = {"peer": members[record.peer], "tag": record.tag}
            self._begin(channel, record, name, self._messages[channel], details)
        else:
            call = self._open.pop((record.group, _ENDS[record.kind], record.peer, record.tag))
            call.end, call.nbytes = record.time, record.nbytes

    def _add_group(self, record: _Record) -> None:
        if not 0 < record.nbytes < min(self._process.path.stat().st_size, MOST_GROUP_BYTES):
            raise ValueError
        text = self._file.read(record.nbytes + -record.nbytes % RECORD_BYTES)
        ranks = range(self._process.size)
        members = [
            None if rank is None else _integer("a member", rank, ranks)
            for rank in json.loads(text)["members"]
        ]
        self._process.groups[record.group] = Group(record.time, members)

    def _begin(
        self, key: tuple[object, ...], record: _Record, name: str, number: int, details: Any
    ) -> None:
        rank = self._process.rank
        call = Call(rank, record.group, name, number, details, record.nbytes, record.time)
        self._open[key] = call
        self._process.calls.append(call)

    def _decode_signature(self, signature: int) -> tuple[str, dict[str, Any]]:
        codes = {}
        for key, bits in self._legend["bits"]:
            signature, codes[key] = divmod(signature, 2**bits)
        details: dict[str, Any] = {
            key: names[codes[key]] if codes[key] < len(names) else "other"
            for key, names in self._legend["names"].items()
        }
        name = str(details.pop("call"))
        if name not in self._legend["with_arrays"]:
            details = {}
        if root_plus_one := signature:
            details["root"] = root_plus_one - 1
        if codes.get("on_device"):
            details["device"] = "cuda"
        return name, {key: value for key, value in details.items() if value is not None}


def find_runs(processes: Sequence[Process]) -> list[Run]:
    """Return the runs, oldest first."""
    runs: list[list[Process]] = []
    for part in sorted(_join_by_groups(processes), key=lambda part: _lifetime(part)[0]):
        if earlier := next((run for run in runs if _look_like_one_job(run, part)), None):
            earlier += part
        else:
            runs.append(part)
    return [Run(run) for run in runs]


def _join_by_groups(processes: Sequence[Process]) -> list[list[Process]]:
    """A group's identity is random, so processes that share one are certainly of one job."""
    parts: list[tuple[set[int], list[Process]]] = []
    for process in processes:
        identities, joined = set(process.groups), [process]
        apart = []
        for their_identities, theirs in parts:
            if their_identities.isdisjoint(process.groups):
                apart.append((their_identities, theirs))
            else:
                their_identities |= identities
                identities, joined = their_identities, theirs + joined
        parts = [*apart, (identities, joined)]
    return [joined for _, joined in parts]


def _look_like_one_job(earlier: list[Process], later: list[Process]) -> bool:
    """Ranks that share no group have only this to go by."""
    ranks = {process.rank for process in earlier}
    return (
        earlier[0].size == later[0].size
        and ranks.isdisjoint(process.rank for process in later)
        and _lifetime(later)[0] <= _lifetime(earlier)[1]
    )


def _lifetime(processes: list[Process]) -> tuple[int, int]:
    firsts, lasts = zip(*(process.lifetime for process in processes), strict=True)
    return min(firsts), max(lasts)


class Sample(NamedTuple):
    """The end of one call by two clocks, and by how much the two ends may really differ."""

    time: int
    reference: int
    uncertainty: int


def match_collectives(run: Run) -> list[list[Call]]:
    parts = defaultdict(list)
    for call in run.calls():
        if not call.is_message:
            parts[call.group, call.number].append(call)
    return list(parts.values())


def align_clocks(run: Run, collectives: Iterable[list[Call]]) -> list[str]:
    """Put all nodes on one clock, from the ends of the calls that synchronise them.

    Times then count from the run's first call. Return the hosts placed by time of day alone.
    """
    clock_of = {process.rank: process.clock for process in run.processes}
    epochs = {process.clock: process.epoch for process in run.processes}
    calls: dict[str, list[Call]] = defaultdict(list)
    for process in run.processes:
        calls[process.clock] += process.calls
    meetings = _meetings_by_clock(collectives, clock_of) if len(epochs) > 1 else {}

    placed: set[str] = set()
    guessed = []
    for process in run.processes:
        if process.clock not in placed:
            guessed.append(process.host)
            _shift(calls[process.clock], epochs[process.clock] - run.started)
            _spread_from(process.clock, placed, calls, meetings)
    _shift(run.calls(), -min((call.begin for call in run.calls()), default=0))
    return guessed[1:]  # the first is the reference


Meeting = dict[str, Call]  # the quickest part in one call, on each clock


def _meetings_by_clock(
    collectives: Iterable[list[Call]], clock_of: dict[int, str]
) -> dict[str, list[Meeting]]:
    meetings = defaultdict(list)
    for parts in collectives:
        if all(call.synchronises and call.end is not None for call in parts):
            slowest_first = sorted(parts, key=_duration, reverse=True)
            meeting = {clock_of[call.rank]: call for call in slowest_first}
            for clock in meeting:
                meetings[clock].append(meeting)
    return meetings


def _spread_from(
    first: str, placed: set[str], calls: dict[str, list[Call]], meetings: dict[str, list[Meeting]]
) -> None:
    """Place the clocks that met `first`, then those that met them, and so on."""
    placed.add(first)
    references = deque([first])
    while references and len(placed) < len(calls):
        reference = references.popleft()
        samples = defaultdict(list)
        for meeting in meetings.get(reference, ()):
            known = meeting[reference]
            for clock in meeting.keys() - placed:
                call = meeting[clock]
                uncertainty = max(_duration(call), _duration(known))
                samples[clock].append(Sample(call.last_seen, known.last_seen, uncertainty))
        for clock in sorted(samples):
            _correct(calls[clock], samples[clock])
            placed.add(clock)
            references.append(clock)


def _correct(calls: list[Call], samples: list[Sample]) -> None:
    times, references, uncertainties = np.array(sorted(samples), np.int64).T
    # A sample is of use unless another, even after drifting this far, is more certain.
    drift = ((times - times[0]) * MOST_DRIFT).astype(np.int64)
    best_before = np.minimum.accumulate(uncertainties - drift) + drift
    best_after = np.minimum.accumulate((uncertainties + drift)[::-1])[::-1] - drift
    is_useful = uncertainties <= np.minimum(best_before, best_after)

    moments = np.array([(call.begin, call.last_seen) for call in calls], np.int64)
    offsets = np.interp(moments, times[is_useful], (references - times)[is_useful])
    corrected = moments + np.rint(offsets).astype(np.int64)
    for call, (begin, end) in zip(calls, corrected.tolist(), strict=True):
        call.begin = begin
        if call.end is not None:
            call.end = max(begin, end)


def _shift(calls: Iterable[Call], offset: int) -> None:
    for call in calls:
        call.begin += offset
        if call.end is not None:
            call.end += offset


def _duration(call: Call) -> int:
    return call.last_seen - call.begin
