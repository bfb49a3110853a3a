"""The memory behind `post`, the one compiled entry of all collectives."""

import ctypes
import sys
from collections.abc import Iterable
from enum import IntEnum

from hpccoll.native.layout import Program, struct
from hpccoll.native.packer_layout import Line

DECLINED = object()  # what `post` returns, if it has no fallback, for a call that it has not begun
SWAPPED = ord(">" if sys.byteorder == "little" else "<")
MOST_AXES = 64  # as in NumPy
STAGING_BYTES = 64 * 1024  # longer arrays are packed into memory of their own

# A scatter opens with these words from its root. They fit inside one shared-memory cell.
DTYPE_WORD, HAS_COUNTS_WORD, NDIM_WORD, SHAPE_WORD, DESCRIPTION_WORDS = 0, 1, 2, 3, 10
PICKLED = -1  # in place of a dtype's code: the description follows as an object

_HASH_MODULUS = 2**41 - 21  # a prime, small enough that nothing below overflows
_HASH_BASE = 1_000_003
_COUNTS_CODES = 255  # those of a signature's lowest field, but for 0


class Form(IntEnum):
    """Which rows of whose arrays a collective reads and writes."""

    ELEMENTS = 0  # all of them, and the result has the input's shape
    JOIN = 1  # each rank gives a block
    SPLIT = 2  # each rank gets a block of the reduction
    SCATTER = 3  # each rank gets a block of the root's array
    TRANSPOSE = 4  # each rank gives each a block


class Step(IntEnum):
    """How far a call has come."""

    CHECKING = 0
    FIRST_EXCHANGE = 1  # of counts, or of a scatter's description
    SECOND_EXCHANGE = 2  # of a scatter's counts
    RUNNING = 3
    ON_NUMBER = 4  # running, on the record of a number


def mix(detail: int, length: int) -> int:
    """Add a length to a hash of what ranks must agree on. Python and compiled code both run it."""
    return (detail * _HASH_BASE + length % _HASH_MODULUS) % _HASH_MODULUS + 1


def detail_of_lengths(lengths: Iterable[int]) -> int:
    detail = 1
    for length in lengths:
        detail = mix(detail, length)
    return detail


def few_bits(detail: int) -> int:
    """Return what a signature shows of `detail`."""
    return detail % _COUNTS_CODES + 1 if detail else 0


class DtypeHeader(ctypes.Structure):
    """NumPy's PyArray_Descr."""

    _fields_ = (
        ("references", ctypes.c_int64),
        ("type", ctypes.c_int64),
        ("scalar_type", ctypes.c_int64),
        ("kind", ctypes.c_uint8),
        ("character", ctypes.c_uint8),
        ("byte_order", ctypes.c_uint8),
        ("flags", ctypes.c_uint8),
        ("number", ctypes.c_int32),
    )
    byte_order: int
    number: int


@struct
class Collective(ctypes.Structure):
    name: int  # an interned string
    form: int
    exchange: int  # what the programs of its exchange are filed under
    returns_input: int  # on a rank where it writes nothing
    returns_nothing: int
    takes_numbers: int  # all ranks end with the same record


@struct
class NumberType(ctypes.Structure):
    """One of those that `post` reads and makes by itself."""

    type: int
    kinds: int
    dtype: int  # of its record
    values: int  # a sequence whose one item is the record's value, as this type


@struct
class PostArguments(ctypes.Structure):
    """Calls on elements end at `counts`, which is then optional, and holds a detail."""

    collective: int
    x: int
    out: int
    op: int
    root: int
    algorithm: int
    async_op: int
    counts: int
    recv_counts: int
    return_counts: int
    split_axis: int  # only a transpose has these
    concat_axis: int


@struct
class Objects(ctypes.Structure):
    """The addresses of Python objects. `runtime/post.py` says what the functions do."""

    true: int
    false: int
    declined: int
    auto: int
    x_name: int
    out_name: int
    list: int
    tuple: int
    int64_type: int
    int32_type: int
    int64: int
    int32: int
    byte: int
    dtypes: int  # a list of those that a scatter's description can name
    plain_dtypes: int  # a list: for each of NumPy's type numbers, its usual dtype object or None
    empty: int
    array_types: int  # a dict: whether objects of a type have an ndarray's header, or no memory
    held: int  # a list of what the call under way has made

    adapt: int
    allocate: int
    note_write: int
    plan: int
    go_on: int
    on_error: int
    finished: int


@struct
class Call(ctypes.Structure):
    """The call under way."""

    step: int
    status: int  # of the engine, when Python takes over
    time_slice: int
    root: int
    dtype: int
    itemsize: int
    cached: int  # its CachedProgram

    x: int  # these two have an ndarray's header, or are 0
    out: int
    result: int
    returns_counts: int

    ndim: int  # of `shape`, which is that of x, and then that of the result
    split_axis: int
    concat_axis: int
    source: int
    target: int
    is_target_staged: int


@struct
class Post(ctypes.Structure):
    entry: int
    rank: int
    size: int
    collectives: int
    collective_count: int
    number_types: int
    number_type_count: int
    number: int
    objects: Objects
    call: Call
    header: Program  # a copy, for a call that has blocks or a detail

    # Arrays with a word for each rank, and one more.
    sent: int
    received: int
    offered: int
    input_bounds: int
    output_bounds: int
    # Arrays with a word for each axis.
    shape: int
    strides: int
    box: int
    loops: int  # three words for each

    description: int
    line: Line
    source_staging: int
    target_staging: int


@struct
class Binding(ctypes.Structure):
    post: int
    fallback: int  # a function that gets the calls which are declined, or 0
