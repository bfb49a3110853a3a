"""The timeline, as Chrome trace events, which Perfetto opens."""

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
    for call in process.calls:
        name = run.group_names[call.group]
        if call.is_message:
            candidates = (f"{name}, messages {index}" for index in itertools.count(1))
            name = next(each for each in candidates if _is_free(tracks[each], call.begin))
        tracks[name].append(call)
    return tracks


def _is_free(track: list[Call], time: int) -> bool:
    return not track or (track[-1].end is not None and track[-1].end <= time)
