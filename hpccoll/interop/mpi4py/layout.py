"""The memory that an accelerated communicator shares with its builtins."""

import ctypes
from enum import IntEnum

from hpccoll.native.layout import WORD_BYTES, struct

ARRAY_F_CONTIGUOUS = 0x2
OBJECT_HEADER_BYTES = 2 * WORD_BYTES  # a float's or a NumPy scalar's value follows it
NUMBER_BYTES = 3 * WORD_BYTES  # a `Payload` up to the end of the widest number
PAYLOAD_HEADER_BYTES = 2 * WORD_BYTES  # a short pickle follows it
PAYLOAD_BYTES = 80  # as much as travels inside a shared-memory cell
SCRATCH_BYTES = 256 * 1024
NOT_A_NUMBER = -1  # in place of a kind
UNANNOUNCED = -1  # in place of a pickle's length
SEMAPHORE_WORDS = 8  # more than any libc needs


def is_leaf(rank: int, size: int) -> bool:
    """Return whether `rank` receives nothing in mpi4py's binomial tree."""
    return rank % 2 == 1 or rank == size - 1


class Method(IntEnum):
    """The buffer methods of mpi4py that are taken over, by their names there."""

    Allreduce = 0
    Reduce = 1
    Bcast = 2
    Allgather = 3
    Alltoall = 4
    Barrier = 5


class PythonKind(IntEnum):
    """The first kinds of number. NumPy's scalar types follow."""

    FLOAT = 0
    INT = 1
    BOOL = 2
    NONE = 3


class Fold(IntEnum):
    """The first ops, which compiled code applies itself."""

    SUM = 0
    MIN = 1
    MAX = 2


@struct
class Element(ctypes.Structure):
    """A predefined datatype, and the dtype from which mpi4py infers it, if any."""

    datatype: int
    dtype: int
    itemsize: int


@struct
class Region(ctypes.Structure):
    """What a buffer argument comes to."""

    address: int
    nbytes: int
    element: int


@struct
class Interposition(ctypes.Structure):
    entry: int
    rank: int
    size: int
    in_place: int
    list: int
    tuple: int
    elements: int
    element_count: int
    sent: int  # a Region to work in
    received: int  # another
    scratch: int  # for the input of an `Alltoall` in place
    thread_function: int  # see `compiled/buffers.py`
    finish: int  # a Python function


@struct
class InterpositionArguments(ctypes.Structure):
    method: int
    sendbuf: int
    recvbuf: int
    op: int
    root: int


@struct
class Kind(ctypes.Structure):
    type: int
    nbytes: int


@struct
class Payload(ctypes.Structure):
    """A number, or the length of a pickle, and then its content if that fits."""

    kind: int
    value: int


class Real(ctypes.Structure):
    """A `Payload` that holds a float."""

    _fields_ = (("kind", ctypes.c_int64), ("value", ctypes.c_double))
    value: float


@struct
class PickleHeader(ctypes.Structure):
    """mpi4py's `Pickle` object, which does not otherwise tell what it has been set to."""

    references: int
    type: int
    dumps: int
    loads: int


@struct
class Numbers(ctypes.Structure):
    rank: int
    size: int
    kinds: int
    kind_count: int
    ops: int
    op_count: int
    pickle: int
    standard_pickle: int
    own: int  # this rank's Payload in an all-gather
    payloads: int  # every rank's, or the one that is broadcast
    payload_bytes: int  # of each in an all-gather
    values: int  # a list that has, for each kind, the payloads' values as a sequence of that kind


@struct
class Turns(ctypes.Structure):
    """It is only touched under the GIL."""

    owner: int
    contenders: int  # the owner, and the threads that wait
    semaphore: int  # posted to hand the turn over


@struct
class Objects(ctypes.Structure):
    entry: int
    numbers: Numbers
    turns: Turns
    reduces_by_tree: int  # otherwise mpi4py has been set to another order
    thread_function: int  # see `compiled/buffers.py`
    is_deferring: int  # the call under way came with signals deferred, and needs no such thread

    allgather: int  # the `Method`
    bcast: int
    declined: int

    dumps: int  # this and the rest are Python functions
    custom_loads: int
    prepare: int
    finish: int
    fold: int
    send: int
    receive: int


@struct
class ObjectArguments(ctypes.Structure):
    method: int
    value: int
    op: int
    root: int
