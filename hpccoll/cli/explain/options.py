"""The command line of `hpccoll explain`."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from hpccoll.config.units import parse_count, parse_seconds, parse_size
from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.cost import Link, Machine

MOST_RANKS = 2**20  # one rank's part in a ring has to fit in memory
MOST_BYTES = 2**63
# Sizes ignore letter case, so "100Gb/s" would be taken for eight times what it says.
RATE_IN_BITS = re.compile(r"([KMGT]i?b(/s)?|(?i:bits?(/s)?|bps))$")

Number = TypeVar("Number", int, float)


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "explain",
        help="rank the algorithms by predicted time, for any number of nodes",
        description="Predict each algorithm's time from a model, and mark auto's choice. "
        "Nothing is launched or measured.",
    )
    parser.set_defaults(command=partial(_run, parser))
    add = parser.add_argument
    count = _reader(parse_count, least=1, most=MOST_RANKS)
    seconds = _reader(parse_seconds, least=0, most=3600)
    rate = _reader(_parse_rate, least=1, most=MOST_BYTES)
    add("collective", choices=COLLECTIVES, metavar="COLLECTIVE", help=", ".join(COLLECTIVES))
    add("--nodes", metavar="N", type=count, default=1, help="(default: 1)")
    add("--ranks-per-node", metavar="N", type=count, default=1, help="(default: 1)")
    add(
        "--bytes",
        metavar="SIZE",
        type=_reader(parse_size, least=0, most=MOST_BYTES),
        required=True,
        help="the message, such as 64MiB: all blocks joined, or in all_to_all one rank's input",
    )

    def add_time(flag: str, default: float, meaning: str) -> None:
        text = f"{meaning} (default: {default * 1e6:g}us)"
        add(flag, metavar="TIME", type=seconds, default=default, help=text)

    def add_rate(flag: str, default: float, meaning: str) -> None:
        text = f"bytes per second {meaning} (default: {default / 1e9:g}GB/s)"
        add(flag, metavar="RATE", type=rate, default=default, help=text)

    typical = Machine()
    for level, link, place, owner in (
        ("local", typical.local, "inside a node", "rank"),
        ("network", typical.network, "between nodes", "node"),
    ):
        add_time(f"--{level}-latency", link.latency, f"of a message {place}")
        add_rate(f"--{level}-bandwidth", link.bandwidth, f"{place}, for each {owner}")
        add_time(f"--{level}-gap", link.gap, f"from one message to the next {place}")
    add_rate("--reduce-bandwidth", typical.reduce_bandwidth, "that a rank can reduce")


def _parse_rate(text: str) -> int:
    if RATE_IN_BITS.search(text):
        raise ValueError(f"give {text!r} in bytes per second: 100 Gbit/s is 12.5GB/s")
    return parse_size(text.removesuffix("/s"))


def _reader(parse: Callable[[str], Number], least: int, most: int) -> Callable[[str], Number]:
    def read(text: str) -> Number:
        try:
            value = parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, not {text!r}")
        return value

    return read


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from hpccoll.cli.explain.ranking import report

    ranks = options.nodes * options.ranks_per_node
    if not 2 <= ranks <= MOST_RANKS:
        parser.error(f"--nodes times --ranks-per-node must be from 2 to {MOST_RANKS}, not {ranks}")
    machine = Machine(
        Link(options.local_latency, options.local_bandwidth, options.local_gap),
        Link(options.network_latency, options.network_bandwidth, options.network_gap),
        options.reduce_bandwidth,
    )
    print(report(options.collective, options.nodes, options.ranks_per_node, options.bytes, machine))
    return 0
