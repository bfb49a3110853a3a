"""The element types, and the ops that apply to each."""

import sys
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]


def _dtypes(*names: Any) -> tuple[DType, ...]:
    return tuple(np.dtype(name) for name in names)


BYTE = np.dtype("uint8")
FLOAT32 = np.dtype("float32")
HALVES = _dtypes("float16", ml_dtypes.bfloat16)
FLOATS = (*HALVES, *_dtypes("float32", "float64"))
COMPLEXES = _dtypes("complex64", "complex128")
INTEGERS = _dtypes("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
REDUCIBLE = (*INTEGERS, *FLOATS, *COMPLEXES)

DTYPES_OF_OP = {
    "sum": REDUCIBLE,
    "prod": REDUCIBLE,
    "min": INTEGERS + FLOATS,
    "max": INTEGERS + FLOATS,
    "mean": FLOATS + COMPLEXES,
    "band": INTEGERS,
    "bor": INTEGERS,
    "bxor": INTEGERS,
    "land": REDUCIBLE,
    "lor": REDUCIBLE,
}
OPS = tuple(DTYPES_OF_OP)
_DEFINED = {(op, dtype) for op, dtypes in DTYPES_OF_OP.items() for dtype in dtypes}


def native(dtype: DType) -> DType:
    """Return `dtype` in this machine's byte order, which is how elements travel."""
    swapped = not dtype.isnative or dtype.fields is not None  # `isnative` overlooks subarrays
    return dtype.newbyteorder("=") if swapped else dtype


def travels_as_is(dtype: DType) -> bool:
    """A record's gaps may be fields that a view has left out, and must not be written."""
    return dtype.isnative if dtype.fields is None else native(dtype) == dtype and _is_dense(dtype)


def _is_dense(dtype: DType) -> bool:
    if dtype.base.fields is None:
        return True
    fields = [field for field, *_ in dtype.base.fields.values()]
    return sum(f.itemsize for f in fields) == dtype.base.itemsize and all(map(_is_dense, fields))


def identity(op: str, dtype: DType) -> Any:
    """Return the value that `op` leaves others unchanged by."""
    if op in ("min", "max"):
        lowest, highest = _extremes(dtype)
        return np.array(highest if op == "min" else lowest, dtype)
    value = np.array(op in ("prod", "land")).astype(dtype)
    return ~value if op == "band" else value


def _extremes(dtype: DType) -> tuple[float, float]:
    if dtype in FLOATS:
        return -np.inf, np.inf
    return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def op_name(op: object, dtype: DType) -> str:
    """Return the name of the op that `op` stands for, if it can reduce elements of `dtype`."""
    name = op.lower() if isinstance(op, str) else _mpi_op_name(op)
    if name not in DTYPES_OF_OP:
        raise ValueError(f"op must be one of {', '.join(OPS)}, not {op!r}")
    if (name, dtype) in _DEFINED:
        return name
    if dtype not in REDUCIBLE:
        names = ", ".join(map(str, REDUCIBLE))
        raise TypeError(f"x has dtype {dtype}, which cannot be reduced; these can: {names}")
    raise TypeError(f"op {name!r} is not defined for x's dtype, {dtype}")


def _mpi_op_name(op: object) -> str:
    # Whoever holds an MPI.Op has imported MPI, and importing it here would start it.
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(op, mpi.Op):
        raise TypeError(f"op must be a name such as 'sum', or an MPI.Op, not {type(op).__name__}")
    for name in OPS:
        if op == getattr(mpi, name.upper(), None):
            return name
    raise ValueError(f"op is an MPI.Op that matches none of {', '.join(OPS)}")
