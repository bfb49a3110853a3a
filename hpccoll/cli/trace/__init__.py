"""`hpccoll trace`: merges what HPCCOLL_TRACE recorded. It needs no MPI."""

import argparse
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from hpccoll.cli import exiting_on
from hpccoll.cli.trace import reader, report
from hpccoll.cli.trace.reader import (
    NANOSECONDS_PER_SECOND,
    Process,
    Run,
    TraceError,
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
            report.time_by_collective(chosen),
            report.waits_by_rank(chosen, collectives),
            report.unfinished_calls(chosen, collectives),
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
        report.write_timeline(run, output)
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
