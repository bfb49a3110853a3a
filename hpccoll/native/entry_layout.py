"""The memory that Python shares with the compiled entry, and what that knows of NumPy's arrays."""

import ctypes

from hpccoll.native.layout import struct

SIZE_CLASSES = 64  # a count's size class is its bit length
NO_ROOT = -1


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
    owner: int  # the Python object that keeps all this alive

    has_input: int
    has_output: int
    first_input: int  # chunks that this rank's arrays hold
    first_output: int
    end_output: int
    identity: int  # the element that fills the output, where no program writes that, or 0


@struct
class Process(ctypes.Structure):
    """What all groups of a process share. It is only touched under the GIL."""

    time_slice: int  # nanoseconds that one call may keep the others waiting
    threads_inside: int
    is_exclusive: int  # MPI lets only one thread in at a time
    has_progress_thread: int
    posting_groups: int  # a set of the queues of those whose `post` has unfinished requests


@struct
class Entry(ctypes.Structure):
    engine: int
    run: int
    process: int
    is_broken: int
    is_queueing: int  # the scheduler has collectives of this group
    is_waited_for: int  # a thread waits there
    schedulers_inside: int  # threads in which the scheduler works on the group just now
    is_handing_over: int  # it is taking over what `post` has left unfinished
    is_posting: int  # `post` is reading a call's arguments
    polling_thread: int  # the one in which it works on requests just now, or 0
    posted_count: int  # of its unfinished requests
    is_listed: int  # in `Process.posting_groups`
    ndarray: int
    long: int  # the type `int`
    none: int
    in_flight: int  # a list, to which the arrays of an unfinished call are added
    program_cache: int  # for each size class of element counts, the first Cached program of a list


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
