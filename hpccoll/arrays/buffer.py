"""The one description of an array, wherever it lives, and counts of its rows."""

import math
import operator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import DType, native, travels_as_is

NOTHING = np.empty(0, np.uint8)  # what a barrier reduces


class Buffer(NamedTuple):
    address: int  # of the first element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    writable: bool
    owner: Any  # keeps the memory alive: a NumPy view on the host, the array itself on a GPU
    on_device: bool = False
    stream: int | None = None  # the CUDA stream on which the array may still be being written
    array: Any = None  # as the program passed it, unless the memory is hpccoll's own

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_plain(self) -> bool:
        """Whether the engine can use it where it lies: C order, aligned, native byte order."""
        if self.size == 0:
            return True
        if not self.on_device:
            flags = self.owner.flags
            return bool(flags.c_contiguous and flags.aligned and travels_as_is(self.dtype))
        dense = dense_strides(self.shape, self.dtype.itemsize)
        axes = zip(self.shape, self.strides, dense, strict=True)
        in_order = all(length == 1 or stride == wanted for length, stride, wanted in axes)
        is_aligned = self.address % self.dtype.alignment == 0
        return in_order and is_aligned

    def reshaped(self, shape: tuple[int, ...]) -> "Buffer":
        """Give a plain buffer another shape."""
        if not self.on_device:
            return host_buffer(self.owner.reshape(shape))
        return self._replace(shape=shape, strides=dense_strides(shape, self.dtype.itemsize))

    def part(self, start: int, stop: int, axis: int = 0) -> "Buffer":
        if not self.on_device:
            return host_buffer(self.owner[(*[slice(None)] * axis, slice(start, stop))])
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return self._replace(address=self.address + start * self.strides[axis], shape=shape)

    def shares_memory(self, other: "Buffer") -> bool:
        return bool(np.shares_memory(_outline(self), _outline(other)))


class Template(NamedTuple):
    """What it takes to make an array like another, on this rank or on a different one."""

    shape: tuple[int, ...]
    dtype: DType
    is_torch: bool
    on_device: bool


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Return the strides of a C-ordered array."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def host_buffer(array: NDArray[Any]) -> Buffer:
    return Buffer(
        array.ctypes.data, array.shape, array.strides, array.dtype, array.flags.writeable, array
    )


def check_writable(buffer: Buffer, name: str) -> None:
    if not buffer.writable:
        raise ValueError(f"{name} is read-only, but the result must be written to it")
    axes = zip(buffer.shape, buffer.strides, strict=True)
    if buffer.nbytes and any(length > 1 and stride == 0 for length, stride in axes):
        raise ValueError(f"{name} repeats its elements (a stride is 0), so it cannot hold a result")


def check_output(out: Buffer, like: Buffer | Template, size: int) -> None:
    """Raise unless `out` can take a result of `size` elements."""
    if out.on_device != like.on_device:
        raise TypeError("x and out must both be host arrays, or both be device arrays")
    if native(out.dtype) != native(like.dtype):
        raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {like.dtype}")
    if out.size != size:
        raise ValueError(f"out has {out.size} elements, but the result has {size}")
    check_writable(out, "out")


def check_apart(out: Buffer, x: Buffer, own_offset: int = 0) -> None:
    """Allow no overlap but `x` itself, or the smaller one `own_offset` bytes into the larger."""
    if (out.address, out.shape, out.strides) == (x.address, x.shape, x.strides):
        return
    inner, outer = (x, out) if x.size < out.size else (out, x)
    if inner.address - outer.address == own_offset and x.is_plain and out.is_plain:
        return
    if out.shares_memory(x):
        raise ValueError("out overlaps x; pass x itself to work in place, or separate memory")


def without_repeats(buffers: list[Buffer], names: list[str] | None = None) -> list[Buffer]:
    repeats = find_repeats(buffers, names)
    return [buffer for index, buffer in enumerate(buffers) if index not in repeats]


def find_repeats(buffers: list[Buffer], names: list[str] | None = None) -> dict[int, int]:
    """Map each that has an earlier one's elements to that one. Any other overlap is an error."""
    footprints = {
        index: _footprint(buffer) for index, buffer in enumerate(buffers) if buffer.nbytes
    }
    repeats = {}
    within_reach: list[int] = []
    for index in sorted(footprints, key=lambda index: footprints[index].start):
        footprint = footprints[index]
        within_reach = [other for other in within_reach if footprints[other].stop > footprint.start]
        for other in within_reach:
            if footprints[other] == footprint:
                repeats[index] = other
                break
            if buffers[other].shares_memory(buffers[index]):
                pair = sorted((other, index))
                first, second = (names[each] if names else f"arrays[{each}]" for each in pair)
                raise ValueError(f"{first} and {second} overlap in part, or differ in dtype")
        else:
            within_reach.append(index)
    return dict(sorted(repeats.items()))


class _Footprint(NamedTuple):
    """The elements of an array, whatever their order and shape."""

    start: int
    stop: int
    dtype: DType
    axes: list[tuple[int, int]]  # stride and length, from the innermost


def _footprint(buffer: Buffer) -> _Footprint:
    given = [axis for axis in zip(buffer.strides, buffer.shape, strict=True) if axis[1] > 1]
    start = buffer.address + sum(min(stride, 0) * (length - 1) for stride, length in given)
    axes: list[tuple[int, int]] = []
    for stride, length in sorted((abs(stride), length) for stride, length in given):
        if axes and math.prod(axes[-1]) == stride:
            axes[-1] = axes[-1][0], axes[-1][1] * length
        else:
            axes.append((stride, length))
    last = start + sum(stride * (length - 1) for stride, length in axes)
    return _Footprint(start, last + buffer.dtype.itemsize, buffer.dtype, axes)


def _outline(buffer: Buffer) -> NDArray[Any]:
    """Return an array that covers the same addresses. A device's must never be read."""
    if not buffer.on_device:
        return np.asarray(buffer.owner)
    return view_of_addresses(buffer) if buffer.size else np.empty(0)


def view_of_addresses(buffer: Buffer) -> NDArray[np.void]:
    interface = {
        "version": 3,
        "data": (buffer.address, False),
        "shape": buffer.shape,
        "strides": buffer.strides,
        "typestr": f"|V{buffer.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=buffer.owner))


def rows_of(array: Buffer | Template) -> int:
    return array.shape[0] if array.shape else 1


def split_evenly(rows: int, size: int) -> list[int]:
    """Split as `numpy.array_split` does."""
    share, extra = divmod(rows, size)
    return [share + 1] * extra + [share] * (size - extra)


def check_counts(name: str, counts: Any, size: int) -> list[int]:
    try:
        checked = list(map(operator.index, counts if type(counts) is list else _entries_of(counts)))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, not {counts!r}") from None
    if len(checked) != size:
        raise ValueError(f"{name} needs one count for each of {size} ranks, but has {len(checked)}")
    if min(checked) < 0:
        rank = checked.index(min(checked))
        raise ValueError(f"{name} must not be negative, but {name}[{rank}] is {checked[rank]}")
    return checked


def _entries_of(counts: Any) -> Any:
    entries = counts.tolist() if hasattr(counts, "tolist") else counts
    if isinstance(entries, str | bytes | dict | set):
        raise TypeError
    return entries


def divide_rows(name: str, counts: Any, rows: int, size: int) -> list[int]:
    """Return the counts into which `rows` rows of `x` are divided."""
    if counts is None:
        return split_evenly(rows, size)
    checked = check_counts(name, counts, size)
    if sum(checked) != rows:
        raise ValueError(f"{name} add up to {sum(checked)}, but x has {rows} rows")
    return checked
