"""Takes point-to-point messages through their phases: an envelope, then the payload.

Like the loop, it is resumable.
"""

from hpccoll.diagnostics import trace_format
from hpccoll.diagnostics.compiled_trace import trace_message
from hpccoll.native import message_layout
from hpccoll.native.gpu_layout import GpuState
from hpccoll.native.intrinsics import (
    accessor,
    address_of,
    call,
    compiled,
    copy,
    load,
    load_acquire,
    read_across,
    store,
    store_release,
)
from hpccoll.native.layout import (
    EAGER_HEADER_PAYLOAD_BYTES,
    FIRST_USER_TAG,
    WORD_BYTES,
    Edge,
    Opcode,
)
from hpccoll.native.message_layout import (
    DETOUR_OFFSET,
    DRAINED_OFFSET,
    FIRST_SLOT_OFFSET,
    LONGEST_ENVELOPE_BYTES,
    MESSAGE_FIFO_SLOTS,
    MESSAGE_FIFO_TAG,
    PULL_BYTES,
    RING_BYTES,
    RING_CAPACITY,
    RING_CHUNK_BYTES,
    RING_DATA_OFFSET,
    RINGS,
    SLOT_BYTES,
    SLOT_ROOM,
    WITHDRAWN,
    Envelope,
    MessageContext,
    Phase,
    Ring,
    Transfer,
)
from hpccoll.native.spans import DONE, WAITING, copy_payload, engine_at
from hpccoll.transport.mpi import compiled_link as mpi_link
from hpccoll.transport.mpi.compiled_link import deadline_after, should_go_on
from hpccoll.transport.shm.compiled_link import (
    SINGLE_COPY_FAILED,
    edge_at,
    is_distant,
    read_released,
)

ring_at = accessor(Ring)


@compiled
def ring_of(context: MessageContext, transfer: Transfer) -> int:
    return engine_at(context.engine).shared + transfer.envelope.ring


@compiled
def claim(context: MessageContext, transfer: Transfer) -> bool:
    """Give the transfer a staging ring, if one is free."""
    for index in range(RINGS):
        address = context.rings + index * RING_BYTES
        ring = ring_at(address)
        if ring.is_held == 0 and load_acquire(address + DRAINED_OFFSET) == ring.nbytes:
            store_release(address + DRAINED_OFFSET, 0)  # its last reader has left
            ring.filled = 0
            ring.nbytes = transfer.nbytes
            ring.source = transfer.address
            ring.is_held = True
            transfer.envelope.ring = address - engine_at(context.engine).shared
            transfer.available = RING_CAPACITY
            is_long = transfer.nbytes >= context.stream_from
            transfer.streams = is_long and is_distant(edge_at(load(context.edges, transfer.peer)))
            return True
    return False


@compiled
def let_go(context: MessageContext, transfer: Transfer) -> None:
    ring_at(ring_of(context, transfer)).is_held = False


@compiled
def fill(context: MessageContext, transfer: Transfer) -> int:
    ring = ring_of(context, transfer)
    if transfer.done == transfer.available:
        drained = load_acquire(ring + DRAINED_OFFSET)
        if drained == transfer.nbytes:  # the receiver has pulled it instead
            transfer.done = drained
            return DONE
        transfer.available = drained - drained % RING_CHUNK_BYTES + RING_CAPACITY
        if transfer.done == transfer.available:
            return WAITING
    nbytes = min(RING_CHUNK_BYTES, transfer.nbytes - transfer.done)
    target = ring + RING_DATA_OFFSET + transfer.done % RING_CAPACITY
    copy_payload(target, transfer.address + transfer.done, nbytes, transfer.streams != 0)
    transfer.done += nbytes
    store_release(ring, transfer.done)
    return DONE


