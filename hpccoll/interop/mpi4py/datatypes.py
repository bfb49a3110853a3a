"""MPI's ops and datatypes: those that reductions are taken over for, and boxes for the packer."""

import ctypes
import functools
import struct
from typing import NamedTuple

from mpi4py import MPI

from hpccoll.interop.mpi4py.layout import OBJECT_HEADER_BYTES, TypeMap
from hpccoll.native import signals
from hpccoll.native.layout import MOST_LOOPS, Box

ARITHMETIC = ("sum", "prod")
ORDERING = ("min", "max")
BITWISE = ("band", "bor", "bxor")
LOGICAL = ("land", "lor")
ALL_OPS = ARITHMETIC + ORDERING + BITWISE + LOGICAL
LOCATING = ("minloc", "maxloc")
CODES_OF_PAIR = {
    "DOUBLE_INT": "di",
    "FLOAT_INT": "fi",
    "LONG_INT": "li",
    "TWOINT": "ii",
    "SHORT_INT": "hi",
}
COMPLEX_CODES = "DF"
OPS_OF_CODE = {
    "?": LOGICAL,
    **dict.fromkeys(COMPLEX_CODES, ARITHMETIC),
    **dict.fromkeys("df", ARITHMETIC + ORDERING),
}
CODE_OF_BITS = {8: "b", 16: "h", 32: "i", 64: "q"}


class Op(NamedTuple):
    op: MPI.Op
    name: str


class Element(NamedTuple):
    datatype: MPI.Datatype
    code: str  # NumPy's, for the dtype or for each field of a pair
    itemsize: int
    ops: tuple[str, ...]
    is_inferred: bool  # mpi4py gives arrays of that dtype this datatype

    @property
    def value_bytes(self) -> int:
        """The length of the first field if it is a pair with a gap, and otherwise 0."""
        return struct.calcsize(self.code[0]) if self.datatype.size < self.itemsize else 0

    @property
    def scan_ops(self) -> tuple[str, ...]:
        """MPI's scans hand a lone integer on as it is, but ours would make it a truth value."""
        return self.ops if self.ops == LOGICAL else tuple(set(self.ops) - set(LOGICAL))


def _element(datatype: MPI.Datatype, is_inferred: bool, code: str) -> Element:
    itemsize = struct.calcsize(2 * code.lower() if code in COMPLEX_CODES else code)
    return Element(datatype, code, itemsize, OPS_OF_CODE.get(code, ALL_OPS), is_inferred)


@functools.cache
def list_elements() -> list[Element]:
    """The compiled entry searches them in this order. MPI must have been started."""
    inferred = {
        "d": MPI.DOUBLE,
        "l": MPI.LONG,
        "f": MPI.FLOAT,
        "i": MPI.INT,
        "B": MPI.UNSIGNED_CHAR,
        "D": MPI.C_DOUBLE_COMPLEX,
        "F": MPI.C_FLOAT_COMPLEX,
        "?": MPI.C_BOOL,
        "q": MPI.LONG_LONG,
        "h": MPI.SHORT,
        "b": MPI.SIGNED_CHAR,
        "L": MPI.UNSIGNED_LONG,
        "Q": MPI.UNSIGNED_LONG_LONG,
        "I": MPI.UNSIGNED,
        "H": MPI.UNSIGNED_SHORT,
    }
    elements = [_element(datatype, True, code) for code, datatype in inferred.items()]
    elements.append(_element(MPI.BYTE, False, "B")._replace(ops=BITWISE))
    for bits, code in CODE_OF_BITS.items():
        elements.append(_element(getattr(MPI, f"INT{bits}_T"), False, code))
        elements.append(_element(getattr(MPI, f"UINT{bits}_T"), False, code.upper()))
    # Python programs often give these for NumPy's types, on some ranks or on all.
    aliases = [
        (MPI.DOUBLE_COMPLEX, "D"),
        (MPI.COMPLEX, "F"),
        (MPI.DOUBLE_PRECISION, "d"),
        (MPI.REAL8, "d"),
        (MPI.REAL4, "f"),
    ]
    elements += [_element(datatype, False, code) for datatype, code in aliases]
    elements = [e for e in elements if e.datatype and e.datatype.size == e.itemsize]
    # It has no ops, and is listed so that the compiled entry is quick to pass it on.
    elements.append(Element(MPI.LONG_DOUBLE, "g", MPI.LONG_DOUBLE.size, (), is_inferred=True))
    for name, codes in CODES_OF_PAIR.items():
        datatype, itemsize = getattr(MPI, name), struct.calcsize(f"{codes}0{codes[0]}")
        if datatype and datatype.extent == itemsize:
            elements.append(Element(datatype, codes, itemsize, LOCATING, is_inferred=False))
    return elements


@functools.cache
def _elements_by_handle() -> dict[int, Element]:
    return {element.datatype.handle: element for element in reversed(list_elements())}


OPS = [Op(getattr(MPI, name.upper()), name) for name in ALL_OPS + LOCATING]
_OP_OF_HANDLE = {entry.op.handle: entry for entry in OPS}


def find_element(datatype: MPI.Datatype) -> Element | None:
    return _elements_by_handle().get(datatype.handle)


def find_op(op: object) -> Op | None:
    return _OP_OF_HANDLE.get(op.handle) if isinstance(op, MPI.Op) else None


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
