"""The doctor's command line."""

import argparse
import threading
from typing import Any

from hpccoll.config.values import to_positive_seconds

LONGEST_SECONDS = threading.TIMEOUT_MAX / 100


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check MPI, the nodes and the launch",
        description="Check MPI, the nodes and the launch. Start it alone, or as you start a job.",
    )
    parser.set_defaults(command=_run)
    parser.add_argument(
        "--timeout", type=_seconds, default="120s", help="the deadline of each step (default: 120s)"
    )


def _run(options: argparse.Namespace) -> int:
    from hpccoll.cli.doctor.run import run

    return run(options.timeout)


def _seconds(text: str) -> float:
    try:
        return min(to_positive_seconds(text), LONGEST_SECONDS)
    except ValueError:
        message = f"must be a time above zero, such as 30s or 5min, not {text!r}"
        raise argparse.ArgumentTypeError(message) from None