@compiled
def drain(context: MessageContext, transfer: Transfer) -> int:
    ring = ring_of(context, transfer)
    if transfer.done == 0:
        transfer.available = RING_CHUNK_BYTES  # which went in before the envelope was sent
    elif transfer.done >= transfer.available:
        transfer.available = load_acquire(ring)
        if transfer.done == transfer.available:
            return WAITING
    rest_of_chunk = RING_CHUNK_BYTES - transfer.done % RING_CHUNK_BYTES
    nbytes = min(rest_of_chunk, transfer.stop - transfer.done)
    source = ring + RING_DATA_OFFSET + transfer.done % RING_CAPACITY
    past_cache = transfer.nbytes >= context.stream_output_from
    copy_payload(transfer.address + transfer.done, source, nbytes, past_cache)
    transfer.done += nbytes
    store_release(ring + DRAINED_OFFSET, transfer.done)
    return DONE


@compiled
def await_pull(context: MessageContext, transfer: Transfer) -> int:
    drained = load_acquire(ring_of(context, transfer) + DRAINED_OFFSET)
    if drained == transfer.done:
        return WAITING
    transfer.done = drained
    return DONE


@compiled
def pull(context: MessageContext, transfer: Transfer) -> int:
    """If the array was withdrawn meanwhile, wait for its sender to say why."""
    address = ring_of(context, transfer)
    source = ring_at(address).source
    if source == WITHDRAWN:
        return WAITING
    pid = edge_at(load(context.edges, transfer.peer)).pid
    nbytes = min(PULL_BYTES, transfer.stop - transfer.done)
    if not read_across(pid, transfer.address + transfer.done, source + transfer.done, nbytes):
        engine_at(context.engine).culprit = transfer.peer
        return SINGLE_COPY_FAILED
    if ring_at(address).source == WITHDRAWN:
        return WAITING
    transfer.done += nbytes
    if transfer.done == transfer.nbytes:
        store_release(address + DRAINED_OFFSET, transfer.done)
    return DONE


ENCLOSED = message_layout.PayloadRoute.ENCLOSED.value
RING = message_layout.PayloadRoute.RING.value
PULL = message_layout.PayloadRoute.PULL.value
MPI = message_layout.PayloadRoute.MPI.value
IPC = message_layout.PayloadRoute.IPC.value
IPC_MESSAGE = Opcode.IPC_MESSAGE.value
ON_DEVICE = message_layout.Trait.ON_DEVICE.value

AT_END = -1  # in place of a status

gpu_at = accessor(GpuState)
envelope_at = accessor(Envelope)
enclosure_offset = compiled(message_layout.enclosure_offset)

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
# Enough to fill a ring, however short the time slice: its receiver must not have to wait for more.
FEWEST_TURNS = 2 * RING_CAPACITY // RING_CHUNK_BYTES

context_at = accessor(message_layout.MessageContext)
transfer_at = accessor(Transfer)


@compiled
def enclosure(envelope: Envelope) -> int:
    return address_of(envelope) + enclosure_offset(envelope.ndim)


@compiled
def length_of(envelope: Envelope) -> int:
    enclosed = envelope.nbytes if envelope.route == ENCLOSED else 0
    return enclosure_offset(envelope.ndim) + enclosed


@compiled
def slot_of(message_fifo: int, number: int) -> int:
    return message_fifo + FIRST_SLOT_OFFSET + number % MESSAGE_FIFO_SLOTS * SLOT_BYTES


@compiled
def is_numbered(context: MessageContext, transfer: Transfer) -> bool:
    return transfer.tag == MESSAGE_FIFO_TAG and load(context.edges, transfer.peer) != 0


@compiled
def has_free_slot(edge: Edge) -> bool:
    if edge.sent - edge.released >= MESSAGE_FIFO_SLOTS:
        read_released(edge)
    return edge.sent - edge.released < MESSAGE_FIFO_SLOTS


