"""Plans a visit to every element of one or two strided arrays, in any order that suits memory."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

BOX_AXES = 3
SHORT_ROW = 8  # shorter rows cost more to start than to add up


class Axis(NamedTuple):
    length: int
    x_stride: int  # in bytes
    y_stride: int


class Walk(NamedTuple):
    """A kernel covers the `box`, whose axes are rows' elements, rows, and planes of rows."""

    box: tuple[Axis, ...]
    outer: tuple[Axis, ...]

    def corners(self, x: int, y: int) -> Iterator[tuple[int, int]]:
        """Yield the addresses at which each box starts."""
        for indices in itertools.product(*(range(axis.length) for axis in self.outer)):
            x_corner, y_corner = x, y
            for index, axis in zip(indices, self.outer, strict=True):
                x_corner += index * axis.x_stride
                y_corner += index * axis.y_stride
            yield x_corner, y_corner


def plan(shape: Sequence[int], x_strides: Sequence[int], y_strides: Sequence[int]) -> Walk:
    given = (axis for axis in map(Axis, shape, x_strides, y_strides) if axis.length != 1)
    axes = _merged(sorted(given, key=lambda axis: abs(axis.x_stride) + abs(axis.y_stride)))
    if len(axes) > 1 and axes[0].length < min(SHORT_ROW, axes[1].length):
        axes[0], axes[1] = axes[1], axes[0]
    outer = []
    while len(axes) > BOX_AXES:
        shortest = min(range(1, len(axes)), key=lambda index: axes[index].length)
        outer.append(axes.pop(shortest))
    padding = [Axis(1, 0, 0)] * (BOX_AXES - len(axes))
    return Walk((*axes, *padding), tuple(outer))


def _merged(axes: list[Axis]) -> list[Axis]:
    """Join each axis to the one before it, if it goes on where that one ends."""
    merged = axes[:1]
    for axis in axes[1:]:
        length, x_stride, y_stride = merged[-1]
        if (axis.x_stride, axis.y_stride) == (length * x_stride, length * y_stride):
            merged[-1] = Axis(length * axis.length, x_stride, y_stride)
        else:
            merged.append(axis)
    return merged
