"""The predefined ops and datatypes that reductions are taken over for."""

import struct
from functools import cache
from typing import NamedTuple

from mpi4py import MPI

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


@cache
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


@cache
def _elements_by_handle() -> dict[int, Element]:
    return {element.datatype.handle: element for element in reversed(list_elements())}


OPS = [Op(getattr(MPI, name.upper()), name) for name in ALL_OPS + LOCATING]
_OP_OF_HANDLE = {entry.op.handle: entry for entry in OPS}


def find_element(datatype: MPI.Datatype) -> Element | None:
    return _elements_by_handle().get(datatype.handle)


def find_op(op: object) -> Op | None:
    return _OP_OF_HANDLE.get(op.handle) if isinstance(op, MPI.Op) else None