@compiled
def choose_route(context: MessageContext, transfer: Transfer, has_slot: bool) -> int:
    envelope = transfer.envelope
    is_local = load(context.edges, transfer.peer) != 0
    if envelope.traits & ON_DEVICE:
        gpu = engine_at(context.engine).gpu
        has_ipc = is_local and gpu != 0 and gpu_at(gpu).has_ipc and transfer.nbytes > 0
        return IPC if has_ipc and claim(context, transfer) else MPI
    is_short = transfer.nbytes <= EAGER_HEADER_PAYLOAD_BYTES
    fits_slot = enclosure_offset(envelope.ndim) + transfer.nbytes <= SLOT_ROOM
    if (fits_slot and has_slot) or (is_short and not has_slot):
        return ENCLOSED
    # A sender that has gone back to its program cannot feed a staging ring.
    is_fed = transfer.stays or transfer.nbytes <= RING_CAPACITY
    if is_local and (is_fed or context.single_copy) and claim(context, transfer):
        return RING if is_fed else PULL
    return ENCLOSED if is_short else MPI


@compiled
def send(context: MessageContext, transfer: Transfer) -> int:
    """Start the envelope on its way. Afterwards `has_request` says whether MPI is still at it."""
    envelope = transfer.envelope
    edge = edge_at(load(context.edges, transfer.peer))
    numbered = is_numbered(context, transfer)
    has_slot = numbered and has_free_slot(edge)
    envelope.route = choose_route(context, transfer, has_slot)
    if envelope.route == ENCLOSED:
        copy(enclosure(envelope), transfer.address, transfer.nbytes)
        transfer.done = transfer.nbytes
    elif envelope.route == RING:
        fill(context, transfer)
    length = length_of(envelope)
    if numbered:
        edge.sent += 1
        if has_slot and length <= SLOT_ROOM:
            slot = slot_of(edge.outbox, edge.sent)
            copy(slot + WORD_BYTES, address_of(envelope), length)
            store_release(slot, edge.sent)
            return DONE
        store_release(edge.outbox + DETOUR_OFFSET, edge.sent)
    store(context.sent, transfer.peer, load(context.sent, transfer.peer) + 1)
    return start_request(
        context, transfer, engine_at(context.engine).mpi.isend, address_of(envelope), length
    )


@compiled
def take(context: MessageContext, transfer: Transfer) -> int:
    """Take the next envelope if it has come. Afterwards `has_request` says whether MPI still is."""
    engine = engine_at(context.engine)
    edge = edge_at(load(context.edges, transfer.peer))
    numbered = is_numbered(context, transfer)
    target = address_of(transfer.envelope)
    if numbered:
        # Read first, or a later message's detour could be taken for this one's.
        last_detour = load_acquire(edge.inbox + DETOUR_OFFSET)
        slot = slot_of(edge.inbox, edge.received + 1)
        if load_acquire(slot) > edge.received:
            copy(target, slot + WORD_BYTES, length_of(envelope_at(slot + WORD_BYTES)))
            count_taken(edge)
            return DONE
        if last_detour <= edge.received:
            return WAITING
    # No receive is posted before there is a message, so one that never comes can be given up.
    if not mpi_link.has_message(engine, transfer.peer, FIRST_USER_TAG + transfer.tag):
        return WAITING
    if numbered:
        count_taken(edge)
    context.received += 1
    return start_request(context, transfer, engine.mpi.irecv, target, LONGEST_ENVELOPE_BYTES)


@compiled
def count_taken(edge: Edge) -> None:
    edge.received += 1
    store_release(edge.inbox, edge.received)


@compiled
def start_request(
    context: MessageContext, transfer: Transfer, function: int, buffer: int, nbytes: int
) -> int:
    transfer.has_request = True
    transfer.request.peer = transfer.peer
    tag = FIRST_USER_TAG + transfer.tag
    return mpi_link.post(engine_at(context.engine), function, buffer, nbytes, tag, transfer.request)


@compiled
def trace(context: MessageContext, transfer: Transfer, kind: int) -> None:
    if context.pen != 0:
        trace_message(context.pen, kind, transfer.peer, transfer.tag, transfer.nbytes)


@compiled
def start_piece(context: MessageContext, transfer: Transfer, function: int) -> int:
    start = transfer.done
    transfer.done = min(start + context.piece_bytes, transfer.stop)
    nbytes = transfer.done - start
    return start_request(context, transfer, function, transfer.address + start, nbytes)


