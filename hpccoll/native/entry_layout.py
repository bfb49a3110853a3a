"""The memory that Python shares with the lean entry, and what that knows of NumPy's arrays."""

import ctypes
from enum import IntEnum

from hpccoll.native.layout import struct

SIZE_CLASSES = 64  # a count's size class is its bit length
NO_ARRAY = -1  # in place of an element count
NO_ROOT = -1
IN_EXCHANGE = 16  # added to a status that is of a call's exchange of counts, with the rest to come


class Move(IntEnum):
    MEASURE = 0  # check the arrays, and write their element counts, then their addresses
    PACK = 1
    UNPACK = 2


@struct
class CachedProgram(ctypes.Structure):
    """A program, filed under the identities of the Python arguments that led to it."""

    next: int
    collective: int
    op: int
    root: int  # by value
    algorithm: int
    dtype: int
    fewest_elements: int
    most_elements: int
    units_per_element: int  # a program that only moves data counts in bytes
    program: int


@struct
class Prepared(ctypes.Structure):
    """A program with its lengths fixed, which only needs arrays that fit."""

    program: int
    units: int
    dtype: int
    itemsize: int
    input_elements: int
    output_elements: int
    allows_in_place: int


@struct
class Repeat(ctypes.Structure):
    """A call on rows, filed under the identities of its arguments and the shape of `x`."""

    next: int
    collective: int
    op: int
    dtype: int
    ndim: int
    shape: int
    prepared: int

    exchange: int  # the Prepared that exchanges counts first, or 0
    sent: int  # its two arrays
    received: int
    expected: int  # the counts that `prepared` is for


@struct
class RepeatTable(ctypes.Structure):
    entry: int
    heads: int  # for each size class of element counts, the first Repeat of a list


@struct
class RepeatArguments(ctypes.Structure):
    collective: int
    x: int
    out: int
    op: int


@struct
class Process(ctypes.Structure):
    """What all groups of a process share. It is only touched under the GIL."""

    time_slice: int  # nanoseconds that one call may keep the others waiting
    threads_inside: int
    is_exclusive: int  # MPI lets only one thread in at a time


@struct
class Entry(ctypes.Structure):
    engine: int
    run: int
    process: int
    is_queueing: int  # earlier calls are unfinished, so a new one must take its turn
    is_messaging: int  # the same, for point-to-point calls
    ndarray: int
    long: int  # the type `int`
    none: int
    in_flight: int  # a list, to which the arrays of an unfinished call are added
    program_cache: int  # for each size class of element counts, the first Cached program of a list


@struct
class EntryArguments(ctypes.Structure):
    collective: int
    x: int
    out: int
    op: int
    root: int
    algorithm: int


@struct
class LaunchArguments(ctypes.Structure):
    prepared: int
    x: int
    out: int


@struct
class Bucket(ctypes.Structure):
    """One buffer that holds a list of arrays, end to end."""

    address: int
    dtype: int
    itemsize: int
    move: int


@struct
class BucketArguments(ctypes.Structure):
    bucket: int
    arrays: int
    measures: int


@struct
class ArrayHeader(ctypes.Structure):
    """NumPy's PyArrayObject. `ndim` and `flags` are C ints, followed by padding."""

    references: int
    type: int
    data: int
    ndim: int
    shape: int
    strides: int
    base: int
    dtype: int
    flags: int


C_INT_MASK = 0xFFFFFFFF
ARRAY_C_CONTIGUOUS = 0x1
ARRAY_ALIGNED = 0x100
ARRAY_WRITEABLE = 0x400


def header_of(array: object) -> ctypes.Array[ctypes.c_char]:
    """Return a live view of NumPy's own fields, which follow those that every object has."""
    nbytes: int = ctypes.sizeof(ArrayHeader) - ArrayHeader.data.offset  # type: ignore[attr-defined]
    return (ctypes.c_char * nbytes).from_address(id(array) + object.__basicsize__)
