"""The memory that Python, the compiled engine and other ranks share, described once.

Terms:

- A *segment* is the part of a message that one pass through a schedule handles.
- A *channel* takes every n-th segment through the program. Channels share nothing, so while one
  waits for a peer another can reduce.
- A *FIFO* is a ring of *cells*, from one rank to another, on one channel, in shared memory.
- A *staging buffer* is a rank's shared memory for a round's payloads that do not fit in cells.
- A *window* is the node-wide mapping behind one `empty()` call.

Every field is a 64-bit integer: a count, an enum or an address.
"""

import ctypes
from enum import IntEnum, IntFlag
from typing import TypeVar

CHANNELS = 4
CELLS_PER_FIFO = 8
STAGING_BUFFERS_PER_CHANNEL = 2
STAGING_BYTES = 512 * 1024
# all_reduce_many's buffer: it stays in the cache between packing, reducing and unpacking.
BUCKET_BYTES = 1024 * 1024
WORD_BYTES = 8
# Twice the cache line of most CPUs, whose prefetchers fetch lines in pairs.
LINE_BYTES = 128
# Chunks are multiples of this many elements, so that every one starts on a 128-bit boundary.
CHUNK_GRANULE = 16
HISTORY_LENGTH = 64
MOST_LOOPS = 8  # of a box, from the innermost

WINDOW_SLOTS = 1024
GROUP_SLOT = 0  # each group's own shared memory is a window too, for the sake of its buckets
WINDOW_OFFSET_BITS = 48  # a reference into a window is its slot, followed by this many bits
NO_REFERENCE = -1
NO_PEER = -1
AS_FIRST = 0  # in place of the length of later segments
NEVER = 2**62  # a threshold that no message reaches

# On the MPI link, the first message of a call on each edge is an eager header: the call's
# fingerprint, and a payload of up to this length. It stays below every MPI's eager limit.
EAGER_HEADER_PAYLOAD_BYTES = 2048
TAGS_PER_CHANNEL = 2  # one for eager headers, one for payloads
WATCH_TAG = 100
UNUSED_TAG = 101  # probing for it makes MPI progress and never finds a message
FIRST_USER_TAG = 128  # point-to-point tags are moved up by this much
MPI_STATUS_BYTES = 64  # more than any MPI needs


class Status(IntEnum):
    DONE = 0
    WAITING = 1
    DECLINED = 2  # the compiled entry leaves this call to Python
    MISMATCH = 3
    MPI_FAILED = 4
    SINGLE_COPY_FAILED = 5
    OP_RAISED = 6  # the function of a user's op
    GPU_FAILED = 7


class State(IntEnum):
    IDLE = 0
    RUNNING = 1
    RETIRED = 2


class Place(IntEnum):
    INPUT = 0
    OUTPUT = 1
    PARTIAL = 2  # unfinished reductions, at the start of the channel's scratch
    LANDING = 3  # one incoming operand, elsewhere in the channel's scratch
    BUNDLE = 4  # room in the scratch for a message of short blocks; its chunks are bytes


class Cutting(IntEnum):
    """How segments and chunks relate. The first three are those of `schedules.steps.Cut`."""

    EVEN = 0  # a segment is a stretch of the message, cut into equal chunks
    WINDOW = 1  # a segment is a stretch of the joined blocks, and a chunk is a block
    PIECES = 2  # a segment is a piece of every block
    RAGGED = 3  # the same, but only the two ends of an edge know its block's length


_EVEN, _WINDOW = Cutting.EVEN.value, Cutting.WINDOW.value  # as Numba likes them


