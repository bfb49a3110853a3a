"""The trace file, as docs/tracing.md describes it. Users keep these, so version 1 never changes."""

import ctypes
from enum import IntEnum

from hpccoll.native.layout import struct

SUFFIX = ".hpctrace"
MAGIC = b"hpccoll trace "  # the first line goes on with the version
VERSION = 1

STOPPED = -1  # in place of a descriptor


class Kind(IntEnum):
    GROUP = 1  # `nbytes` of JSON follow, padded to a whole number of records
    CALL_BEGIN = 2
    CALL_END = 3
    SEND_BEGIN = 4
    SEND_END = 5
    RECEIVE_BEGIN = 6
    RECEIVE_END = 7


@struct
class Record(ctypes.Structure):
    kind: int
    time: int  # CLOCK_MONOTONIC, in nanoseconds
    group: int
    nbytes: int
    number: int  # of a collective
    signature: int
    peer: int  # of a message, as a rank of the group
    tag: int


RECORD_BYTES = ctypes.sizeof(Record)


@struct
class Sink(ctypes.Structure):
    """A process's trace file, open for appending."""

    descriptor: int
    warning: int  # a C string to print if a write fails


@struct
class Pen(ctypes.Structure):
    """Where compiled code makes up a group's records. One thread uses it at a time."""

    sink: int
    record: Record
