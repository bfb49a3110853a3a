"""The timeline, as Chrome trace events, which Perfetto opens."""

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpccoll.cli.trace.model import Call, Process, Run

NANOSECONDS_PER_MICROSECOND = 1000

Event = dict[str, Any]


def write_timeline(run: Run, path: Path) -> None:
    horizon = max((call.last_seen for call in run.calls()), default=0)
    # As in Linux, no thread shares its number with another thread or a process.
    threads = itertools.count(run.size)
    with path.open("w") as file:
        file.write('{"displayTimeUnit": "ns", "traceEvents": [')
        separator = "\n"
        for process in run.processes:
            for event in _events(run, process, threads, horizon):
                file.write(separator + json.dumps(event))
                separator = ",\n"
        file.write("\n]}\n")


def _events(run: Run, process: Process, threads: Iterator[int], horizon: int) -> Iterator[Event]:
    pid = process.rank
    label = f"rank {process.rank} ({process.host}, pid {process.pid})"
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": label}}
    yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
    for name, calls in _tracks(run, process).items():
        place = {"pid": pid, "tid": next(threads)}
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": name}}
        for call in calls:
            end = horizon if call.end is None else call.end
            yield {
                "ph": "X",
                "name": f"{call.name} (never ended)" if call.end is None else call.name,
                "cat": "message" if call.is_message else "collective",
                **place,
                "ts": call.begin / NANOSECONDS_PER_MICROSECOND,
                "dur": (end - call.begin) / NANOSECONDS_PER_MICROSECOND,
                "args": {"number": call.number, "bytes": call.nbytes, **call.details},
            }


def _tracks(run: Run, process: Process) -> dict[str, list[Call]]:
    """A track's events must not overlap, so a group's messages take as many more as they need."""
    tracks: dict[str, list[Call]] = defaultdict(list)
    message_tracks: dict[int, _MessageTracks] = defaultdict(_MessageTracks)
    for call in process.calls:
        name = run.group_names[call.group]
        if call.is_message:
            name = f"{name}, messages {message_tracks[call.group].place(call)}"
        tracks[name].append(call)
    return tracks


class _MessageTracks:
    """Heaps, since a rank may have many thousands of messages under way."""

    def __init__(self) -> None:
        self._unused = itertools.count(1)
        self._free: list[int] = []
        self._busy: list[tuple[int, int]] = []  # the end of a track's last message, and its number

    def place(self, message: Call) -> int:
        """Return the number of the first track that is free when `message` begins."""
        while self._busy and self._busy[0][0] <= message.begin:
            _, number = heapq.heappop(self._busy)
            heapq.heappush(self._free, number)
        number = heapq.heappop(self._free) if self._free else next(self._unused)
        if message.end is not None:
            heapq.heappush(self._busy, (message.end, number))
        return number
