"""The benchmark's results: as nccl-tests' table, as JSON, or as a plot, which needs matplotlib."""

import importlib
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from hpccoll.cli.bench.trial import BENCHMARKS

PROGRESS_SECONDS = 5.0
MICROSECONDS = 1e6
GIGA = 1e9

PLOT_SUFFIXES = (".pdf", ".png", ".svg")
PANEL_INCHES = (5.5, 4)
DOTS_PER_INCH = 130
MOST_TICKS = 8
UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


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


def plot_obstacle(path: Path) -> str | None:
    """Say why no plot could be written, and leave `path` as it was."""
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        return f"--plot needs matplotlib, from the extra hpccoll[plot]: {error}"
    try:
        is_new = not path.exists()
        path.open("ab").close()
        if is_new:
            path.resolve().unlink()
    except OSError as error:
        return f"--plot cannot write {path}: {error.strerror}"
    return None


def draw_plot(setting: dict[str, Any], rows: list[dict[str, Any]]) -> Any:
    """Return a figure of time against size, and of the speed-up if MPI was timed too."""
    compares = "speedup" in rows[0]
    panels = 2 if compares else 1
    width, height = PANEL_INCHES
    figure = importlib.import_module("matplotlib.figure").Figure(
        figsize=(width * panels, height), dpi=DOTS_PER_INCH, layout="constrained"
    )
    title = "{collective}, ranks: {ranks}, nodes: {nodes}".format_map(setting)
    figure.suptitle(f"{title}\n{rows[0]['type']}, {setting['arrays']}, {setting['mpi']}")

    times = _add_panel(figure, panels, 1, rows)
    times.set(ylabel="time (µs)", yscale="log")
    times.plot([row["time_us"] for row in rows], "o-", label="hpccoll")
    if compares:
        times.plot([row["mpi_time_us"] for row in rows], "s--", label=setting["mpi"])
        speedups = _add_panel(figure, panels, 2, rows)
        speedups.plot([row["speedup"] for row in rows], "o-")
        speedups.axhline(1, color="gray", linestyle="--")
        speedups.set(ylabel="speed-up over MPI", ylim=(0, None))
    times.legend()
    return figure


def _add_panel(figure: Any, panels: int, number: int, rows: list[dict[str, Any]]) -> Any:
    """Sizes grow by a factor, so even spacing is a logarithmic axis that also has room for 0."""
    axes = figure.add_subplot(1, panels, number)
    ticks = range(0, len(rows), -(-len(rows) // MOST_TICKS))
    axes.set_xticks(ticks, [_label(rows[tick]["size"]) for tick in ticks], fontsize="small")
    axes.set_xlabel("size")
    axes.grid(alpha=0.3)
    return axes


def _label(nbytes: int) -> str:
    unit, scale = next((pair for pair in UNITS if nbytes >= pair[1]), ("B", 1))
    return f"{nbytes / scale:.4g} {unit}"
