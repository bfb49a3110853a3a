"""The link over MPI's point-to-point calls.

No receive is posted into user memory before the peer's eager header has been checked: some MPIs
write an oversized message past the end of the buffer before they report the truncation.
"""

from hpccoll.native import layout
from hpccoll.native.intrinsics import (
    accessor,
    address_of,
    call_for_int,
    compiled,
    copy,
    load,
    now,
    pause,
    sched_yield,
    store,
    two_stack_words,
)
from hpccoll.native.layout import (
    EAGER_HEADER_BYTES,
    EAGER_HEADER_PAYLOAD_BYTES,
    FINGERPRINT_BYTES,
    ONE_TRY,
    ONLY_SPIN,
    TAGS_PER_CHANNEL,
    Channel,
    Engine,
    Instruction,
    Request,
    Stack,
)
from hpccoll.native.spans import DONE, WAITING, check_fingerprint, fingerprint_at

HAS_HEADER = layout.Flag.HAS_HEADER.value
PINNED, ON_DEVICE = layout.Flag.PINNED.value, layout.Flag.ON_DEVICE.value
MPI_FAILED = layout.Status.MPI_FAILED.value
MPI_SUCCESS = 0

request_at = accessor(Request)


@compiled
def status_of(engine: Engine, code: int, peer: int) -> int:
    if code == MPI_SUCCESS:
        return DONE
    engine.error_code = code
    engine.culprit = peer
    return MPI_FAILED


@compiled
def new_request(requests: Stack, peer: int) -> Request:
    request = request_at(requests.items, requests.count)
    request.peer = peer
    requests.count += 1
    return request


@compiled
def post(
    engine: Engine, function: int, buffer: int, nbytes: int, tag: int, request: Request
) -> int:
    """Call MPI_Isend or MPI_Irecv."""
    mpi = engine.mpi
    peer = request.peer
    code = call_for_int(
        function, buffer, nbytes, mpi.byte, peer, tag, mpi.comm, address_of(request)
    )
    return status_of(engine, code, peer)


@compiled
def poll(engine: Engine, request: Request) -> int:
    is_complete = two_stack_words()
    store(is_complete, 0, 0)
    code = call_for_int(engine.mpi.test, address_of(request), is_complete, engine.mpi.status)
    if code == MPI_SUCCESS and load(is_complete, 0) == 0:
        return WAITING
    return status_of(engine, code, request.peer)


@compiled
def test(engine: Engine, channel: Channel, request: Request) -> int:
    channel.awaited = request.peer
    return poll(engine, request)


@compiled
def complete(engine: Engine, channel: Channel, requests: Stack) -> int:
    while requests.count > 0:
        status = test(engine, channel, request_at(requests.items, requests.count - 1))
        if status != DONE:
            return status
        requests.count -= 1
    return DONE


@compiled
def has_header(channel: Channel, instruction: Instruction) -> bool:
    is_first_segment = channel.segment == channel.index
    return is_first_segment and instruction.flags & HAS_HEADER != 0


@compiled
def address_for_mpi(channel: Channel, instruction: Instruction) -> int:
    is_pinned = instruction.flags & PINNED
    return channel.pinned + instruction.pinned if is_pinned else channel.span.address


@compiled
def is_enclosed(instruction: Instruction, nbytes: int) -> bool:
    return nbytes <= (0 if instruction.flags & ON_DEVICE else EAGER_HEADER_PAYLOAD_BYTES)


@compiled
def send(engine: Engine, channel: Channel, instruction: Instruction) -> int:
    source = address_for_mpi(channel, instruction)
    nbytes = channel.span.nbytes
    eager_header_tag = channel.index * TAGS_PER_CHANNEL
    if has_header(channel, instruction):
        eager_header = channel.scratch + instruction.scratch_offset
        enclosed = nbytes if is_enclosed(instruction, nbytes) else 0
        copy(eager_header, address_of(channel.span.fingerprint), FINGERPRINT_BYTES)
        copy(eager_header + FINGERPRINT_BYTES, source, enclosed)
        request = new_request(channel.sends, instruction.peer)
        length = FINGERPRINT_BYTES + enclosed
        status = post(engine, engine.mpi.isend, eager_header, length, eager_header_tag, request)
        if status != DONE or enclosed == nbytes:
            return status
    request = new_request(channel.sends, instruction.peer)
    return post(engine, engine.mpi.isend, source, nbytes, eager_header_tag + 1, request)


@compiled
def await_eager_header(engine: Engine, channel: Channel, peer: int) -> int:
    request = channel.eager_header_request
    if not channel.expects_eager_header:
        request.peer = peer
        tag = channel.index * TAGS_PER_CHANNEL
        status = post(
            engine, engine.mpi.irecv, channel.eager_header, EAGER_HEADER_BYTES, tag, request
        )
        if status != DONE:
            return status
        channel.expects_eager_header = True
    status = test(engine, channel, request)
    if status != DONE:
        return status
    channel.expects_eager_header = False
    return check_fingerprint(engine, channel, fingerprint_at(channel.eager_header), peer)


@compiled
def receive(engine: Engine, channel: Channel, instruction: Instruction) -> int:
    target = address_for_mpi(channel, instruction)
    span = channel.span
    if has_header(channel, instruction):
        status = await_eager_header(engine, channel, instruction.peer)
        if status != DONE:
            return status
        if is_enclosed(instruction, span.nbytes):
            copy(target, channel.eager_header + FINGERPRINT_BYTES, span.nbytes)
            return DONE
    request = new_request(channel.receives, instruction.peer)
    payload_tag = channel.index * TAGS_PER_CHANNEL + 1
    return post(engine, engine.mpi.irecv, target, span.nbytes, payload_tag, request)


@compiled
def has_message(engine: Engine, source: int, tag: int) -> bool:
    mpi = engine.mpi
    found = two_stack_words()
    store(found, 0, 0)
    call_for_int(mpi.iprobe, source, tag, mpi.comm, found, mpi.status)
    return load(found, 0) != 0


@compiled
def keep_mpi_moving(engine: Engine) -> None:
    """Let MPI work on the program's own requests, which the awaited peer may be waiting for.

    A probe would do that too, but MPICH's walks through all messages that have not been received.
    """
    mpi = engine.mpi
    call_for_int(mpi.get_status, mpi.endless_request, two_stack_words(), mpi.status)


@compiled
def deadline_after(time_slice: int) -> int:
    return now() + time_slice if time_slice > 0 else time_slice


@compiled
def should_go_on(engine: Engine, fruitless: int, deadline: int) -> bool:
    """Pause as suits that many `fruitless` tries in a row, and return whether to make another."""
    if deadline == ONE_TRY:
        return False
    if 0 < fruitless <= engine.spins:
        pause()
        return True
    if deadline == ONLY_SPIN:
        return fruitless == 0
    if fruitless > 0:
        keep_mpi_moving(engine)
    if now() > deadline:
        return False  # with the core, which a caller that is not waiting needs
    if fruitless > 0:
        sched_yield()
    return True
