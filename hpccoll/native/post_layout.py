"""The memory behind `post`, the one compiled entry of collectives and messages."""

import ctypes
import sys
from enum import IntEnum

import numpy as np

from hpccoll.native.gpu_layout import GpuCall
from hpccoll.native.layout import WORD_BYTES, Program, struct
from hpccoll.native.message_layout import Line, Transfer

# Bits of `kinds`. The first three give the value's type: the highest that is set, or else bool.
INTEGER, REAL, COMPLEX = 1, 2, 4
TYPE_BITS = INTEGER | REAL | COMPLEX
UNSETTLED = (
    8  # the record cannot hold the result, so the ranks must exchange the numbers themselves
)
PYTHON = 16  # some rank has passed a number that has no dtype
FIRST_DTYPE = 32  # and one more for each further dtype of NumPy's scalars

# `real` shadows `integer`. Its rounding errors are far too small to hide an overflow from this.
INTEGER_LIMIT = 2**62
EXACT_IN_FLOAT = 2**53


@struct
class Number(ctypes.Structure):
    integer: int
    real: ctypes.c_double
    imaginary: ctypes.c_double
    kinds: int


NUMBER = np.dtype(Number)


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
    is_for_jobs: int  # Python has a part in its calls, so they are declined unless it makes them


ReferenceCounts = ctypes.c_int64 * (object.__basicsize__ // WORD_BYTES - 1)  # they precede the type


@struct
class ArrayHeader(ctypes.Structure):
    """NumPy's PyArrayObject. `ndim` and `flags` are C ints, followed by padding."""

    references: ReferenceCounts  # type: ignore[valid-type]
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


DECLINED = object()  # what `post` returns, if it has no fallback, for a call that it has not begun
SWAPPED = ord(">" if sys.byteorder == "little" else "<")
MOST_AXES = 64  # as in NumPy
STAGING_BYTES = 64 * 1024  # longer arrays are packed into memory that is made when needed
MOST_KEPT_STAGING_BYTES = 16 * 1024 * 1024  # since fresh pages cost more than packing does
MOST_POSTED = 16 * 1024  # requests. Their memory is kept for reuse, so more go to the scheduler
MOST_PER_CALL = 2  # requests
HEAD_BUCKETS = 4093  # a prime, since the keys of queues are evenly spaced
HEADS_PER_TURN = 16  # that a wait polls, beside its own and the collectives'
MOST_POLLED = HEADS_PER_TURN + MOST_PER_CALL + 1
COLLECTIVE_QUEUE = -1  # see `queue_of` for the others

# A scatter opens with these words from its root. They fit inside one shared-memory cell.
DTYPE_WORD, FLAGS_WORD, NDIM_WORD, SHAPE_WORD, DESCRIPTION_WORDS = 0, 1, 2, 3, 10
HAS_COUNTS, IS_TENSOR = 1, 2  # its flags
PICKLED = -1  # in place of a dtype's code: the description follows as an object

_COUNTS_CODES = 255  # those of a signature's lowest field, but for 0


class Form(IntEnum):
    """Which rows of whose arrays a collective reads and writes."""

    ELEMENTS = 0  # all of them, and the result has the input's shape
    JOIN = 1  # each rank gives a block
    SPLIT = 2  # each rank gets a block of the reduction
    SCATTER = 3  # each rank gets a block of the root's array
    TRANSPOSE = 4  # each rank gives each a block
    BUCKETS = 5  # like ELEMENTS, for a list of arrays
    NEIGHBOURS = 6  # a table says what goes to each of a few ranks, and what comes back
    MESSAGES = 7  # no collective, but a send, a receive, or both


class Action(IntEnum):
    """What a builtin that is made from `compiled/post.py` does."""

    POST = 0
    WAIT = 1
    HAND_OVER = 2
    RESUME = 3
    DESCRIBE = 4


class Stage(IntEnum):
    """What `post` asks of a request's form. It answers WAITING if a step is to be polled."""

    DESCRIBE = 0  # read the arguments, and set the first step
    BEGIN = 1
    END = 2  # set the next step, or the result


class Step(IntEnum):
    """What a collective runs next."""

    FIRST_EXCHANGE = 1  # of counts, or of a scatter's description
    SECOND_EXCHANGE = 2  # of a scatter's counts
    ON_ARRAYS = 3
    ON_NUMBER = 4


def queue_of(is_receive: bool, peer: int, tag: int, size: int) -> int:
    """Messages keep their order for each direction, peer and tag."""
    return (tag * size + peer) * 2 + is_receive


def few_bits(detail: int) -> int:
    """Return what a signature shows of `detail`."""
    return detail % _COUNTS_CODES + 1 if detail else 0


class DtypeHeader(ctypes.Structure):
    """NumPy's PyArray_Descr."""

    _fields_ = (
        ("references", ReferenceCounts),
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
class PostedKind(ctypes.Structure):
    name: int  # an interned string
    form: int
    take_stage: int  # the function that knows the steps of that form, or 0 until its first call
    on_gpu: int  # what its programs for GPU arrays are filed under
    exchange: int  # what the programs of its exchange are filed under
    returns_input: int  # on a rank where it writes nothing
    is_barrier: int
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
    """Calls on elements end before `counts`, and only a transpose has the axes."""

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
    split_axis: int
    concat_axis: int


@struct
class MessageArguments(ctypes.Structure):
    """The same words, in point-to-point calls. A peer that is None is skipped."""

    name: int
    x: int
    out: int
    dest: int
    source: int
    tag: int
    async_op: int


@struct
class Objects(ctypes.Structure):
    """The addresses of Python objects. `runtime/post.py` says what the functions do."""

    true: int
    false: int
    declined: int
    auto: int
    x_name: int
    out_name: int
    recv_name: int
    list: int
    tuple: int
    int64_type: int
    int32_type: int
    int64: int
    int32: int
    byte: int
    dtypes: int  # a list of those that a scatter's description can name
    long_staging: int  # a list: the arrays last made for a source and for a target, or None
    plain_dtypes: int  # a list: for each of NumPy's type numbers, its usual dtype object or None
    empty: int
    asarray: int
    memoryview: int
    # A dict by type. True: an ndarray's header. False: no memory. Or the function that adapts it.
    array_types: int
    work_type: int
    modules: int  # sys.modules
    cupy_name: int
    torch_name: int
    queues: int
    queue_table: int  # their dict, whose keys are those in which the scheduler has requests

    no_requests: int
    queues_slot: int  # these are the indices of words in a `Work`
    requests_slot: int
    request_slot: int
    is_posted_slot: int
    result_slot: int
    on_gpu_slot: int

    data_ptr_name: int  # these are the names of attributes
    sort_name: int

    adapt: int
    load_steps: int
    view_of_tensor: int
    new_tensor: int
    new_gpu_array: int
    new_event: int
    current_streams: int
    note_write: int
    new_request: int
    plan: int
    wait: int
    leave: int
    on_refusal: int
    on_interrupt: int


@struct
class PostedRequest(ctypes.Structure):
    """One collective, send or receive, from its post to its end. It is then used again."""

    post: int
    entry: int
    rank: int
    size: int
    objects: Objects
    held: int  # a list: the owner of the cached program, then all that the request has made
    next: int  # in its queue, or among the spares
    is_pooled: int  # it becomes a spare when it ends
    is_for_job: int  # Python has checked the call, and staged its arrays
    detail: int  # a hash of what else that job has the ranks agree on, or 0
    stops_at_counts: int  # the job only wants to learn them

    given: PostArguments
    arguments: int  # the same as a tuple, once the request has outlasted its post
    work: int  # from then on too, and before that 0
    collective: int  # its PostedKind
    queue: int
    is_posted: int  # it is in that queue, and not with the scheduler
    partner: int  # the other posted request of its call, or 0
    last: int  # of its queue. This and the next two hold only while it is the head
    head_index: int  # in `Post.heads`
    next_in_bucket: int
    has_begun: int  # its step
    status: int  # of its step

    x: int  # these two have an ndarray's header, or are 0
    out: int
    dtype: int
    itemsize: int
    result: int
    returns_counts: int
    returns_tensor: int
    takes_gpu: int  # arrays on the GPU are not declined
    is_on_gpu: int  # the array that was read last
    stream: int  # on which the caller has queued its work on them
    streams: int  # what a result on the GPU is allocated under, or 0
    gpu_call: GpuCall
    is_source_staged: int
    is_target_staged: int
    boxes_bytes: int  # if not 0, what is staged is no copy, but a box for each block

    step: int
    root: int
    cached: int  # its CachedProgram
    header: Program  # a copy, for a call that has blocks or a detail
    program: int
    source: int
    target: int
    units: int
    nbytes: int

    ndim: int  # of `shape`, which is that of x, and then that of the result
    split_axis: int
    concat_axis: int
    listed: int  # a copy of the list in a call on buckets
    members: int  # a list of its arrays, each with an ndarray's header
    first_member: int  # of the bucket at hand
    end_member: int
    number: Number
    number_type: int

    # Arrays with a word for each rank, and one more. A message has none.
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
    transfer: Transfer


@struct
class Post(ctypes.Structure):
    """What a group's requests share."""

    entry: int
    objects: Objects
    collectives: int
    collective_count: int
    number_types: int
    number_type_count: int
    number: int  # the record that a `NumberType`'s values view
    tensor_api: int
    is_prompt: int  # the progress thread is to have unfinished requests at once

    heads: int  # an array of the requests that are first in their queues
    head_count: int
    head_buckets: int  # a hash table of them
    last_in_turn: int  # the index of the head that was last polled for another's wait
    polled: int  # an array of the heads that are being polled
    in_post: int  # a request of the call that is being posted, or 0
    spare_collectives: int
    spare_messages: int
    result: int  # of a call that has ended inside its post

    source_staging: int  # these serve one collective at a time, in its turn
    target_staging: int
    bucket: int


@struct
class Binding(ctypes.Structure):
    post: int
    action: int
    fallback: int  # a function that gets the calls which are declined, or 0


DLPACK_MAJOR_VERSION = 1
DLPACK_CPU = 1
DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
DTYPES_PER_CODE = 17  # one for each size in bytes, up to a complex128's
NEW_FROM_DESCR = 94  # PyArray_NewFromDescr's place in NumPy's table of functions


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_int64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_int64),
        ("strides", ctypes.c_int64),  # in elements
        ("byte_offset", ctypes.c_int64),
    )


class ExchangeApi(ctypes.Structure):
    """DLPackExchangeAPI, as far as the function that fills a `DLTensor`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("previous", ctypes.c_int64),
        ("functions_on_managed_tensors", ctypes.c_int64 * 3),
        ("describe", ctypes.c_int64),
    )


@struct
class TensorApi(ctypes.Structure):
    describe: int  # 0 until a tensor has been seen, and for a torch that has no such function
    described: int  # the `DLTensor` that it fills
    new_array: int
    view_type: int
    dtypes: int  # a list, by DLPack's code and then size. None for those yet to be seen

    untyped_storage_name: int  # these are the names of attributes
    nbytes_name: int
    is_conj_name: int
    is_neg_name: int
    storage_name: int
    storage_address_name: int


def capsule_pointer(capsule: object, name: bytes | None) -> int:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))
