"""Turns MPI's datatypes into boxes for the packer, and keeps each for as long as its datatype."""

import ctypes
import functools
from typing import NamedTuple

from mpi4py import MPI

from hpccoll.interop.mpi4py.layout import OBJECT_HEADER_BYTES, TypeMap
from hpccoll.native import signals
from hpccoll.native.layout import MOST_LOOPS, Box

HANDLE_MASK = (1 << min(8 * MPI._sizeof(MPI.Datatype), 63)) - 1
BOX_COMBINERS = [
    getattr(MPI, f"COMBINER_{name}")
    for name in ("DUP", "RESIZED", "CONTIGUOUS", "VECTOR", "HVECTOR", "SUBARRAY")
]

addresses: dict[int, int] = {}  # of the type maps, by handle. Compiled code reads it
_type_maps: dict[int, TypeMap | None] = {}  # None for a datatype that is no box


class Shape(NamedTuple):
    offset: int
    run_bytes: int
    loops: tuple[tuple[int, int], ...] = ()  # each length and stride, from the innermost

    def repeated(self, count: int, stride: int) -> "Shape":
        """Loops that follow on from each other become one."""
        if count == 1:
            return self
        if not self.loops and stride == self.run_bytes:
            return self._replace(run_bytes=count * self.run_bytes)
        if self.loops and stride == self.loops[-1][0] * self.loops[-1][1]:
            length, inner_stride = self.loops[-1]
            return self._replace(loops=(*self.loops[:-1], (count * length, inner_stride)))
        return self._replace(loops=(*self.loops, (count, stride)))


def handles_are_as_expected() -> bool:
    """Compiled code reads them from just behind an object's header."""
    return MPI._sizeof(MPI.Op) == MPI._sizeof(MPI.Datatype) and all(
        MPI._addressof(each) == id(each) + OBJECT_HEADER_BYTES for each in (MPI.SUM, MPI.BYTE)
    )


def learn(datatype: MPI.Datatype) -> None:
    """It must be valid and committed."""
    handle = datatype.handle & HANDLE_MASK
    if handle in _type_maps:
        return
    shape, type_map = _shape_of(datatype), None
    if shape is not None and len(shape.loops) < MOST_LOOPS and datatype.extent > 0:
        box = Box(shape.offset, shape.run_bytes, len(shape.loops))
        box.loops[: 2 * len(shape.loops)] = [number for loop in shape.loops for number in loop]
        type_map = TypeMap(datatype.size, datatype.extent, box)
    if not datatype.is_predefined:
        datatype.Set_attr(_keyval(), handle)
    _type_maps[handle] = type_map
    if type_map is not None:
        addresses[handle] = ctypes.addressof(type_map)


@functools.cache
def _keyval() -> int:
    return MPI.Datatype.Create_keyval(delete_fn=_on_free)


def _on_free(_datatype: MPI.Datatype, _key: int, handle: int) -> None:
    def forget() -> None:
        addresses.pop(handle, None)
        _type_maps.pop(handle, None)

    signals.finalize(forget)  # MPI would turn a handler's exception into one of its own


def _shape_of(datatype: MPI.Datatype) -> Shape | None:
    if datatype.combiner == MPI.COMBINER_NAMED:
        return Shape(0, datatype.size) if datatype.size == datatype.extent else None
    if datatype.combiner not in BOX_COMBINERS:
        return None
    part, combiner, given = datatype.decode()
    try:
        inner, extent = _shape_of(part), part.extent
    finally:
        if not part.is_predefined:
            part.Free()
    if inner is None:
        return None
    if combiner in ("DUP", "RESIZED"):
        return inner
    if combiner == "CONTIGUOUS":
        return inner.repeated(given["count"], extent)
    if combiner in ("VECTOR", "HVECTOR"):
        stride = given["stride"] * (extent if combiner == "VECTOR" else 1)
        return inner.repeated(given["blocklength"], extent).repeated(given["count"], stride)
    axes = list(zip(given["sizes"], given["subsizes"], given["starts"], strict=True))
    for size, length, start in reversed(axes) if given["order"] == MPI.ORDER_C else axes:
        inner = inner._replace(offset=inner.offset + start * extent).repeated(length, extent)
        extent *= size
    return inner