@compiled
def move_on_gpu(context: MessageContext, transfer: Transfer) -> int:
    was_queued = transfer.done == transfer.nbytes
    execute = gpu_at(engine_at(context.engine).gpu).execute
    status = call(execute, context.engine, IPC_MESSAGE, address_of(transfer))
    return AT_END if was_queued and status == DONE else status


@compiled
def send_some(context: MessageContext, transfer: Transfer) -> int:
    route = transfer.envelope.route
    status = move_on_gpu(context, transfer) if route == IPC else AT_END
    if status != AT_END:
        return status
    if transfer.done == transfer.nbytes:
        if route in (RING, PULL, IPC):
            let_go(context, transfer)
        trace(context, transfer, SEND_END)
        transfer.phase = IDLE
        return DONE
    if route == RING:
        return fill(context, transfer)
    if route == PULL:
        return await_pull(context, transfer)
    # A synchronous send cannot be left behind, unreceived, in a communicator that is freed.
    return start_piece(context, transfer, engine_at(context.engine).mpi.issend)


@compiled
def receive_some(context: MessageContext, transfer: Transfer) -> int:
    route = transfer.envelope.route
    status = move_on_gpu(context, transfer) if route == IPC else AT_END
    if status != AT_END:
        return status
    if transfer.done == transfer.nbytes:
        trace(context, transfer, RECEIVE_END)
        transfer.phase = IDLE
        return DONE
    if route == ENCLOSED:
        source = enclosure(transfer.envelope) + transfer.done
        copy(transfer.address + transfer.done, source, transfer.stop - transfer.done)
        transfer.done = transfer.stop
        return DONE
    is_long = transfer.nbytes > RING_CAPACITY  # so its sender is waiting, with the array at hand
    if route == RING and (transfer.stays or not (is_long and context.single_copy)):
        return drain(context, transfer)
    if route in (RING, PULL):
        return pull(context, transfer)
    return start_piece(context, transfer, engine_at(context.engine).mpi.irecv)


@compiled
def step(context: MessageContext, transfer: Transfer) -> int:
    phase = transfer.phase
    envelope = transfer.envelope
    if transfer.has_request:
        status = mpi_link.poll(engine_at(context.engine), transfer.request)
        transfer.has_request = status != DONE
        return status
    if phase == TO_SEND:
        trace(context, transfer, SEND_BEGIN)
        transfer.done = 0
        transfer.phase = SENDING
        return send(context, transfer)
    if phase == SENDING:
        return send_some(context, transfer)
    if phase == TO_RECEIVE:
        trace(context, transfer, RECEIVE_BEGIN)
        transfer.done = 0
        transfer.phase = AWAITING_ENVELOPE
        return DONE
    if phase == AWAITING_ENVELOPE:
        status = take(context, transfer)
        if status == DONE:
            transfer.phase = ENVELOPE_TAKEN
        return status
    if phase == ENVELOPE_TAKEN:
        is_expected = envelope.dtype == transfer.dtype and envelope.nbytes == transfer.nbytes
        transfer.phase = RECEIVING if is_expected else HELD
        return DONE
    return receive_some(context, transfer)


@compiled
def is_at_rest(transfer: Transfer) -> bool:
    if transfer.phase in (SENDING, RECEIVING) and not transfer.has_request:
        return transfer.stop <= transfer.done < transfer.nbytes
    return transfer.phase in (IDLE, HELD)


def advance(address: int, time_slice: int) -> int:
    """Work on a transfer until it is at rest or `time_slice` is over."""
    transfer = transfer_at(address)
    context = context_at(transfer.context)
    deadline = deadline_after(time_slice)
    fruitless = turns = 0
    while not is_at_rest(transfer):
        turns += 1
        status = step(context, transfer)
        if status == DONE:
            transfer.progress += 1
            fruitless = 0
        elif status == WAITING:
            fruitless += 1
        else:
            return status
        if is_at_rest(transfer) or (fruitless == 0 and turns < FEWEST_TURNS):
            continue
        if not should_go_on(engine_at(context.engine), fruitless, deadline):
            return WAITING
    return DONE
