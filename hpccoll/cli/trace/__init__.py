"""`hpccoll trace`: makes a timeline and a summary of what HPCCOLL_TRACE recorded, with no MPI."""

import argparse
import heapq
import itertools
import json
import sys
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hpccoll.cli import exiting_on
from hpccoll.cli.trace import reader
from hpccoll.cli.trace.reader import (
    NANOSECONDS_PER_SECOND,
    RECEIVE,
    SEND,
    Call,
    Process,
    Run,
    TraceError,
    name_ranks,
    name_stretches,
)
from hpccoll.diagnostics.trace_format import SUFFIX

DEFAULT_OUTPUT = "timeline.json"


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "trace",
        help="merge and summarise the calls that HPCCOLL_TRACE recorded",
        description="Merge the ranks' traces into one timeline for Perfetto, and print time by "
        "collective and which rank the others waited for.",
    )
    parser.set_defaults(command=partial(_run, parser))
    add = parser.add_argument
    add("directory", metavar="DIR", type=Path, help="what HPCCOLL_TRACE was set to")
    add(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        help=f"the timeline (default: DIR/{DEFAULT_OUTPUT})",
    )
    add("--run", metavar="N", type=int, help="which run in DIR, from 1 (default: the latest)")


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    output = options.output or options.directory / DEFAULT_OUTPUT
    with exiting_on(parser, OSError, TraceError):
        _merge(options.directory, output, options.run)
    return 0


def _merge(directory: Path, output: Path, run_number: int | None) -> None:
    """Write the timeline of one run, and print its summary."""
    if output.resolve().suffix == SUFFIX:
        raise TraceError(f"the timeline cannot go to {output}: {SUFFIX} files are the traces")
    runs = reader.find_runs(_read_all(directory))
    number = len(runs) if run_number is None else run_number
    if not 1 <= number <= len(runs):
        raise TraceError(f"--run must be from 1 to {len(runs)}, not {number}")
    chosen = runs[number - 1]
    collectives = reader.match_collectives(chosen)
    try:
        guessed_hosts = reader.align_clocks(chosen, collectives)
    except OverflowError:
        raise TraceError(f"the traces in {directory} hold times that are centuries apart") from None

    try:
        _list_runs(runs, number)
        _warn_of_gaps(chosen, guessed_hosts)
        print(_describe(chosen))
        for section in (
            time_by_collective(chosen),
            waits_by_rank(chosen, collectives),
            unfinished_calls(chosen, collectives),
        ):
            if lines := list(section):
                print("", *lines, sep="\n")
    except BrokenPipeError:  # `head` has seen enough, but the timeline is still wanted
        _write(chosen, output)
        raise
    _write(chosen, output)
    print(f"\nWrote {output}, which https://ui.perfetto.dev opens.")


def _write(run: Run, output: Path) -> None:
    try:
        write_timeline(run, output)
    except OSError as error:
        raise TraceError(
            f"cannot write the timeline to {output}: {error.strerror}; give another place with -o"
        ) from None


def _read_all(directory: Path) -> list[Process]:
    if not directory.is_dir():
        raise TraceError(f"{directory} is not a directory")
    processes = []
    for path in sorted(path for path in directory.iterdir() if path.suffix == SUFFIX):
        if process := reader.read(path):
            processes.append(process)
        else:
            _warn(f"{path} holds no records")
    if not processes:
        raise TraceError(f"{directory} holds no traces: run a job with HPCCOLL_TRACE={directory}")
    return processes


def _list_runs(runs: list[Run], number: int) -> None:
    if len(runs) > 1:
        print(f"The directory holds {len(runs)} runs. This is run {number}; --run picks another.")
        for index, each in enumerate(runs, 1):
            print(f"  {index}: {_describe(each)}")
        print()


