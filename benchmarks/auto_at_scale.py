"""Compares auto's choice with the best algorithm, as predicted, up to 4,096 nodes. No launch:

python benchmarks/auto_at_scale.py
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpccoll.cli.explain import Ranking
from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.cost import Machine

NODES = (2, 3, 6, 16, 24, 100, 256, 1000, 4096)
RANKS_PER_NODE = (1, 2, 8)
SIZES = tuple(8**power for power in range(1, 11))  # 8 bytes to 1 GiB
GOAL = 1.2


class Case(NamedTuple):
    over_best: float
    over_best_allowed: float
    where: str


def cases(collective: str, node_counts: Sequence[int]) -> Iterator[Case]:
    for nodes, ranks_per_node in itertools.product(node_counts, RANKS_PER_NODE):
        ranking = Ranking(collective, nodes, ranks_per_node)
        for nbytes in SIZES:
            entries = ranking.entries(nbytes, Machine())
            chosen = next(entry for entry in entries if entry.is_auto)
            allowed = next(entry for entry in entries if not entry.is_barred)
            where = f"{nodes} x {ranks_per_node}, {_size(nbytes)}"
            yield Case(chosen.seconds / entries[0].seconds, chosen.seconds / allowed.seconds, where)


def _size(nbytes: int) -> str:
    power = (nbytes.bit_length() - 1) // 10
    return f"{nbytes >> 10 * power} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _summary(ratios: list[tuple[float, str]]) -> str:
    within = sum(ratio <= GOAL for ratio, _ in ratios) / len(ratios)
    worst, where = max(ratios)
    return f"{within:.0%} | {worst:.2f} ({where})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    parser.add_argument("--nodes", nargs="+", type=int, default=NODES)
    options = parser.parse_args()
    if min(options.nodes) < 2:
        parser.error("--nodes must be at least 2")
    print("Predicted, not measured: auto's time over the best, at (nodes x ranks per node, size)")
    print("| Collective | Within 20% of all | Worst | Within 20% of those allowed | Worst |")
    print("|---|---|---|---|---|")
    for collective in options.collectives:
        found = list(cases(collective, options.nodes))
        of_all = _summary([(case.over_best, case.where) for case in found])
        of_allowed = _summary([(case.over_best_allowed, case.where) for case in found])
        print(f"| `{collective}` | {of_all} | {of_allowed} |", flush=True)


if __name__ == "__main__":
    main()
