"""`hpccoll explain`: ranks the algorithms by predicted time, for a machine of any size.

Every algorithm is priced on equal nodes, cut as the engine would cut it. MPI is not started.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from hpccoll.arrays.dtypes import BYTE, FLOAT32
from hpccoll.cli import argument_type
from hpccoll.config import CollectiveConfig
from hpccoll.config.strategies import is_small_group
from hpccoll.config.values import parse_count, parse_seconds, parse_size
from hpccoll.planning.assembler import Protocol, choose_protocol
from hpccoll.planning.placement import Task
from hpccoll.planning.selection import LARGE_ABOVE, MOST_SLICES, Levels, Selector, relay_count
from hpccoll.schedules import registry
from hpccoll.schedules.collectives import COLLECTIVES, SCAN, Collective
from hpccoll.schedules.cost import Link, Machine, Survey, price, survey
from hpccoll.schedules.hierarchical.levels import TWO_LEVEL_COLLECTIVES, Nodes
from hpccoll.schedules.hierarchical.ranges import ON_BLOCKS
from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.steps import Position

if TYPE_CHECKING:
    from hpccoll.transport.links import Links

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
    @argument_type
    def read(text: str) -> Number:
        value = parse(text)
        if not least <= value <= most:
            raise ValueError(f"must be from {least} to {most}, not {text!r}")
        return value

    return read


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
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


class Entry(NamedTuple):
    seconds: float
    name: str
    is_auto: bool
    is_barred: bool  # from auto, by a fan-in or a chain as long as a large group


def equal_nodes(count: int, ranks_per_node: int) -> Nodes:
    starts = range(0, count * ranks_per_node, ranks_per_node)
    return tuple(tuple(range(start, start + ranks_per_node)) for start in starts)


def float32_task(algorithm: Algorithm, position: Position) -> Task:
    if COLLECTIVES[algorithm.collective].has_op:
        return Task(algorithm, position, "sum", FLOAT32, signature=0)
    return Task(algorithm, position, None, BYTE, signature=0)


def protocol_on(nodes: Nodes, task: Task) -> Protocol:
    largest_node = max(map(len, nodes))
    # The module of the real `Links` starts MPI when it is imported.
    links = SimpleNamespace(
        shared_memory=largest_node > 1,
        single_copy=False,
        prefers_single_copy=False,
        mpi=len(nodes) > 1,
        largest_node=largest_node,
    )
    return choose_protocol(task, cast("Links", links))


class Ranking:
    """Surveys each algorithm once, so that further sizes and machines cost next to nothing."""

    def __init__(self, collective: str, node_count: int, ranks_per_node: int) -> None:
        self._collective = COLLECTIVES[collective]
        self._nodes = equal_nodes(node_count, ranks_per_node)
        self._position = Position(0, node_count * ranks_per_node)
        self._selector = Selector(CollectiveConfig(), self._nodes)
        self._surveys = {name: survey(each, self._nodes) for name, each in self._candidates()}

    def entries(self, nbytes: int, machine: Machine) -> list[Entry]:
        """The fastest first. One of them is auto's choice."""
        known_bytes = self._collective.agreed_bytes(nbytes)
        chosen = self._selector.select(self._collective.name, known_bytes, on_device=False)
        auto_name = self._selector.levels.get(chosen, chosen.name)
        if auto_name not in self._surveys:
            self._surveys[auto_name] = survey(chosen, self._nodes)
        return sorted(
            Entry(
                self._seconds(surveyed, nbytes, machine),
                name,
                name == auto_name,
                name != auto_name and self._is_barred(surveyed),
            )
            for name, surveyed in self._surveys.items()
        )

    def _is_barred(self, surveyed: Survey) -> bool:
        is_flat = surveyed.algorithm.name in registry.names(self._collective.name)
        size = self._position.size if is_flat else len(self._nodes)
        return size > LARGE_ABOVE and surveyed.reach >= size - 1

    def _seconds(self, surveyed: Survey, nbytes: int, machine: Machine) -> float:
        task = float32_task(surveyed.algorithm, self._position)
        protocol = protocol_on(self._nodes, task)
        segment_bytes = protocol.segment_elements * task.dtype.itemsize
        return price(surveyed, nbytes, machine, segment_bytes, protocol.channels)

    def _candidates(self) -> Iterator[tuple[str, Algorithm]]:
        for algorithm in _flat(self._collective):
            yield algorithm.name, algorithm
        if 1 not in (len(self._nodes), len(self._nodes[0])):
            for levels in self._two_level_candidates():
                yield str(levels), levels.compose(self._nodes)

    def _two_level_candidates(self) -> Iterator[Levels]:
        collective, node_size = self._collective, len(self._nodes[0])
        if collective.is_scan:
            for inside, across in product(_flat(SCAN), repeat=2):
                yield Levels(collective, inside, across)
        if collective.name not in (*TWO_LEVEL_COLLECTIVES, *ON_BLOCKS):
            return
        local = None
        if collective.has_counts:
            relays = relay_count(collective, self._position.size, node_size)
            yield Levels(collective, None, None, relays)
        elif not is_small_group(node_size, shared_memory=True):
            local = registry.find(collective.name, "tree")
        for across, slices in product(_flat(collective), (1, min(node_size, MOST_SLICES))):
            # Relays take the place of a sliced ring of blocks, whose survey costs nodes squared.
            if not (collective.has_counts and across.name == "ring" and slices > 1):
                yield Levels(collective, local, across, slices)


def _flat(collective: Collective) -> list[Algorithm]:
    return [each for each in registry.ALGORITHMS if each.collective == collective.name]


def report(collective: str, nodes: int, ranks_per_node: int, nbytes: int, machine: Machine) -> str:
    entries = Ranking(collective, nodes, ranks_per_node).entries(nbytes, machine)
    best = entries[0].seconds
    lines = [
        f"{collective} of {nbytes} bytes on {nodes} node(s) of {ranks_per_node} rank(s)",
        "Predicted, not measured, for:",
        f"  inside a node:  {_describe(machine.local)} for each rank",
        f"  between nodes:  {_describe(machine.network)} for each node",
        f"  reduction:      {machine.reduce_bandwidth / 1e9:g} GB/s for each rank",
        "",
        f"{'':4} {'predicted':>12} {'x best':>9}  algorithm",
    ]
    for seconds, name, is_auto, is_barred in entries:
        mark = "auto" if is_auto else ""
        ratio = f"{seconds / best:.2f}" if best else "-"
        lines.append(f"{mark:4} {_duration(seconds):>12} {ratio:>9}  {name}{' *' * is_barred}")
    if any(entry.is_barred for entry in entries):
        lines += ["", "* has a fan-in or a chain as long as the group, which auto avoids"]
    return "\n".join(lines)


def _describe(link: Link) -> str:
    times = f"latency {link.latency * 1e6:g} us, gap {link.gap * 1e6:g} us"
    return f"{times}, {link.bandwidth / 1e9:g} GB/s"


def _duration(seconds: float) -> str:
    for unit, scale in (("s ", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.2f} us"
