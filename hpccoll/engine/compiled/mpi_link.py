"""The link over MPI's point-to-point calls.

No receive is posted into user memory before the peer's greeting has been checked: some MPIs
write an oversized message past the end of the buffer before they report the truncation.
"""

from hpccoll.engine import layout
from hpccoll.engine.compiled.common import (
    DONE,
    WAITING,
    check_fingerprint,
    fingerprint_at,
)
from hpccoll.engine.compiled.machine import (
    accessor,
    address_of,
    call_for_int,
    compiled,
    copy,
    load,
    store,
    two_stack_words,
)
from hpccoll.engine.layout import (
    FINGERPRINT_BYTES,
    GREETING_BYTES,
    GREETING_PAYLOAD_BYTES,
    TAGS_PER_LANE,
    Engine,
    Instruction,
    Lane,
    Request,
    Stack,
)

GREETS = layout.Flag.GREETS.value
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
def test(engine: Engine, lane: Lane, request: Request) -> int:
    lane.awaited = request.peer
    return poll(engine, request)


@compiled
def complete(engine: Engine, lane: Lane, requests: Stack) -> int:
    while requests.count > 0:
        status = test(engine, lane, request_at(requests.items, requests.count - 1))
        if status != DONE:
            return status
        requests.count -= 1
    return DONE


@compiled
def greets(lane: Lane, instruction: Instruction) -> bool:
    is_first_segment = lane.segment == lane.index
    return is_first_segment and instruction.flags & GREETS != 0


@compiled
def send(engine: Engine, lane: Lane, instruction: Instruction) -> int:
    source = lane.span.address
    nbytes = lane.span.nbytes
    greeting_tag = lane.index * TAGS_PER_LANE
    if greets(lane, instruction):
        greeting = lane.scratch + instruction.scratch_offset
        enclosed = nbytes if nbytes <= GREETING_PAYLOAD_BYTES else 0
        copy(greeting, address_of(lane.span.fingerprint), FINGERPRINT_BYTES)
        copy(greeting + FINGERPRINT_BYTES, source, enclosed)
        request = new_request(lane.sends, instruction.peer)
        length = FINGERPRINT_BYTES + enclosed
        status = post(engine, engine.mpi.isend, greeting, length, greeting_tag, request)
        if status != DONE or enclosed == nbytes:
            return status
    request = new_request(lane.sends, instruction.peer)
    return post(engine, engine.mpi.isend, source, nbytes, greeting_tag + 1, request)


@compiled
def await_greeting(engine: Engine, lane: Lane, peer: int) -> int:
    request = lane.greeting_request
    if not lane.expects_greeting:
        request.peer = peer
        tag = lane.index * TAGS_PER_LANE
        status = post(engine, engine.mpi.irecv, lane.greeting, GREETING_BYTES, tag, request)
        if status != DONE:
            return status
        lane.expects_greeting = True
    status = test(engine, lane, request)
    if status != DONE:
        return status
    lane.expects_greeting = False
    return check_fingerprint(engine, lane, fingerprint_at(lane.greeting), peer)


@compiled
def receive(engine: Engine, lane: Lane, instruction: Instruction) -> int:
    target = lane.span.address
    nbytes = lane.span.nbytes
    if greets(lane, instruction):
        status = await_greeting(engine, lane, instruction.peer)
        if status != DONE:
            return status
        if nbytes <= GREETING_PAYLOAD_BYTES:
            copy(target, lane.greeting + FINGERPRINT_BYTES, nbytes)
            return DONE
    request = new_request(lane.receives, instruction.peer)
    payload_tag = lane.index * TAGS_PER_LANE + 1
    return post(engine, engine.mpi.irecv, target, nbytes, payload_tag, request)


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
