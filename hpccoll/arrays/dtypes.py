"""The element types, the ops that apply to each, and the ops that users define."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from hpccoll_kernels.pairs import EXACT_PAIR
from hpccoll_kernels.user_op import UserOp

DType: TypeAlias = np.dtype[Any]


def named(name: str) -> DType:
    """Importing ml_dtypes takes most of a second, so it waits until one of its types is wanted."""
    if name not in np.sctypeDict:
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


@lru_cache
def _native_name(dtype: DType) -> str | None:
    return dtype.name if dtype.isnative else None


class DTypes:
    """A set of dtypes, known by name."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def __contains__(self, dtype: DType) -> bool:
        return _native_name(dtype) in self.names

    def __iter__(self) -> Iterator[DType]:
        return map(named, self.names)

    def __add__(self, other: "DTypes") -> "DTypes":
        return DTypes(*self.names, *other.names)


BYTE = np.dtype("uint8")
FLOAT32 = np.dtype("float32")
HALVES = DTypes("float16", "bfloat16")
FLOATS = HALVES + DTypes("float32", "float64")
COMPLEXES = DTypes("complex64", "complex128")
INTEGERS = DTypes("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
REDUCIBLE = INTEGERS + FLOATS + COMPLEXES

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
LOCATING_OPS = ("minloc", "maxloc")  # on records of a value and its index
LOCATED_VALUES = INTEGERS + DTypes("float32", "float64")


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
    if op in LOCATING_OPS:
        record: Any = np.zeros((), dtype)
        first, index, *_ = dtype.names or ()
        record[first] = identity(op.removesuffix("loc"), dtype[first])
        record[index] = identity("min", dtype[index])
        return record
    if op in ("min", "max"):
        lowest, highest = _extremes(dtype)
        return np.array(highest if op == "min" else lowest, dtype)
    value = np.array(op in ("prod", "land")).astype(dtype)
    return ~value if op == "band" else value


def _extremes(dtype: DType) -> tuple[float, float]:
    if dtype in FLOATS:
        return -np.inf, np.inf
    return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def check_op(op: object) -> str:
    """Return the name of the op that `op` stands for."""
    name = op if isinstance(op, UserOp) else _name_of(op)
    if name not in (*OPS, *LOCATING_OPS) and not isinstance(op, UserOp):
        raise ValueError(f"op must be one of {', '.join(OPS + LOCATING_OPS)}, not {op!r}")
    return name


def op_name(op: object, dtype: DType) -> str:
    """Like `check_op`, and check that it can reduce elements of `dtype`."""
    name = check_op(op)
    if name in LOCATING_OPS:
        _check_located(name, dtype)
        return name
    if dtype in DTYPES_OF_OP.get(name, REDUCIBLE):
        return name
    if dtype not in REDUCIBLE:
        names = ", ".join(REDUCIBLE.names)
        raise TypeError(f"x has dtype {dtype}, which cannot be reduced; these can: {names}")
    raise TypeError(f"op {name!r} is not defined for x's dtype, {dtype}")


def is_locating(op: object) -> bool:
    return not isinstance(op, UserOp) and _name_of(op) in LOCATING_OPS


def _check_located(op: str, dtype: DType) -> None:
    fields = [dtype[name] for name in dtype.names or ()]
    is_pair = len(fields) == 2 and fields[0] in LOCATED_VALUES and fields[1].kind in "iu"
    if not (is_pair or dtype == EXACT_PAIR):
        raise TypeError(
            f"op {op!r} takes a (value, index) tuple, or a structured array whose two fields are "
            f"an integer, float32 or float64 and then an integer; x has dtype {dtype}"
        )


def _name_of(op: object) -> str:
    if isinstance(op, str):
        return sys.intern(op.lower())  # programs are cached by identity
    # Whoever holds an MPI.Op has imported MPI, and importing it here would start it.
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(op, mpi.Op):
        kind = type(op).__name__
        raise TypeError(f"op must be a name such as 'sum', an MPI.Op or a reduction(f), not {kind}")
    for name in OPS + LOCATING_OPS:
        if op == getattr(mpi, name.upper(), None):
            return name
    raise ValueError(f"op is an MPI.Op that matches none of {', '.join(OPS)}")


def reduction(f: Callable[[Any, Any], Any]) -> UserOp:
    """Return an op for an associative, commutative `f(a, b)` on two elements.

    The op keeps the values that `f`'s globals and closure have now. Numba compiles it when it is
    first used on each dtype, and its result is cast to that dtype.
    """
    if not callable(f):
        raise TypeError(f"f must be a function of two numbers, not {type(f).__name__}")
    if inspect.isfunction(f):
        try:
            inspect.signature(f).bind("a", "b")
        except TypeError as error:
            raise TypeError(f"f must be a function of two numbers: {error}") from None
    return UserOp(f)
