"""Reads one process's file, as far as it goes. It decodes by the file's own legend."""

import json
import stat
import struct
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from hpccoll.cli.trace.model import RECEIVE, SEND, Call, Group, Process, Run, TraceError
from hpccoll.diagnostics.trace_format import MAGIC, RECORD_BYTES, VERSION, Kind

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
    """Return None if the file ends before its first record does."""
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
        for field, bits in self._legend["bits"]:
            signature, codes[field] = divmod(signature, 2**bits)
        details: dict[str, Any] = {
            field: names[codes[field]] if codes[field] < len(names) else "other"
            for field, names in self._legend["names"].items()
        }
        name = str(details.pop("call"))
        if name not in self._legend["with_arrays"]:
            details = {}
        if root_plus_one := signature:
            details["root"] = root_plus_one - 1
        if codes.get("on_device"):
            details["device"] = "cuda"
        return name, {field: value for field, value in details.items() if value is not None}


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
