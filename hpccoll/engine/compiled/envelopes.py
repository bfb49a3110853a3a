"""Sends and takes the envelope of a point-to-point message, and chooses its payload's route."""

from hpccoll.engine import message_layout
from hpccoll.engine.compiled import mpi_link, pipes
from hpccoll.engine.compiled.common import DONE, WAITING, engine_at
from hpccoll.engine.compiled.machine import (
    accessor,
    address_of,
    compiled,
    copy,
    load,
    load_acquire,
    store,
    store_release,
)
from hpccoll.engine.compiled.shared_link import edge_at, read_released
from hpccoll.engine.layout import FIRST_USER_TAG, GREETING_PAYLOAD_BYTES, WORD_BYTES, Edge
from hpccoll.engine.message_layout import (
    DETOUR_OFFSET,
    FIRST_SLOT_OFFSET,
    LETTERBOX_SLOTS,
    LETTERBOX_TAG,
    LONGEST_ENVELOPE_BYTES,
    PIPE_CAPACITY,
    SLOT_BYTES,
    SLOT_ROOM,
    Envelope,
    Post,
    Transfer,
)

ENCLOSED = message_layout.Route.ENCLOSED.value
PIPE = message_layout.Route.PIPE.value
PULL = message_layout.Route.PULL.value
MPI = message_layout.Route.MPI.value
ON_DEVICE = message_layout.Trait.ON_DEVICE.value

envelope_at = accessor(Envelope)
enclosure_offset = compiled(message_layout.enclosure_offset)


@compiled
def enclosure(envelope: Envelope) -> int:
    return address_of(envelope) + enclosure_offset(envelope.ndim)


@compiled
def length_of(envelope: Envelope) -> int:
    enclosed = envelope.nbytes if envelope.route == ENCLOSED else 0
    return enclosure_offset(envelope.ndim) + enclosed


@compiled
def slot_of(letterbox: int, number: int) -> int:
    return letterbox + FIRST_SLOT_OFFSET + number % LETTERBOX_SLOTS * SLOT_BYTES


@compiled
def is_numbered(post: Post, transfer: Transfer) -> bool:
    return transfer.tag == LETTERBOX_TAG and load(post.edges, transfer.peer) != 0


@compiled
def has_free_slot(edge: Edge) -> bool:
    if edge.sent - edge.released >= LETTERBOX_SLOTS:
        read_released(edge)
    return edge.sent - edge.released < LETTERBOX_SLOTS


@compiled
def choose_route(post: Post, transfer: Transfer, has_slot: bool) -> int:
    envelope = transfer.envelope
    if envelope.traits & ON_DEVICE:
        return MPI
    is_short = transfer.nbytes <= GREETING_PAYLOAD_BYTES
    fits_slot = enclosure_offset(envelope.ndim) + transfer.nbytes <= SLOT_ROOM
    if (fits_slot and has_slot) or (is_short and not has_slot):
        return ENCLOSED
    # A sender that has gone back to its program cannot feed a pipe.
    is_fed = transfer.stays or transfer.nbytes <= PIPE_CAPACITY
    is_local = load(post.edges, transfer.peer) != 0
    if is_local and (is_fed or post.single_copy) and pipes.claim(post, transfer):
        return PIPE if is_fed else PULL
    return ENCLOSED if is_short else MPI


@compiled
def send(post: Post, transfer: Transfer) -> int:
    """Start the envelope on its way. Afterwards `has_request` says whether MPI is still at it."""
    envelope = transfer.envelope
    edge = edge_at(load(post.edges, transfer.peer))
    numbered = is_numbered(post, transfer)
    has_slot = numbered and has_free_slot(edge)
    envelope.route = choose_route(post, transfer, has_slot)
    if envelope.route == ENCLOSED:
        copy(enclosure(envelope), transfer.address, transfer.nbytes)
        transfer.done = transfer.nbytes
    elif envelope.route == PIPE:
        pipes.fill(post, transfer)
    length = length_of(envelope)
    if numbered:
        edge.sent += 1
        if has_slot and length <= SLOT_ROOM:
            slot = slot_of(edge.outbox, edge.sent)
            copy(slot + WORD_BYTES, address_of(envelope), length)
            store_release(slot, edge.sent)
            return DONE
        store_release(edge.outbox + DETOUR_OFFSET, edge.sent)
    store(post.sent, transfer.peer, load(post.sent, transfer.peer) + 1)
    return start_request(
        post, transfer, engine_at(post.engine).mpi.isend, address_of(envelope), length
    )


@compiled
def take(post: Post, transfer: Transfer) -> int:
    """Take the next envelope if it has come. Afterwards `has_request` says whether MPI still is."""
    engine = engine_at(post.engine)
    edge = edge_at(load(post.edges, transfer.peer))
    numbered = is_numbered(post, transfer)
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
    post.received += 1
    return start_request(post, transfer, engine.mpi.irecv, target, LONGEST_ENVELOPE_BYTES)


@compiled
def count_taken(edge: Edge) -> None:
    edge.received += 1
    store_release(edge.inbox, edge.received)


@compiled
def start_request(post: Post, transfer: Transfer, function: int, buffer: int, nbytes: int) -> int:
    transfer.has_request = True
    transfer.request.peer = transfer.peer
    tag = FIRST_USER_TAG + transfer.tag
    return mpi_link.post(engine_at(post.engine), function, buffer, nbytes, tag, transfer.request)
