"""The pickling `allreduce` and `bcast` on a group. Numbers travel as a kind and a value."""

import ctypes
import marshal
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import mpi4py
import numpy as np
from mpi4py import MPI

from hpccoll.engine.layout import WORD_BYTES
from hpccoll.engine.takeover_layout import (
    NOT_A_NUMBER,
    NUMBER_BYTES,
    OBJECT_HEADER_BYTES,
    PARCEL_BYTES,
    Kind,
    Method,
    Numbers,
    PickleHeader,
)
from hpccoll.interop.buffers import DECLINED, Buffers

ALLGATHER, BCAST = Method.Allgather, Method.Bcast
# In the orders of `PythonKind` and `Fold`.
PYTHON_TYPES = (float, int, bool, type(None))
OP_NAMES = ("SUM", "MIN", "MAX", "PROD", "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR")
NUMPY_TYPES = tuple(np.dtype(code).type for code in "dlfi?DFehbLIHB")

INLINE_BYTES = PARCEL_BYTES - 2 * WORD_BYTES
PICKLED = struct.Struct(f"qq{INLINE_BYTES}s")  # NOT_A_NUMBER, the length, and the start
NOT_REDUCED = object()

_STANDARD_PICKLE = MPI.Pickle()
_OPS = (ctypes.c_int64 * len(OP_NAMES))(*(id(getattr(MPI, name)) for name in OP_NAMES))
_KINDS = (Kind * (len(PYTHON_TYPES) + len(NUMPY_TYPES)))(
    *(Kind(id(kind), WORD_BYTES if kind is float else 0) for kind in PYTHON_TYPES),
    *(Kind(id(kind), np.dtype(kind).itemsize) for kind in NUMPY_TYPES),
)


@cache
def _objects_are_as_expected() -> bool:
    """Check what compiled code assumes. Another build of Python, NumPy or mpi4py may differ."""
    for number in (1.5, *(kind(3) for kind in NUMPY_TYPES)):
        value = np.asarray(number).tobytes()
        if ctypes.string_at(id(number) + OBJECT_HEADER_BYTES, len(value)) != value:
            return False
    dumps, loads = marshal.dumps, marshal.loads
    pickle = MPI.Pickle(dumps, loads)  # type: ignore[arg-type]
    header = PickleHeader.from_address(id(pickle))
    return np.little_endian and (header.dumps, header.loads) == (id(dumps), id(loads))


class Objects:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._enter = buffers.enter
        self._rank, size = buffers.rank, buffers.size
        self._own = np.zeros(NUMBER_BYTES, np.uint8)
        self._parcels = np.zeros(max(size * NUMBER_BYTES, PARCEL_BYTES), np.uint8)
        self._parcel = self._parcels[:PARCEL_BYTES]
        self._parcel_memory = self._parcel.data

        def column(dtype: Any, offset: int = WORD_BYTES) -> Any:
            return np.ndarray(size, dtype, self._parcels, offset, NUMBER_BYTES)

        self._kinds = column(np.int64, offset=0).data
        # For each kind, the parcels' values, as objects of that kind.
        self.values: list[Sequence[Any]] = [column(kind).data for kind in (float, int, bool)]
        self.values += [[None] * size, *map(column, NUMPY_TYPES)]
        # Without `fast_reduce`, mpi4py reduces in another order.
        has_our_order = bool(mpi4py.rc.fast_reduce)
        self._numbers = Numbers(
            entry=ctypes.addressof(buffers.endpoint.shortcuts.entry),
            rank=self._rank,
            size=size,
            kinds=ctypes.addressof(_KINDS),
            kind_count=len(_KINDS) if _objects_are_as_expected() else 0,
            ops=ctypes.addressof(_OPS),
            op_count=len(_OPS) if has_our_order else 0,
            pickle=id(MPI.pickle),
            standard_pickle=id(_STANDARD_PICKLE),
            own=self._own.ctypes.data,
            parcels=self._parcels.ctypes.data,
        )
        self.exchange = buffers.endpoint.shortcuts.builtin("numbers", "exchange", self._numbers)

    def allreduce(self, status: int, number: Any, op: Any) -> Any:
        """Go on from the lean entry. If any rank has no number, all return `NOT_REDUCED`."""
        if status == DECLINED:
            self._buffers.prepare(ALLGATHER, NUMBER_BYTES)
            status = self.exchange(ALLGATHER, number, op, None)
        if status < 0:
            return self.values[~status][0]
        if status:
            self._buffers.finish(status)
        kinds = self._kinds.tolist()
        if NOT_A_NUMBER in kinds:
            return NOT_REDUCED
        values = self.values
        return _fold([values[kind][rank] for rank, kind in enumerate(kinds)], op)

    def bcast(self, status: int, obj: Any, root: int) -> Any:
        """Go on from the lean entry. As in mpi4py, the root too gets a copy."""
        if status == DECLINED:
            if root == self._rank:
                return self._send(obj)
            self._broadcast(self._parcel, root)
        elif status:
            self._buffers.finish(status)
        kind, length, content = PICKLED.unpack_from(self._parcel_memory)
        if kind != NOT_A_NUMBER:
            return self.values[kind][0]
        if length <= INLINE_BYTES:
            return MPI.pickle.loads(content[:length])
        received = np.empty(length, np.uint8)
        self._broadcast(received, root)
        return MPI.pickle.loads(received.data)

    def _send(self, obj: Any) -> Any:
        content = MPI.pickle.dumps(obj)
        PICKLED.pack_into(self._parcel_memory, 0, NOT_A_NUMBER, len(content), content)
        self._broadcast(self._parcel, self._rank)
        if len(content) > INLINE_BYTES:
            self._broadcast(np.frombuffer(content, np.uint8), self._rank)
        return MPI.pickle.loads(content)

    def _broadcast(self, array: Any, root: int) -> None:
        if status := self._enter(BCAST, array, None, None, root):
            if status == DECLINED:
                self._buffers.prepare(BCAST, len(array), root)
                status = self._enter(BCAST, array, None, None, root)
            self._buffers.finish(status)


def _fold(values: list[Any], op: Any) -> Any:
    """Reduce up mpi4py's binomial tree."""
    distance, size = 1, len(values)
    while distance < size:
        for rank in range(0, size - distance, 2 * distance):
            values[rank] = op(values[rank], values[rank + distance])
        distance *= 2
    return values[0]
