"""The datatypes and ops that are reduced here: only pairs that the MPI standard allows."""

from functools import cache
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from hpccoll.arrays.dtypes import BYTE, DType

ARITHMETIC = ("sum", "prod")
ORDERING = ("min", "max")
BITWISE = ("band", "bor", "bxor")
LOGICAL = ("land", "lor")
ALL_OPS = ARITHMETIC + ORDERING + BITWISE + LOGICAL
OPS_OF_KIND = {"b": LOGICAL, "c": ARITHMETIC, "f": ARITHMETIC + ORDERING}


class Op(NamedTuple):
    op: MPI.Op
    name: str


class Element(NamedTuple):
    datatype: MPI.Datatype
    dtype: DType
    ops: tuple[str, ...]
    is_inferred: bool  # mpi4py gives arrays of `dtype` this datatype


def _element(datatype: MPI.Datatype, is_inferred: bool, code: str) -> Element:
    dtype = np.dtype(code)
    return Element(datatype, dtype, OPS_OF_KIND.get(dtype.kind, ALL_OPS), is_inferred)


@cache
def list_elements() -> list[Element]:
    """The lean entry searches them in this order. MPI must have been started."""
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
    elements.append(Element(MPI.BYTE, BYTE, BITWISE, False))
    for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"):
        elements.append(_element(getattr(MPI, f"{name.upper()}_T"), False, name))
    # Python programs often give these for NumPy's types, on some ranks or on all.
    aliases = [
        (MPI.DOUBLE_COMPLEX, "D"),
        (MPI.COMPLEX, "F"),
        (MPI.DOUBLE_PRECISION, "d"),
        (MPI.REAL8, "d"),
        (MPI.REAL4, "f"),
    ]
    elements += [_element(datatype, False, code) for datatype, code in aliases]
    return [e for e in elements if e.datatype and e.datatype.size == e.dtype.itemsize]


@cache
def _elements_by_handle() -> dict[int, Element]:
    return {element.datatype.handle: element for element in reversed(list_elements())}


_OPS = [Op(getattr(MPI, name.upper()), name) for name in ALL_OPS]
_OP_OF_HANDLE = {entry.op.handle: entry for entry in _OPS}


def find_element(datatype: MPI.Datatype) -> Element | None:
    return _elements_by_handle().get(datatype.handle)


def find_op(op: object) -> Op | None:
    return _OP_OF_HANDLE.get(op.handle) if isinstance(op, MPI.Op) else None