class Opcode(IntEnum):
    SHARED_SEND = 0
    SHARED_RECEIVE = 1
    SHARED_OPERAND = 2  # wait for a message and add it to the operands, where it lies
    SHARED_RELEASE = 3  # hand that message back
    SHARED_COLLECT = 4  # take the result of a remote reduction
    MPI_SEND = 5
    MPI_RECEIVE = 6
    MPI_AWAIT_SENDS = 7
    MPI_AWAIT_RECEIVES = 8
    OPERAND = 9
    REDUCE = 10  # with no kernel, copy the one operand
    END_ROUND = 11

    # The hops of a two-level all-to-all, which only the first segment takes.
    LIST_INPUT = 12
    BUNDLE = 13  # the listed blocks that the table names
    LIST_BUNDLE = 14  # `piece` blocks, from `scratch_offset` in the list
    DELIVER = 15  # the listed blocks, which come from the ranks in the table

    # From here on they are for GPU arrays, and work on the channel's stream.
    GPU_LAUNCH = 16  # like REDUCE
    GPU_RECORD = 17  # the channel's event
    GPU_WAIT = 18  # for the peer's, as a rule on the host
    GPU_DRAIN = 19  # the host waits for the stream
    GPU_DOWNLOAD = 20
    GPU_UPLOAD = 21
    IPC_STAGE = 22  # copy the span into the arena, unless it lies in a window
    IPC_SEND = 23
    IPC_OPERAND = 24
    IPC_RELEASE = 25
    IPC_RECLAIM = 26  # wait until the peer has handed back all messages
    # No program has these. They surround one, or carry a point-to-point message.
    GPU_ACQUIRE = 27  # make the group's context current
    GPU_RESTORE = 28
    GPU_ENTER = 29
    GPU_LEAVE = 30
    IPC_MESSAGE = 31


class Route(IntEnum):
    """Where a program's arrays are, and where it works on them."""

    HOST = 0
    THROUGH_HOST = 1
    DEVICE = 2


class Flag(IntFlag):
    NONE = 0
    REMOTE_REDUCTION = 1  # the receiver reduces this message and writes the result straight back
    OVERWRITTEN = 2  # the round changes what it sends, so the receiver must get a copy
    REPEAT = 4  # an earlier send of the round has put the same payload in the staging buffer
    HAS_HEADER = 8  # the program's first message on this edge of the MPI link
    PINNED = 16  # MPI gets the span's copy in pinned memory
    ON_DEVICE = 32  # MPI gets the span on the GPU, so no eager header can enclose it
    UNLESS_SHORT = 64  # if the block is short, it has travelled in bundles


class Form(IntEnum):
    """Where a cell's payload is. The sender chooses, message by message."""

    INLINE = 0
    STAGING = 1
    WINDOW = 2  # in the sender's `empty()` array
    PRIVATE = 3  # in the sender's own memory, for the kernel to copy; never an operand
    WITHDRAWN = 4  # nowhere: it was lent by a call that has since failed
    STREAMED = 5  # in a staging buffer that was filled past the cache


StructType = TypeVar("StructType", bound=type[ctypes.Structure])


def round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple


def struct(cls: StructType) -> StructType:
    """Give a ctypes structure the fields that its annotations name."""
    cls._fields_ = [
        (name, ctypes.c_int64 if kind is int else kind)
        for name, kind in cls.__annotations__.items()
    ]
    return cls


@struct
class Fingerprint(ctypes.Structure):
    number: int  # of the call on its group, from 1
    nbytes: int
    signature: int
    digest: int  # of this call and all before it, so that no mismatch is ever outrun


@struct
class Cell(ctypes.Structure):
    """Written by the sender alone, `sequence` last."""

    sequence: int  # of the message in its FIFO, from 1
    form: int
    fingerprint: Fingerprint
    payload: int  # where the payload is; an inline one starts in this field
    reply: int  # where the result of a remote reduction goes


INLINE_OFFSET: int = Cell.payload.offset  # type: ignore[attr-defined]
INLINE_BYTES = LINE_BYTES - INLINE_OFFSET
# A FIFO's first line is the receiver's: the count of messages that it has finished with.
FIFO_BYTES = LINE_BYTES * (1 + CELLS_PER_FIFO)
FINGERPRINT_BYTES = ctypes.sizeof(Fingerprint)
EAGER_HEADER_BYTES = FINGERPRINT_BYTES + EAGER_HEADER_PAYLOAD_BYTES


