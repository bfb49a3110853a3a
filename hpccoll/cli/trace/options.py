"""The command line of `hpccoll trace`."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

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
    from hpccoll.cli.trace.model import TraceError
    from hpccoll.cli.trace.run import run

    try:
        run(options.directory, options.output or options.directory / DEFAULT_OUTPUT, options.run)
    except BrokenPipeError:
        raise  # no fault of the traces
    except (OSError, TraceError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
    return 0
