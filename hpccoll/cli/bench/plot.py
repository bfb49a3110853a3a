"""Draws the benchmark's results. Only this needs matplotlib, and only on rank 0."""

import importlib
from pathlib import Path
from typing import Any

SUFFIXES = (".pdf", ".png", ".svg")
PANEL_INCHES = (5.5, 4)
DOTS_PER_INCH = 130
MOST_TICKS = 8
UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


def obstacle(path: Path) -> str | None:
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


def draw(setting: dict[str, Any], rows: list[dict[str, Any]]) -> Any:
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
