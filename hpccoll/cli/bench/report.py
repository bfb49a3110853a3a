"""The benchmark's results, as nccl-tests' table or as JSON."""

import json
import statistics
import sys
import time
from typing import Any, NamedTuple

from hpccoll.cli.bench.collectives import BENCHMARKS

PROGRESS_SECONDS = 5.0
MICROSECONDS = 1e6
GIGA = 1e9


class Column(NamedTuple):
    key: str
    title: str
    unit: str
    width: int
    style: str = ""


COLUMNS = (
    Column("size", "size", "(B)", 11),
    Column("count", "count", "(elements)", 11),
    Column("type", "type", "", 10),
    Column("redop", "redop", "", 5),
    Column("algorithm", "algorithm", "", 18),
    Column("time_us", "time", "(us)", 10, ".2f"),
    Column("algbw_gbps", "algbw", "(GB/s)", 7, ".2f"),
    Column("busbw_gbps", "busbw", "(GB/s)", 7, ".2f"),
    Column("wrong", "#wrong", "", 6),
)
COMPARISON_COLUMNS = (
    Column("mpi_time_us", "MPI time", "(us)", 10, ".2f"),
    Column("speedup", "speed-up", "", 8, ".2f"),
)


def rates(collective: str, size: int, nbytes: int, seconds: float) -> dict[str, float]:
    bus_factor = BENCHMARKS[collective].bus_factor(size)
    algbw = nbytes / seconds / GIGA
    return {
        "time_us": seconds * MICROSECONDS,
        "algbw_gbps": algbw,
        "busbw_gbps": algbw * bus_factor,
    }


class Report:
    """Rank 0 prints each row as it comes, or all as JSON at the end. Progress goes to stderr."""

    def __init__(self, setting: dict[str, Any], compare: bool, as_json: bool, rank: int) -> None:
        self.rows: list[dict[str, Any]] = []
        self._setting = setting
        self._compare = compare
        self._columns = COLUMNS + COMPARISON_COLUMNS if compare else COLUMNS
        self._is_speaker = rank == 0
        self._as_json = as_json
        self._last_output = time.monotonic()
        for key, value in setting.items():
            self._print(f"# {key}: {value}")
        self._print("#")
        self._print("#" + " ".join(column.title.rjust(column.width) for column in self._columns))
        self._print("#" + " ".join(column.unit.rjust(column.width) for column in self._columns))

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        cells = (f"{row[column.key]:>{column.width}{column.style}}" for column in self._columns)
        self._print(" " + " ".join(cells))

    def progress(self, nbytes: int, done: int, total: int) -> None:
        if self._is_speaker and time.monotonic() - self._last_output > PROGRESS_SECONDS:
            self._last_output = time.monotonic()
            print(f"# at {nbytes} bytes, sample {done} of {total}", file=sys.stderr, flush=True)

    def finish(self) -> int:
        """Print the totals, and return the number of wrong elements."""
        wrong: int = sum(row["wrong"] for row in self.rows)
        totals: dict[str, Any] = {"wrong": wrong}
        self._print(f"# wrong elements: {wrong}")
        if self._compare:
            speedups = [row["speedup"] for row in self.rows]
            mean, worst = statistics.geometric_mean(speedups), min(speedups)
            totals |= {"geometric_mean_speedup": mean, "worst_speedup": worst}
            self._print(f"# speed-up over MPI: geometric mean {mean:.2f}, worst {worst:.2f}")
        if self._is_speaker and self._as_json:
            print(json.dumps({**self._setting, "results": self.rows, **totals}, indent=2))
        return wrong

    def _print(self, line: str) -> None:
        if self._is_speaker and not self._as_json:
            self._last_output = time.monotonic()
            print(line, flush=True)
