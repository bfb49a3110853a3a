"""The one description of an array, wherever it lives."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import DType, native


class Buffer(NamedTuple):
    address: int  # of the first element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    writable: bool
    owner: Any  # keeps the memory alive; on the host, a NumPy view of it
    on_device: bool = False
    stream: int | None = None  # the CUDA stream on which the array may still be being written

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
        dense = dense_strides(self.shape, self.dtype.itemsize)
        axes = zip(self.shape, self.strides, dense, strict=True)
        in_order = all(length == 1 or stride == wanted for length, stride, wanted in axes)
        is_aligned = self.address % self.dtype.alignment == 0
        return in_order and is_aligned and native(self.dtype) == self.dtype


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


def check_output(out: Buffer, x: Buffer) -> None:
    """Raise unless `out` can take a result that is like `x`."""
    if out.on_device != x.on_device:
        raise TypeError("x and out must both be host arrays, or both be device arrays")
    if native(out.dtype) != native(x.dtype):
        raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {x.dtype}")
    if out.size != x.size:
        raise ValueError(f"out has {out.size} elements, but the result has {x.size}")
    check_writable(out, "out")
    if not _are_same_elements(out, x) and np.shares_memory(_outline(out), _outline(x)):
        raise ValueError("out overlaps x; pass x itself to work in place, or separate memory")


def _are_same_elements(a: Buffer, b: Buffer) -> bool:
    same_layout = (a.shape, a.strides) == (b.shape, b.strides) or (a.is_plain and b.is_plain)
    return a.address == b.address and same_layout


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
    return np.asarray(SimpleNamespace(__array_interface__=interface))