def _describe(run: Run) -> str:
    started = time.localtime(run.started // NANOSECONDS_PER_SECOND)
    calls = sum(len(process.calls) for process in run.processes)
    return (
        f"Started {time.strftime('%Y-%m-%d %H:%M:%S', started)}: "
        f"{len(run.processes)} of {run.size} ranks, {calls} calls"
    )


def _warn_of_gaps(run: Run, guessed_hosts: list[str]) -> None:
    for process in run.processes:
        if process.is_cut_short:
            _warn(f"{process.path} is cut short or damaged, and was read as far as it goes")
    if missing := run.untraced():
        _warn(f"{name_stretches(missing)} left no trace, so no wait is put down to them")
    if guessed_hosts:
        hosts = ", ".join(guessed_hosts)
        _warn(f"no call synchronised {hosts} with the others, so the time of day aligns them")


def _warn(message: str) -> None:
    print(f"hpccoll trace: warning: {message}", file=sys.stderr)


MOST_ROWS = 16
MICROSECONDS_PER_SECOND = 1_000_000

NANOSECONDS_PER_MICROSECOND = 1000

Event = dict[str, Any]


class Wait(NamedTuple):
    call: Call
    awaited: int
    nanoseconds: int


def waits_in_collective(parts: list[Call]) -> Iterator[Wait]:
    """Each rank waited for the last to arrive while it was still there."""
    arrivals = sorted(parts, key=lambda call: call.begin)
    begins = [call.begin for call in arrivals]
    for call in parts:
        if call.end is None:
            continue
        # Where all must arrive, an error in the clocks is not allowed to change who was last.
        arrived = len(arrivals) if call.synchronises else bisect_right(begins, call.end)
        last = arrivals[arrived - 1]
        if last.begin > call.begin:
            yield Wait(call, last.rank, min(last.begin, call.end) - call.begin)


def waits_in_receives(run: Run) -> Iterator[Wait]:
    sends = {
        (call.group, call.rank, call.details["peer"], call.details["tag"], call.number): call
        for call in run.calls()
        if call.name == SEND
    }
    for call in run.calls():
        if call.name == RECEIVE and call.end is not None:
            key = (call.group, call.details["peer"], call.rank, call.details["tag"], call.number)
            send = sends.get(key)
            if send is not None and send.begin > call.begin:
                yield Wait(call, send.rank, min(send.begin, call.end) - call.begin)


def time_by_collective(run: Run) -> Iterator[str]:
    durations: dict[str, list[int]] = defaultdict(list)
    nbytes: Counter[str] = Counter()
    for call in run.calls():
        if call.end is not None:
            durations[call.name].append(call.end - call.begin)
            nbytes[call.name] += call.nbytes
    rows = [
        (
            name,
            str(len(times)),
            str(nbytes[name]),
            _seconds(sum(times)),
            _microseconds(sum(times) / len(times)),
            _microseconds(max(times)),
        )
        for name, times in sorted(durations.items(), key=lambda item: -sum(item[1]))
    ]
    yield "Time by collective, summed over the ranks"
    yield from _table(("call", "calls", "bytes", "time (s)", "mean (us)", "longest (us)"), rows)


def waits_by_rank(run: Run, collectives: Sequence[list[Call]]) -> Iterator[str]:
    in_collectives: Counter[int] = Counter()
    in_receives: Counter[int] = Counter()
    times_last: Counter[int] = Counter()
    for parts in collectives:
        waits = list(waits_in_collective(parts))
        times_last.update({wait.awaited for wait in waits})
        for wait in waits:
            in_collectives[wait.awaited] += wait.nanoseconds
    for wait in waits_in_receives(run):
        in_receives[wait.awaited] += wait.nanoseconds
    totals = in_collectives + in_receives
    if not totals:
        yield "No rank waited for another."
        return

    ranks = sorted(run.hosts, key=lambda rank: -totals[rank])
    rows = [
        (
            f"{rank} ({run.hosts[rank]})",
            str(times_last[rank]),
            _seconds(in_collectives[rank]),
            _seconds(in_receives[rank]),
        )
        for rank in ranks
    ]
    yield "Time that the others waited for each rank, summed over them"
    titles = ("rank", "times last", "in collectives (s)", "in receives (s)")
    yield from _table(titles, rows[:MOST_ROWS])
    yield from _rest(len(rows), "ranks")
    worst = ranks[0]
    yield (
        f"The others waited longest for rank {worst} on {run.hosts[worst]}: "
        f"{_seconds(totals[worst])} s, {totals[worst] / totals.total():.0%} of all waiting."
    )


def unfinished_calls(run: Run, collectives: Sequence[list[Call]]) -> Iterator[str]:
    found = [
        (min(call.begin for call in parts), _describe_collective(run, parts))
        for parts in collectives
        if any(call.end is None for call in parts)
    ]
    found += [
        (call.begin, _describe_message(run, call))
        for call in run.calls()
        if call.is_message and call.end is None
    ]
    if found:
        yield "Calls that never ended"
        yield from (f"  {line}" for _, line in sorted(found)[:MOST_ROWS])
        yield from _rest(len(found), "calls")


def _describe_collective(run: Run, parts: list[Call]) -> str:
    group, number = parts[0].group, parts[0].number
    ranks_by_state = defaultdict(list)
    for call in parts:
        state = f"stopped in {call.name}" if call.end is None else f"finished {call.name}"
        ranks_by_state[state].append(call.rank)
    present = {call.rank for call in parts}
    for rank in run.members[group]:
        if rank is not None and rank not in present:
            ranks_by_state["never began it" if rank in run.hosts else "left no trace"].append(rank)
    states = (f"{name_ranks(ranks)} {state}" for state, ranks in ranks_by_state.items())
    return f"{run.group_names[group]}, call {number}: {'; '.join(states)}"


def _describe_message(run: Run, call: Call) -> str:
    direction = "to" if call.name == SEND else "from"
    return (
        f"{run.group_names[call.group]}: rank {call.rank} stopped in {call.name} {direction} "
        f"rank {call.details['peer']}, tag {call.details['tag']}"
    )


def _rest(count: int, things: str) -> Iterator[str]:
    if count > MOST_ROWS:
        yield f"  ... and {count - MOST_ROWS} more {things}"


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    name_width, *widths = (max(map(len, column)) for column in zip(titles, *rows, strict=True))
    for name, *cells in (titles, *rows):
        yield "  ".join(["", name.ljust(name_width), *map(str.rjust, cells, widths)])


def _seconds(nanoseconds: float) -> str:
    return f"{nanoseconds / NANOSECONDS_PER_SECOND:.6f}"


def _microseconds(nanoseconds: float) -> str:
    return f"{nanoseconds / NANOSECONDS_PER_SECOND * MICROSECONDS_PER_SECOND:.1f}"


def write_timeline(run: Run, path: Path) -> None:
    """Write Chrome trace events, which Perfetto opens."""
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
