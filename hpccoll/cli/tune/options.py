"""The tuner's command line. It is checked in full before MPI starts."""

import argparse
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import hpccoll
from hpccoll.cli.bench.collectives import BENCHMARKS
from hpccoll.config.environment import config_from_environment
from hpccoll.config.names import find_name
from hpccoll.config.units import parse_seconds, parse_size
from hpccoll.schedules.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    COLLECTIVES,
    REDUCE,
    REDUCE_SCATTER,
)
from hpccoll.schedules.hierarchical.levels import TWO_LEVEL_COLLECTIVES

TUNABLE = [name for name in BENCHMARKS if name in COLLECTIVES]
USUAL = [
    each.name for each in (ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL)
]


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "tune",
        help="find the fastest choices for this machine",
        description="Time algorithms, protocols and segment sizes, and write a tuning file. "
        "Start it with mpiexec or srun, laid out as your program will be.",
    )
    parser.set_defaults(command=partial(_run, parser))
    add = parser.add_argument
    size, seconds = _argument(parse_size), _argument(parse_seconds)
    add("-o", "--output", default="tuning.json", metavar="FILE", help="(default: tuning.json)")
    add("--budget", type=seconds, default="60s", help="time to spend (default: 60s)")
    add(
        "--collectives",
        type=_argument(_collectives),
        nargs="+",
        default=[USUAL],
        metavar="NAME",
        help=f"any of {', '.join(TUNABLE)} (default: {', '.join(USUAL)})",
    )
    add("-b", "--minbytes", type=size, default="16", help="smallest size (default: 16)")
    add("-e", "--maxbytes", type=size, default="16M", help="largest size (default: 16M)")


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    if options.budget == 0:
        parser.error("--budget must be a time above 0, such as 60s or 5min")
    if options.minbytes > options.maxbytes:
        parser.error(f"-b is {options.minbytes} bytes, more than -e, {options.maxbytes}")
    if not options.output.lower().endswith(".json"):
        parser.error(f"-o must name a .json file, not {options.output!r}")
    named = {name for names in options.collectives for name in names}
    options.collectives = [name for name in TUNABLE if name in named]
    try:
        world = hpccoll.init(_untuned_config())
    except hpccoll.HpccollError as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")

    from hpccoll.cli.tune.run import run  # imports MPI

    return run(world, options)


def _untuned_config() -> hpccoll.CollectiveConfig:
    """The environment's, less what would hide auto. Its tuning file may be the one to be made."""
    reset: dict[str, Any] = {"tuning_file": None, "tree_threshold_bytes": None}
    for collective in TWO_LEVEL_COLLECTIVES:
        reset |= {f"local_{collective}": "auto", f"global_{collective}": None}
    return dataclasses.replace(config_from_environment(with_layout=True), **reset)


def _collectives(text: str) -> list[str]:
    names = []
    for typed in text.strip(", ").split(","):
        name = find_name(typed, TUNABLE)
        if name is None:
            raise ValueError(f"{typed!r} is not one of {', '.join(TUNABLE)}")
        names.append(name)
    return names


def _argument(parse: Callable[[str], object]) -> Callable[[str], object]:
    def parse_or_explain(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_or_explain
