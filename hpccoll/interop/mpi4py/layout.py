"""The memory that an accelerated communicator shares with its builtins."""

import ctypes
from enum import IntEnum

from hpccoll.native.layout import WORD_BYTES, Box, Program, struct

ARRAY_F_CONTIGUOUS = 0x2
OBJECT_HEADER_BYTES = 2 * WORD_BYTES  # a float's or a NumPy scalar's value follows it
NUMBER_BYTES = 3 * WORD_BYTES  # a `Payload` up to the end of the widest number
PAYLOAD_HEADER_BYTES = 2 * WORD_BYTES  # a short pickle follows it
PAYLOAD_BYTES = 80  # as much as travels inside a shared-memory cell
SCRATCH_BYTES = 256 * 1024
NOT_A_NUMBER = -1  # in place of a kind
VIEW_WORDS = 10  # of a Py_buffer
SEMAPHORE_WORDS = 8  # more than any libc needs


class Method(IntEnum):
    """The buffer methods of mpi4py that are taken over, by their names there."""

    Allreduce = 0
    Reduce = 1
    Bcast = 2
    Allgather = 3
    Alltoall = 4
    Barrier = 5
    Scan = 6
    Exscan = 7
    Reduce_scatter = 8
    Reduce_scatter_block = 9
    # From here on, each block's length is known only at its two ends.
    Gather = 10
    Gatherv = 11
    Scatter = 12
    Scatterv = 13
    Allgatherv = 14
    Alltoallv = 15
    Alltoallw = 16

    @property
    def needs_one_node(self) -> bool:
        return self >= Method.Gather


class Pickling(IntEnum):
    """The same for the methods on objects."""

    allreduce = 0
    reduce = 1
    bcast = 2
    allgather = 3
    gather = 4
    scatter = 5

    @property
    def needs_one_node(self) -> bool:
        return self >= Pickling.allgather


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
    handle: int
    dtype: int
    itemsize: int
    ops: int  # a bit for each `KnownOp` that is supported on it
    scan_ops: int
    value_bytes: int  # of the first field, if it is a pair with a gap


@struct
class KnownOp(ctypes.Structure):
    op: int
    handle: int


@struct
class TypeMap(ctypes.Structure):
    """Where one element of a datatype has its bytes. The box's address is an offset."""

    size: int
    extent: int
    box: Box


@struct
class Blocks(ctypes.Structure):
    """What a rank sends to each rank, or receives from each."""

    boxes: int
    bounds: int  # of their packed bytes, as in a `Program`


@struct
class Region(ctypes.Structure):
    """What a buffer argument comes to."""

    address: int
    nbytes: int
    datatype: int  # or 0 if mpi4py's choice is not known
    element: int
    itemsize: int
    scratch: int  # a buffer with gaps is packed there, and `address` then points to it
    packed_bytes: int
    box: Box  # of that buffer
    value_bytes: int  # of its `Element`. Pairs keep their layout in the scratch


@struct
class Interposition(ctypes.Structure):
    entry: int
    rank: int
    size: int
    in_place: int
    list: int
    tuple: int
    elements: int
    dense_count: int  # of those that have no gaps. The pairs of `MINLOC` follow
    element_count: int
    is_reducing: int  # the call under way
    is_prepared: int  # its buffers are not the program's, so their gaps may be written
    ops: int
    op_count: int
    op_type: int
    datatype_type: int
    text: int
    datatype_of_code: int  # see `messages.py`
    datatype_of_format: int
    originals: int  # a list of mpi4py's methods, which take the first of the entry's arguments
    handle_mask: int
    type_maps: int  # a dict from a datatype's handle to the address of its TypeMap
    is_one_node: int
    outgoing: Blocks
    incoming: Blocks
    counts: int  # an array with a word for each rank
    displacements: int
    header: Program
    buffer_view: int  # room for a Py_buffer
    sent: int  # a Region to work in
    received: int  # another
    scratch: int  # for the input of a call in place
    to_unpack: int  # the Region that the call under way receives into, if that has gaps
    thread_function: int  # see `compiled/buffers.py`
    finish: int  # a Python function


@struct
class InterpositionArguments(ctypes.Structure):
    method: int
    comm: int
    sendbuf: int
    recvbuf: int
    op: int
    root: int  # or the counts of a `Reduce_scatter`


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
    interposition: int
    numbers: Numbers
    turns: Turns
    thread_function: int  # see `compiled/buffers.py`
    passed_on: int  # the reductions in a row that have gone to mpi4py
    outgoing: int  # a Payload for each rank

    allgather: int  # the `Method`s under which programs are filed
    bcast: int
    allgatherv: int
    gatherv: int
    scatterv: int
    declined: int  # the answers that are no result
    to_pickle: int

    prepare: int  # this and the rest are Python functions
    finish: int
    fold: int
    mpi_allreduce: int
    mpi_reduce: int


@struct
class ObjectArguments(ctypes.Structure):
    method: int
    comm: int
    value: int
    op: int
    root: int
