"""What Python and compiled code share in order to write a trace."""

import ctypes

from hpccoll.engine.layout import struct
from hpccoll.engine.trace_format import Record

STOPPED = -1  # in place of a descriptor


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
