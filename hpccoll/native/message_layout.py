"""The memory behind messages, and the tables that pack them. Every field is a 64-bit integer.

- An *envelope* opens each message: what is sent, and by which route. The shape follows it, and
  then a payload that is short enough.
- A *message FIFO* is a ring of slots for the envelopes of tag 0, between two ranks of a node.
  All other envelopes go through MPI, which matches tags, and so do those that find the ring full.
- A *staging ring* is a rank's shared ring buffer for one payload at a time. With none free, a
  payload goes through MPI, so messages never wait for each other.
"""

import ctypes
from enum import IntEnum, IntFlag

from hpccoll.native.layout import (
    EAGER_HEADER_PAYLOAD_BYTES,
    LINE_BYTES,
    WORD_BYTES,
    Program,
    Request,
    struct,
)

LAST_TAG = 32767
MESSAGE_FIFO_TAG = 0
MESSAGE_FIFO_SLOTS = 8
SLOT_BYTES = 2 * LINE_BYTES  # the message's number, then its envelope
SLOT_ROOM = SLOT_BYTES - WORD_BYTES
# The first line is the receiver's: how many envelopes it has taken. The second is the sender's:
# the number of the last one that went through MPI.
DETOUR_OFFSET = LINE_BYTES
FIRST_SLOT_OFFSET = 2 * LINE_BYTES
MESSAGE_FIFO_BYTES = FIRST_SLOT_OFFSET + MESSAGE_FIFO_SLOTS * SLOT_BYTES

RINGS = 4
RING_CAPACITY = 256 * 1024
RING_CHUNK_BYTES = 32 * 1024
# A staging ring's first line is the sender's, and its second counts the bytes that have been taken.
DRAINED_OFFSET = LINE_BYTES
RING_DATA_OFFSET = 2 * LINE_BYTES
RING_BYTES = RING_DATA_OFFSET + RING_CAPACITY
PULL_BYTES = 4 * 1024 * 1024  # in one system call
WITHDRAWN = 0  # in place of the address to pull from

MOST_DIMENSIONS = 64  # NumPy's limit
ANY_DTYPE = -1  # a receive that expects it stops at the envelope, for Python to look at
MOST_DTYPES = 16


class PayloadRoute(IntEnum):
    ENCLOSED = 0
    RING = 1
    PULL = 2  # the receiver has the kernel copy it, and a staging ring carries only the receipt
    MPI = 3
    IPC = 4  # through a ring on the GPU. One on the host counts the bytes


class Trait(IntFlag):
    NONE = 0
    TORCH = 1
    ON_DEVICE = 2


class Phase(IntEnum):
    IDLE = 0
    TO_SEND = 1
    SENDING = 2
    TO_RECEIVE = 3
    AWAITING_ENVELOPE = 4
    ENVELOPE_TAKEN = 5
    HELD = 6  # the envelope is not the expected one
    RECEIVING = 7


@struct
class Envelope(ctypes.Structure):
    route: int
    ring: int  # where it is in the node's mapping
    nbytes: int
    dtype: int
    traits: int
    ndim: int


ENVELOPE_BYTES = ctypes.sizeof(Envelope)
LONGEST_ENVELOPE_BYTES = ENVELOPE_BYTES + MOST_DIMENSIONS * WORD_BYTES + EAGER_HEADER_PAYLOAD_BYTES


@struct
class Ring(ctypes.Structure):
    filled: int
    nbytes: int  # it is free once this many have been drained
    is_held: int  # its sender has yet to finish with it
    source: int


@struct
class MessageContext(ctypes.Structure):
    """What a group's transfers share."""

    engine: int
    advance: int  # the function of `transport/compiled_messages.py`, once it has been loaded
    dtypes: int  # KnownDtype, by code
    edges: int  # by rank, the address of an Edge on its message FIFOs, or 0
    rings: int
    single_copy: int
    stream_from: int
    stream_output_from: int
    piece_bytes: int  # of one MPI message
    pen: int
    sent: int  # by rank, how many envelopes have gone through MPI
    received: int


@struct
class Transfer(ctypes.Structure):
    """One message, on its way out or in. A new one needs `phase` and the fields up to `stop`."""

    context: int
    phase: int
    peer: int
    tag: int
    address: int  # of byte 0 of the payload
    nbytes: int
    dtype: int
    stays: int  # its caller waits until it is done, so it can go on working a staging ring
    stop: int  # the byte at which to pause, for a payload that is staged piece by piece

    done: int
    available: int  # how far the other end of the staging ring is known to let this one go
    streams: int
    has_request: int
    request: Request
    progress: int
    envelope: Envelope
    enclosure: ctypes.c_int64 * ((LONGEST_ENVELOPE_BYTES - ENVELOPE_BYTES) // WORD_BYTES)  # type: ignore[valid-type]


@struct
class KnownDtype(ctypes.Structure):
    identity: int
    itemsize: int


def enclosure_offset(ndim: int) -> int:
    return ENVELOPE_BYTES + ndim * WORD_BYTES


TURNS = 2


@struct
class Line(ctypes.Structure):
    """Runs of bytes to copy. On each side they are evenly spaced, or at listed offsets."""

    target: int
    source: int
    target_step: int
    source_step: int
    runs: int
    run_bytes: int
    target_offsets: int  # an array, or 0
    source_offsets: int
    kernel: int  # combines each run into its target, instead of copying it
    itemsize: int
    divisor: int  # if not 0, the kernel reads only the target, and divides it by this


@struct
class Loop(ctypes.Structure):
    """One level of a walk through a strided array."""

    length: int
    stride: int
    index: int


@struct
class Label(ctypes.Structure):
    run: int  # written last, with release order
    digest: int  # of the sender's calls up to this one


@struct
class Partner(ctypes.Structure):
    rank: int
    our_labels: int
    their_labels: int


@struct
class Turn(ctypes.Structure):
    """Two tables of `Line`."""

    packing: int
    packing_count: int
    unpacking: int
    unpacking_count: int


@struct
class Neighbourhood(ctypes.Structure):
    """All that one rank does in an exchange with its neighbours."""

    advance: int  # the function that does it
    entry: int
    program: Program  # an empty one, which gives the call its number
    sent_bytes: int
    turns: int
    partners: int  # the neighbours that shared memory reaches
    partner_count: int
    transfers: int  # to and from each of the others, in turn
    transfer_count: int
    stays: int  # as in a `Transfer`
    # For each ndarray: its object, data, dtype and number of axes, then its shape and strides.
    watched: int
    watched_count: int

    runs: int  # that have begun
    is_under_way: int
    arrived: int  # how many partners, from the first, are known to have filled this run's buffer
