"""Plans copies between fixed host arrays of any strides, as a table for the compiled packer."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.buffer import Buffer
from hpccoll.native.packer_layout import Line

FEWEST_RUNS = 16  # in a line, if the array allows, so that the table is small beside the data

Side = Literal["target", "source"]
Pairs = list[tuple[Buffer, Buffer]]  # each is a target and its source


def lines_for(pairs: Pairs, in_order_of: Side) -> NDArray[Any]:
    """Each pair has one shape and dtype, and is not empty.

    The lines of all pairs are taken in one pass over the side `in_order_of`. Opposite faces of an
    array's innermost axis share their cache lines, which are then fetched only once.
    """
    tables = [_lines_of(target, source, in_order_of) for target, source in pairs]
    lines = np.concatenate([np.empty(0, Line), *tables])
    return lines[np.argsort(lines[in_order_of], kind="stable")]


def _lines_of(target: Buffer, source: Buffer, in_order_of: Side) -> NDArray[Any]:
    shape = source.shape
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    run_bytes = source.dtype.itemsize
    for axis in sorted(axes, key=lambda axis: source.strides[axis]):
        if target.strides[axis] == source.strides[axis] == run_bytes:
            run_bytes *= shape[axis]
            axes.remove(axis)

    lines = np.zeros(1, Line)
    lines["target"], lines["source"] = target.address, source.address
    lines["runs"], lines["run_bytes"] = 1, run_bytes
    if axes:
        strides = target.strides if in_order_of == "target" else source.strides
        inner = min(axes, key=lambda axis: (-min(shape[axis], FEWEST_RUNS), abs(strides[axis])))
        axes.remove(inner)
        lines["runs"] = shape[inner]
        lines["target_step"], lines["source_step"] = target.strides[inner], source.strides[inner]
    for axis in axes:
        indices = np.tile(np.arange(shape[axis]), len(lines))
        lines = np.repeat(lines, shape[axis])
        lines["target"] += indices * target.strides[axis]
        lines["source"] += indices * source.strides[axis]
    return lines
