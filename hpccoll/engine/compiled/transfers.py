"""Takes point-to-point messages through their phases. Like the loop, it is resumable."""

from hpccoll.engine import message_layout, trace_format
from hpccoll.engine.compiled import envelopes, mpi_link, pipes
from hpccoll.engine.compiled.common import DONE, WAITING, engine_at
from hpccoll.engine.compiled.envelopes import ENCLOSED, PIPE, PULL
from hpccoll.engine.compiled.machine import accessor, compiled, copy
from hpccoll.engine.compiled.trace import trace_message
from hpccoll.engine.compiled.waiting import deadline_after, should_go_on
from hpccoll.engine.message_layout import PIPE_CAPACITY, PIPE_CHUNK_BYTES, Phase, Post, Transfer

IDLE = Phase.IDLE.value
TO_SEND = Phase.TO_SEND.value
SENDING = Phase.SENDING.value
TO_RECEIVE = Phase.TO_RECEIVE.value
AWAITING_ENVELOPE = Phase.AWAITING_ENVELOPE.value
ENVELOPE_TAKEN = Phase.ENVELOPE_TAKEN.value
HELD = Phase.HELD.value
RECEIVING = Phase.RECEIVING.value
SEND_BEGIN = trace_format.Kind.SEND_BEGIN.value
SEND_END = trace_format.Kind.SEND_END.value
RECEIVE_BEGIN = trace_format.Kind.RECEIVE_BEGIN.value
RECEIVE_END = trace_format.Kind.RECEIVE_END.value
# Enough to fill a pipe, however short the patience: its receiver must not have to wait for more.
FEWEST_TURNS = 2 * PIPE_CAPACITY // PIPE_CHUNK_BYTES

post_at = accessor(message_layout.Post)
transfer_at = accessor(Transfer)


@compiled
def trace(post: Post, transfer: Transfer, kind: int) -> None:
    if post.pen != 0:
        trace_message(post.pen, kind, transfer.peer, transfer.tag, transfer.nbytes)


@compiled
def start_piece(post: Post, transfer: Transfer, function: int) -> int:
    start = transfer.done
    transfer.done = min(start + post.piece_bytes, transfer.stop)
    nbytes = transfer.done - start
    return envelopes.start_request(post, transfer, function, transfer.address + start, nbytes)


@compiled
def send_some(post: Post, transfer: Transfer) -> int:
    route = transfer.envelope.route
    if transfer.done == transfer.nbytes:
        if route in (PIPE, PULL):
            pipes.let_go(post, transfer)
        trace(post, transfer, SEND_END)
        transfer.phase = IDLE
        return DONE
    if route == PIPE:
        return pipes.fill(post, transfer)
    if route == PULL:
        return pipes.await_pull(post, transfer)
    # A synchronous send cannot be left behind, unreceived, in a communicator that is freed.
    return start_piece(post, transfer, engine_at(post.engine).mpi.issend)


@compiled
def receive_some(post: Post, transfer: Transfer) -> int:
    route = transfer.envelope.route
    if transfer.done == transfer.nbytes:
        trace(post, transfer, RECEIVE_END)
        transfer.phase = IDLE
        return DONE
    if route == ENCLOSED:
        source = envelopes.enclosure(transfer.envelope) + transfer.done
        copy(transfer.address + transfer.done, source, transfer.stop - transfer.done)
        transfer.done = transfer.stop
        return DONE
    is_long = transfer.nbytes > PIPE_CAPACITY  # so its sender is waiting, with the array at hand
    if route == PIPE and (transfer.stays or not (is_long and post.single_copy)):
        return pipes.drain(post, transfer)
    if route in (PIPE, PULL):
        return pipes.pull(post, transfer)
    return start_piece(post, transfer, engine_at(post.engine).mpi.irecv)


@compiled
def step(post: Post, transfer: Transfer) -> int:
    phase = transfer.phase
    envelope = transfer.envelope
    if transfer.has_request:
        status = mpi_link.poll(engine_at(post.engine), transfer.request)
        transfer.has_request = status != DONE
        return status
    if phase == TO_SEND:
        trace(post, transfer, SEND_BEGIN)
        transfer.done = 0
        transfer.phase = SENDING
        return envelopes.send(post, transfer)
    if phase == SENDING:
        return send_some(post, transfer)
    if phase == TO_RECEIVE:
        trace(post, transfer, RECEIVE_BEGIN)
        transfer.done = 0
        transfer.phase = AWAITING_ENVELOPE
        return DONE
    if phase == AWAITING_ENVELOPE:
        status = envelopes.take(post, transfer)
        if status == DONE:
            transfer.phase = ENVELOPE_TAKEN
        return status
    if phase == ENVELOPE_TAKEN:
        is_expected = envelope.dtype == transfer.dtype and envelope.nbytes == transfer.nbytes
        transfer.phase = RECEIVING if is_expected else HELD
        return DONE
    return receive_some(post, transfer)


@compiled
def is_at_rest(transfer: Transfer) -> bool:
    if transfer.phase in (SENDING, RECEIVING) and not transfer.has_request:
        return transfer.stop <= transfer.done < transfer.nbytes
    return transfer.phase in (IDLE, HELD)


def advance(first: int, second: int, patience: int) -> int:
    """Work on two transfers, or twice on one, until both are at rest or `patience` has run out."""
    post = post_at(transfer_at(first).post)
    deadline = deadline_after(patience)
    fruitless = turns = 0
    while not (is_at_rest(transfer_at(first)) and is_at_rest(transfer_at(second))):
        fruitless += 1
        turns += 1
        for address in (first, second):
            transfer = transfer_at(address)
            status = WAITING if is_at_rest(transfer) else step(post, transfer)
            if status == DONE:
                transfer.progress += 1
                fruitless = 0
            elif status != WAITING:
                return status
        if fruitless == 0 and turns < FEWEST_TURNS:
            continue
        if not should_go_on(engine_at(post.engine), fruitless, deadline):
            return WAITING
    return DONE
