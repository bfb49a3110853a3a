"""Draws the README's plot: all-reduce's speed-up by size, on each MPI."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from speedups import SIZES, Samples, medians

# The background is clear, so each colour must stand out from both white and black.
INK = "#7d8590"
STYLES = (("#2f81f7", "o"), ("#db6d28", "s"), ("#2da44e", "^"))
LOOK = {
    **dict.fromkeys(["text.color", "xtick.color", "ytick.color"], INK),
    **dict.fromkeys(["axes.edgecolor", "axes.labelcolor", "grid.color"], INK),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    "svg.fonttype": "none",
    "svg.hashsalt": "hpccoll",  # the same figures give the same file
}


def lower_speedups(samples: Samples) -> dict[str, dict[str, float]]:
    """By MPI and size, the lower of the speed-ups with the cores near and far."""
    lowest: dict[str, dict[str, float]] = {}
    for series, pairs in medians(samples).items():
        for size, pair in pairs.items():
            if series.case == "all_reduce" and pair is not None:
                ours, theirs = pair
                by_size = lowest.setdefault(series.library, {})
                by_size[size] = min(theirs / ours, by_size.get(size, float("inf")))
    return lowest


@rc_context(LOOK)
def draw(samples: Samples, path: Path) -> None:
    figure = Figure(figsize=(6.8, 3.2), dpi=130, layout="constrained")
    axes = figure.add_subplot()
    lines = zip(lower_speedups(samples).items(), STYLES, strict=False)
    for (library, by_size), (colour, marker) in lines:
        speedups = [by_size.get(size, float("nan")) for size in SIZES]
        axes.plot(SIZES, speedups, color=colour, marker=marker, label=library)
    axes.axhline(1, color=INK, linestyle="--", linewidth=1, label="as fast as MPI")
    axes.set(title="all_reduce of float32 on two ranks", ylabel="speed-up over MPI", ylim=(0, None))
    axes.grid(axis="y", alpha=0.25)
    figure.legend(loc="outside lower center", ncols=len(STYLES) + 1, columnspacing=1)
    figure.savefig(path, transparent=True, metadata={"Date": None})