@struct
class Edge(ctypes.Structure):
    """This rank's private view of one peer on its node, on one channel."""

    rank: int
    local_rank: int
    pid: int
    outbox: int
    inbox: int
    sent: int
    released: int  # how many of those the peer is known to have finished with
    last_read: int  # the outbox's own count of that, which costs a cache miss to read
    miss_nanoseconds: int  # a running mean of what that miss costs
    long_messages: int
    call: int  # the number of the latest call that has sent here
    sent_before_call: int
    received: int
    remote_reduction: (
        int  # where the result of a copied remote reduction will be, or 0 if it goes to the output
    )


@struct
class Claim(ctypes.Structure):
    """A message that some memory must be kept for."""

    edge: int
    sequence: int


@struct
class Request(ctypes.Structure):
    handle: int  # wide enough for any MPI's MPI_Request
    peer: int


@struct
class Stack(ctypes.Structure):
    items: int
    count: int


@struct
class Staging(ctypes.Structure):
    address: int
    readers: Stack  # of Claim


@struct
class Box(ctypes.Structure):
    """Runs of bytes in nested loops. With no loop, it is one run."""

    address: int
    run_bytes: int
    loop_count: int
    loops: ctypes.c_int64 * (2 * MOST_LOOPS)  # type: ignore[valid-type]  # length, then stride


@struct
class Block(ctypes.Structure):
    """Where one of an all-to-all's blocks is between two hops. The scratch starts with these."""

    address: int
    nbytes: int


@struct
class Span(ctypes.Structure):
    address: int
    nbytes: int
    is_bundle: int  # if so, `nbytes` is its room, and the sender says how much of that it uses
    box: int  # the Box that it is a part of, unless it lies at `address` in one run
    box_offset: int
    staging_offset: int  # where it goes in a staging buffer
    fingerprint: Fingerprint  # that its message carries


@struct
class Channel(ctypes.Structure):
    index: int
    instruction: int  # the next one to run, or 0 when the channel has no segment left
    segment: int
    full_elements: int  # of a segment that is not the last
    has_copied: int  # whether a message of this call was anywhere but in a window
    first_element: int
    elements: int
    chunk_elements: int
    span: Span  # of the instruction at hand
    awaited: int  # the rank that the channel last had to wait for
    scratch: int
    next_scratch: int  # from the next call on, so that it can grow while one is running
    partials: int  # where partial results and landings are: in `scratch`, or on the GPU
    pinned: int
    operands: Stack  # of addresses
    operand_box: int  # if a copy's operand is a part of one
    operand_offset: int
    targets: Stack  # of addresses

    edges: int
    staging_buffers: int
    staging_index: int
    holds_staging: int
    borrowers: Stack  # of Claim: who is reading this rank's arrays

    sends: Stack  # of Request
    receives: Stack  # of Request
    eager_header: int
    eager_header_request: Request
    expects_eager_header: int


@struct
class Instruction(ctypes.Structure):
    opcode: int
    flags: int
    peer: int
    edge: int  # the peer's index on this node
    place: int
    first_chunk: int
    end_chunk: int
    itemsize: int
    scratch_offset: int  # of a landing, or of an outgoing eager header
    piece: int  # how many other payloads come before this one in the round's staging buffer
    kernel: int  # or for bundles, a table of `piece` numbers
    pinned: int  # an offset in the channel's pinned memory


@struct
class Program(ctypes.Structure):
    instructions: int
    end: int
    signature: int
    itemsize: int
    widest_itemsize: int  # half types may share a staging buffer with their float32 partial results
    chunk_count: int
    segment_elements: int
    channels: int
    later_elements: int  # of the segments after each channel's first, or AS_FIRST
    later_elements_in_windows: int  # the same, if all messages of the first were in windows
    window_from: int  # bytes from which a message is read in its window
    single_copy_from: int  # bytes of a call's longest block from which the kernel copies
    stream_from: int  # bytes from which a staging buffer is filled past the cache
    stream_output_from: int  # bytes of a whole call from which its result would not stay cached
    route: int
    takes_boxes: int  # all its messages are copied by the ranks, which can follow strides
    short_bytes: int  # the longest block that a bundle takes
    runs_elsewhere: int  # the engine only numbers the call, and its carrier traces it

    cutting: int
    # The rest describes one call's blocks, in a copy of the program made for that call.
    input_bounds: int  # an array of where each block starts, and where the last one ends
    output_bounds: int
    input_origin: int  # the bound at which this rank's array starts
    output_origin: int
    input_boxes: int  # an array that says where each ragged block is, or 0 if they lie end to end
    output_boxes: int
    agreed_bytes: int  # the length that all ranks know, for the fingerprint
    detail: int  # a hash of whatever else they must agree on


