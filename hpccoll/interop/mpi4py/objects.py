"""mpi4py's methods on objects: their pickling, and the memory behind their compiled entry."""

import ctypes
import functools
import marshal
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from hpccoll.arrays.dtypes import BYTE
from hpccoll.interop.mpi4py import layout
from hpccoll.interop.mpi4py.buffers import Buffers, thread_function
from hpccoll.interop.mpi4py.calls import NO_RESULT, PICKLE
from hpccoll.interop.mpi4py.layout import (
    NUMBER_BYTES,
    OBJECT_HEADER_BYTES,
    PAYLOAD_BYTES,
    SEMAPHORE_WORDS,
    Kind,
    Method,
    Numbers,
    PickleHeader,
    Pickling,
    Turns,
)
from hpccoll.native import machine_code
from hpccoll.native.layout import WORD_BYTES
from hpccoll.native.post_layout import NO_ROOT
from hpccoll_kernels.float_mode import in_default_mode

# In the orders of `PythonKind` and `Fold`.
PYTHON_TYPES = (float, int, bool, type(None))
OP_NAMES = ("SUM", "MIN", "MAX", "PROD", "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR")
NUMPY_TYPES = tuple(np.dtype(code).type for code in "dlfi?DFehbLIHB")

TO_PICKLE = object()  # the entry's answer, before it sends anything, to what is not a number
SCATTER = Pickling.scatter

_STANDARD_PICKLE = MPI.Pickle()
_CURRENT, _STANDARD = (PickleHeader.from_address(id(each)) for each in (PICKLE, _STANDARD_PICKLE))
_OPS = (ctypes.c_int64 * len(OP_NAMES))(*(id(getattr(MPI, name)) for name in OP_NAMES))
_KINDS = (Kind * (len(PYTHON_TYPES) + len(NUMPY_TYPES)))(
    *(Kind(id(kind), WORD_BYTES if kind is float else 0) for kind in PYTHON_TYPES),
    *(Kind(id(kind), np.dtype(kind).itemsize) for kind in NUMPY_TYPES),
)


@functools.cache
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
    """Owns all that `exchange` points at. See `compiled/objects.py` for its arguments."""

    def __init__(self, buffers: Buffers) -> None:
        self._size = buffers.size
        self._payloads = _Payloads(buffers.rank, buffers.size)
        self._semaphore = (ctypes.c_int64 * SEMAPHORE_WORDS)()
        ctypes.CDLL(None).sem_init(self._semaphore, False, 0)
        self._outgoing = np.zeros(buffers.size * NUMBER_BYTES, BYTE)
        self._held = {
            "allgather": Method.Allgather,
            "bcast": Method.Bcast,
            "allgatherv": Method.Allgatherv,
            "gatherv": Method.Gatherv,
            "scatterv": Method.Scatterv,
            "declined": NO_RESULT,
            "to_pickle": TO_PICKLE,
            "prepare": functools.partial(_prepare, buffers),
            "finish": buffers.finish,
            "fold": _fold,
            "mpi_allreduce": MPI.Comm.allreduce,
            "mpi_reduce": MPI.Comm.reduce,
        }
        program_cache = buffers.endpoint.program_cache
        self._objects = layout.Objects(
            entry=ctypes.addressof(program_cache.entry),
            interposition=buffers.address,
            outgoing=self._outgoing.ctypes.data,
            numbers=self._payloads.numbers,
            turns=Turns(semaphore=ctypes.addressof(self._semaphore)),
            thread_function=thread_function(),
            **{name: id(held) for name, held in self._held.items()},
        )
        self.exchange = program_cache.builtin(*machine_code.MPI4PY_OBJECTS, self._objects)

    def deliver(self, method: Pickling, comm: MPI.Comm, obj: Any, _op: None, root: Any) -> Any:
        """Make a call that has no op. As in mpi4py, a sender too gets a copy."""
        arrived: Any = self.exchange(method, comm, obj, None, root)
        if arrived is TO_PICKLE:
            if method is SCATTER:
                obj = list(obj)  # since pickling an item may change the program's list
                pickles = [_dumps(item) for item in obj]
            else:
                pickles = [_dumps(obj)] * self._size
            arrived = self.exchange(method, comm, obj, pickles, root)
        if type(arrived) is list:
            for index, item in enumerate(arrived):
                if type(item) is bytes:
                    arrived[index] = _loads(item)
        return _loads(arrived) if isinstance(arrived, bytes) else arrived

    @property
    def has_passed_on(self) -> bool:
        return self._objects.passed_on > 0


class _Payloads:
    """A number travels as a kind and a value."""

    def __init__(self, rank: int, size: int) -> None:
        self._own = np.zeros(NUMBER_BYTES, BYTE)
        self._all = np.zeros(max(size * NUMBER_BYTES, PAYLOAD_BYTES), BYTE)

        def column(dtype: Any) -> Any:
            return np.ndarray(size, dtype, self._all, WORD_BYTES, NUMBER_BYTES)

        self._values: list[Sequence[Any]] = [column(kind).data for kind in (float, int, bool)]
        self._values += [[None] * size, *map(column, NUMPY_TYPES)]
        self.numbers = Numbers(
            rank=rank,
            size=size,
            kinds=ctypes.addressof(_KINDS),
            kind_count=len(_KINDS) if _objects_are_as_expected() else 0,
            ops=ctypes.addressof(_OPS),
            op_count=len(_OPS),
            pickle=id(PICKLE),
            standard_pickle=id(_STANDARD_PICKLE),
            own=self._own.ctypes.data,
            payloads=self._all.ctypes.data,
            values=id(self._values),
        )


@in_default_mode  # every rank folds, and all must get the same bits
def _fold(op: Any, values: list[Any]) -> Any:
    """Reduce all ranks' numbers up mpi4py's binomial tree."""
    distance, size = 1, len(values)
    while distance < size:
        for rank in range(0, size - distance, 2 * distance):
            values[rank] = op(values[rank], values[rank + distance])
        distance *= 2
    return values[0]


def _prepare(buffers: Buffers, method: Method, shape: tuple[int, int]) -> None:
    nbytes, root = shape
    buffers.prepare(method, nbytes, None if root == NO_ROOT else root)


def _dumps(obj: object) -> bytes:
    content = PICKLE.dumps(obj)
    if not isinstance(content, bytes):
        raise TypeError(f"expected bytes, {type(content).__name__} found")
    return content


def _loads(content: bytes) -> Any:
    """mpi4py gives a program's own `loads` a writable `MPI.buffer`, and never an empty one."""
    if _objects_are_as_expected() and _CURRENT.loads == _STANDARD.loads and content:
        return PICKLE.loads(content)
    return PICKLE.loads(MPI.buffer(bytearray(content))) if content else None
