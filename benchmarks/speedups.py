"""How the benchmarks store samples and write speed-ups. Nothing here starts MPI."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

SIZES = ("8 B", "1 KiB", "8 KiB", "64 KiB", "1 MiB", "4 MiB", "16 MiB", "64 MiB")
FEWEST_SAMPLES = 7

Pair = Sequence[float]  # hpccoll's seconds, and then the peer's


class Series(NamedTuple):
    case: str
    library: str
    ranks: int
    cores: str  # "near", "far" or "any"


# By series and size. A sample has hpccoll's seconds, and then each peer's.
Samples = dict[Series, dict[str, list[list[float]]]]


def new_samples() -> Samples:
    return defaultdict(lambda: defaultdict(list))


def append_samples(samples: Samples, path: Path) -> None:
    with path.open("a") as file:
        for series, by_size in samples.items():
            print(json.dumps({"series": series._asdict(), "seconds": by_size}), file=file)


def read_samples(paths: Iterable[Path]) -> Samples:
    samples = new_samples()
    for path in paths:
        for record in map(json.loads, path.read_text().splitlines()):
            for size, seconds in record["seconds"].items():
                samples[Series(**record["series"])][size] += seconds
    return samples


def medians(samples: Samples) -> dict[Series, dict[str, Pair | None]]:
    """Pair hpccoll's median with the best peer's. A size with too few samples gets `None`."""
    sizes: dict[str, dict[str, None]] = defaultdict(dict)
    for series, by_size in samples.items():
        sizes[series.case] |= dict.fromkeys(by_size)

    def pair(seconds: list[list[float]]) -> Pair | None:
        if len(seconds) < FEWEST_SAMPLES:
            return None
        ours, *peers = np.median(seconds, axis=0).tolist()
        return ours, min(peers)

    return {
        series: {size: pair(samples[series].get(size, [])) for size in sizes[series.case]}
        for series in sorted(samples, key=lambda each: (each[:-1], each.cores != "near"))
    }


def mean_and_worst(pairs: Iterable[Pair]) -> tuple[float, float]:
    speedups = [theirs / ours for ours, theirs in pairs]
    return statistics.geometric_mean(speedups), min(speedups)


def speedup_cell(pair: Pair | None) -> str:
    if pair is None:
        return "-"
    ours, theirs = pair
    microseconds = ours * 1e6
    return f"{theirs / ours:.2f} ({microseconds:.{2 if microseconds < 10 else 0}f})"


def speedup_cells(pairs: Sequence[Pair | None]) -> list[str]:
    """A cell for each pair, the mean and the worst. Those two would mislead with a size missing."""
    is_whole = None not in pairs
    totals = [f"{total:.2f}" for total in mean_and_worst(pairs)] if is_whole else ["-", "-"]
    return [*map(speedup_cell, pairs), *totals]


def markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def markdown_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = "|" + "---|" * len(heading)
    return "\n".join([markdown_row(heading), rule, *map(markdown_row, rows)])


def tables_by_size(samples: Samples) -> str:
    """Every series as a row, in one table for each set of sizes."""
    rows = defaultdict(list)
    for series, pairs in medians(samples).items():
        if any(pairs.values()):
            rows[tuple(pairs)].append([*map(str, series), *speedup_cells(list(pairs.values()))])
    return "\n\n".join(
        markdown_table(
            ["Case", "MPI", "Ranks", "Distance", *sizes, "Geometric mean", "Worst"], rows[sizes]
        )
        for sizes in rows
    )
