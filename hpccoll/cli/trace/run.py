"""Reads a directory of traces, writes the timeline of one run, and prints its summary."""

import sys
import time
from pathlib import Path

from hpccoll.cli.trace import clocks, reader, summary
from hpccoll.cli.trace.matching import match_collectives
from hpccoll.cli.trace.model import NANOSECONDS_PER_SECOND, Process, Run, TraceError, name_stretches
from hpccoll.cli.trace.reader import find_runs
from hpccoll.cli.trace.timeline import write_timeline
from hpccoll.diagnostics.trace_format import SUFFIX


def run(directory: Path, output: Path, run_number: int | None) -> None:
    if output.resolve().suffix == SUFFIX:
        raise TraceError(f"the timeline cannot go to {output}: {SUFFIX} files are the traces")
    runs = find_runs(_read_all(directory))
    number = len(runs) if run_number is None else run_number
    if not 1 <= number <= len(runs):
        raise TraceError(f"--run must be from 1 to {len(runs)}, not {number}")
    chosen = runs[number - 1]
    collectives = match_collectives(chosen)
    try:
        guessed_hosts = clocks.align(chosen, collectives)
    except OverflowError:
        raise TraceError(f"the traces in {directory} hold times that are centuries apart") from None

    try:
        _list_runs(runs, number)
        _warn_of_gaps(chosen, guessed_hosts)
        print(_describe(chosen))
        for section in (
            summary.time_by_collective(chosen),
            summary.waits_by_rank(chosen, collectives),
            summary.unfinished_calls(chosen, collectives),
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
