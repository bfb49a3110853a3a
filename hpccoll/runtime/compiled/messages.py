"""A send or a receive as a request. `transport/compiled_messages.py` carries it."""

from hpccoll.native import message_layout, post_layout
from hpccoll.native.intrinsics import accessor, address_of, compiled, copy
from hpccoll.native.layout import WORD_BYTES
from hpccoll.native.message_layout import ANY_DTYPE, ENVELOPE_BYTES, LAST_TAG, MOST_DTYPES
from hpccoll.native.post_layout import C_INT_MASK, MessageArguments, PostedRequest
from hpccoll.native.spans import DONE, WAITING
from hpccoll.runtime.compiled.collectives import BEGIN, DESCRIBE, request_at
from hpccoll.runtime.compiled.entry import DECLINED, array_at, element_count, entry_at
from hpccoll.runtime.compiled.operands import (
    HAS_RAISED,
    UNSUITED,
    array_of,
    can_hold,
    dtype_of,
    integer_of,
    is_dense,
    is_object,
    is_tensor,
    move_pieces,
    new_ndarray,
    note_streams,
    note_write,
    staging_for,
    status_for,
    tuple_of,
)
from hpccoll.transport.compiled_messages import HELD, RECEIVING, TO_SEND, context_at

TORCH = message_layout.Trait.TORCH.value

arguments_at = accessor(MessageArguments)
known_dtype_at = accessor(message_layout.KnownDtype)
queue_of = compiled(post_layout.queue_of)


@compiled
def address_to(request: PostedRequest, given: MessageArguments, is_receive: bool) -> bool:
    transfer = request.transfer
    transfer.peer = integer_of(request, given.source if is_receive else given.dest)
    transfer.tag = integer_of(request, given.tag)
    transfer.stays = given.async_op != request.objects.true
    request.queue = queue_of(is_receive, transfer.peer, transfer.tag, request.size)
    request.has_begun = False
    return 0 <= transfer.peer < request.size and 0 <= transfer.tag <= LAST_TAG


@compiled
def set_payload(request: PostedRequest, array_address: int) -> bool:
    transfer, array = request.transfer, array_at(array_address)
    dtypes = context_at(transfer.context).dtypes
    request.dtype, code = dtype_of(request, array), 0
    while code < MOST_DTYPES and known_dtype_at(dtypes, code).identity != request.dtype:
        code += 1
    if code == MOST_DTYPES:
        return False
    transfer.dtype, request.itemsize = code, known_dtype_at(dtypes, code).itemsize
    transfer.nbytes = transfer.stop = request.nbytes = element_count(array) * request.itemsize
    transfer.address = array.data if is_dense(array) else staging_for(request, request.nbytes, 0)
    return transfer.address != UNSUITED


@compiled
def describe_send(request: PostedRequest) -> int:
    given, transfer = arguments_at(address_of(request.given)), request.transfer
    if not address_to(request, given, False):
        return DECLINED
    x = array_of(request, given.x, request.objects.x_name)
    if not (is_object(x) and set_payload(request, x)):
        return status_for(x)
    request.x, request.result, request.is_source_staged = x, 0, not is_dense(array_at(x))
    envelope = transfer.envelope
    envelope.nbytes, envelope.dtype = transfer.nbytes, transfer.dtype
    envelope.traits = TORCH if is_tensor(request, given.x, x) else 0
    envelope.ndim = array_at(x).ndim & C_INT_MASK
    copy(address_of(envelope) + ENVELOPE_BYTES, array_at(x).shape, envelope.ndim * WORD_BYTES)
    return WAITING


@compiled
def describe_receive(request: PostedRequest) -> int:
    given, objects = arguments_at(address_of(request.given)), request.objects
    if not address_to(request, given, True):
        return DECLINED
    request.result = given.out
    if given.out == entry_at(request.entry).none:
        request.transfer.dtype, request.nbytes = ANY_DTYPE, 0
        return WAITING if note_streams(request) else HAS_RAISED
    name = objects.x_name if given.name == objects.recv_name else objects.out_name
    out = array_of(request, given.out, name)
    if not (is_object(out) and set_payload(request, out)):
        return status_for(out)
    if not can_hold(request, array_at(out), element_count(array_at(out))):
        return DECLINED
    request.out, request.is_target_staged = out, not is_dense(array_at(out))
    return WAITING if note_write(request, given.out, out) == DONE else HAS_RAISED


@compiled
def begin_step(request: PostedRequest) -> None:
    if request.is_source_staged:
        move_pieces(request, array_at(request.x), 0, 0, request.transfer.address, True)


@compiled
def receive_into_new_array(request: PostedRequest) -> int:
    transfer = request.transfer
    envelope = transfer.envelope
    if envelope.traits != 0 or envelope.dtype >= MOST_DTYPES:
        return DECLINED
    dtype = known_dtype_at(context_at(transfer.context).dtypes, envelope.dtype).identity
    if dtype == 0:
        return DECLINED
    out = new_ndarray(
        request, tuple_of(address_of(envelope) + ENVELOPE_BYTES, envelope.ndim), dtype
    )
    if not (is_object(out) and set_payload(request, out)):
        return DECLINED
    request.result, transfer.phase = out, RECEIVING
    return WAITING


@compiled
def end_step(request: PostedRequest) -> int:
    """Return DONE, or WAITING if the payload has yet to come."""
    if request.transfer.phase == HELD:
        return receive_into_new_array(request) if request.out == 0 else DECLINED
    if request.is_target_staged:
        move_pieces(request, array_at(request.out), 0, 0, request.transfer.address, False)
    return DONE


@compiled
def describe(request: PostedRequest) -> int:
    if request.transfer.phase == TO_SEND:
        return describe_send(request)
    return describe_receive(request)


def take_stage(address: int, stage: int) -> int:
    request = request_at(address)
    if stage == DESCRIBE:
        return describe(request)
    if stage == BEGIN:
        begin_step(request)
        return WAITING
    return end_step(request)