@struct
class Window(ctypes.Structure):
    address: int
    nbytes: int


@struct
class Mpi(ctypes.Structure):
    isend: int
    issend: int
    irecv: int
    test: int
    iprobe: int
    get_status: int
    comm: int
    byte: int
    endless_request: int
    status: int


@struct
class Engine(ctypes.Structure):
    state: int
    size: int
    spins: int  # fruitless polls before a wait starts to give the core away
    progress: int  # instructions completed, ever
    channels: int
    history: int  # a ring of Fingerprint, indexed by call number
    shared: int  # the node's mapping of FIFOs and staging buffers
    windows: int  # a Stack of Window, indexed by slot
    mpi: Mpi
    trace: int  # a trace_layout.Pen, or 0
    gpu: int  # a GpuState, from the first call on GPU arrays

    fingerprint: Fingerprint
    program: int
    input: int
    output: int
    elements: int
    input_reference: int
    output_reference: int
    streams_output: int
    busy_channels: int
    is_entering: int  # the channels must wait for the GPU

    culprit: int  # the peer in a failure
    culprit_fingerprint: Fingerprint
    expected_bytes: int
    error_code: int


@struct
class Timespec(ctypes.Structure):
    seconds: int
    nanoseconds: int


@struct
class IoVector(ctypes.Structure):
    address: int
    nbytes: int


# How long compiled code keeps control before Python gets to see signals and deadlines.
TIME_SLICE_NANOSECONDS = 50_000_000
BRIEF_NANOSECONDS = 50_000  # its turn, when other calls are under way too
ONLY_SPIN = 0  # in place of a time slice or a deadline, for a caller that holds the GIL
ONE_TRY = -1  # likewise, for one that has other things to do
RESUME = 0  # in place of a program: go on with the call under way


def chunk_elements(segment_elements: int, chunk_count: int) -> int:
    """Return the length of a segment's chunks. The last ones may be shorter, or empty."""
    granules = -(-segment_elements // (chunk_count * CHUNK_GRANULE))
    return granules * CHUNK_GRANULE


def span_limits(
    cutting: int, first_element: int, elements: int, low: int, high: int
) -> tuple[int, int]:
    """Return the first element of a span in a segment, and the one after its last.

    `low` and `high` are the bounds of the span's chunks: in the segment when the cut is even, and
    otherwise in the joined blocks.
    """
    if cutting == _EVEN:
        return first_element + min(low, elements), first_element + min(high, elements)
    if cutting == _WINDOW:
        end = first_element + elements
        return min(max(low, first_element), end), min(max(high, first_element), end)
    start = min(low + first_element, high)
    return start, min(start + elements, high)


def cell_offset(sequence: int) -> int:
    """Return where in its FIFO a message's cell is."""
    return LINE_BYTES * (1 + sequence % CELLS_PER_FIFO)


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
    is_posting: int  # `post` is reading a call's arguments, or passing a blocking call on
    polling_thread: int  # the one in which it works on requests just now, or 0
    posted_count: int  # of its unfinished requests
    visits: int  # counts the posts that have left some, and the waits for them
    is_listed: int  # in `Process.posting_groups`
    ndarray: int
    long: int  # the type `int`
    none: int
    in_flight: int  # a list, to which the arrays of an unfinished call are added
    program_cache: int  # for each size class of element counts, the first Cached program of a list
