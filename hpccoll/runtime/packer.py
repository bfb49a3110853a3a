"""Copies between fixed host arrays of any strides, planned once and made in one compiled call."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.buffer import Buffer
from hpccoll.native import machine_code
from hpccoll.native.packer_layout import Line

FEWEST_RUNS = 16  # in a line, if the array allows, so that the table is small beside the data

Side = Literal["target", "source"]
_Kernel = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)


class StridedCopies:
    def __init__(self, pairs: Sequence[tuple[Buffer, Buffer]], in_order_of: Side) -> None:
        """Each (target, source) has one shape and dtype, and is not empty.

        The lines of all pairs are taken in one pass over the side `in_order_of`. Opposite faces of
        an array's innermost axis share their cache lines, which are then fetched only once.
        """
        self._pairs = pairs  # which keep the memory alive
        tables = [_lines_of(target, source, in_order_of) for target, source in pairs]
        lines = np.concatenate([np.empty(0, Line), *tables])
        self._lines = lines[np.argsort(lines[in_order_of], kind="stable")]
        self.address, self.count = self._lines.ctypes.data, len(lines)
        self._copy_lines = load_kernel("copy_table")

    def run(self) -> None:
        if self.count:
            self._copy_lines(self.address, self.count)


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


def load_kernel(name: str) -> Callable[[int, int], int]:
    return _Kernel(machine_code.address_of("runtime.compiled.packer", name))
