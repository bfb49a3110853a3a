"""What the loop and both links share: views of the layout, spans, and the fingerprint check."""

from hpccoll.engine import layout
from hpccoll.engine.compiled.machine import (
    COPY_BYTES,
    accessor,
    address_of,
    compiled,
    copy,
    copy_line,
    fence_streams,
    store,
    stream_line,
)
from hpccoll.engine.layout import (
    FINGERPRINT_BYTES,
    Engine,
    Fingerprint,
    Instruction,
    Lane,
    Stack,
)

# Numba types plain integers much faster than enum members.
DONE = layout.Status.DONE.value
WAITING = layout.Status.WAITING.value
MISMATCH = layout.Status.MISMATCH.value
INPUT = layout.Place.INPUT.value
OUTPUT = layout.Place.OUTPUT.value
PARTIAL = layout.Place.PARTIAL.value
SHORT_COPY_BYTES = 2048

engine_at = accessor(Engine)
fingerprint_at = accessor(Fingerprint)
program_at = accessor(layout.Program)


@compiled
def span_offset(lane: Lane, instruction: Instruction) -> int:
    """Return the bytes from the start of the segment to the instruction's first chunk."""
    return min(instruction.first_chunk * lane.chunk_elements, lane.elements) * instruction.itemsize


@compiled
def span_bytes(lane: Lane, instruction: Instruction) -> int:
    end = min(instruction.end_chunk * lane.chunk_elements, lane.elements) * instruction.itemsize
    return end - span_offset(lane, instruction)


@compiled
def span_address(engine: Engine, lane: Lane, instruction: Instruction) -> int:
    offset = span_offset(lane, instruction)
    if instruction.place == INPUT:
        return engine.input + lane.first_element * instruction.itemsize + offset
    if instruction.place == OUTPUT:
        return engine.output + lane.first_element * instruction.itemsize + offset
    if instruction.place == PARTIAL:
        return lane.scratch + offset
    return lane.scratch + instruction.scratch_offset


@compiled
def copy_payload(target: int, source: int, nbytes: int, past_cache: bool) -> None:
    """Copy with vector moves. On Zen 3, glibc's `rep movsb` is far slower at NumPy's alignment."""
    if nbytes < SHORT_COPY_BYTES:
        copy(target, source, nbytes)
        return
    done = -target % COPY_BYTES
    copy(target, source, done)
    while done + COPY_BYTES <= nbytes:
        if past_cache:
            stream_line(target + done, source + done)
        else:
            copy_line(target + done, source + done)
        done += COPY_BYTES
    copy(target + done, source + done, nbytes - done)
    if past_cache:
        fence_streams()  # a release store does not order these


@compiled
def push(stack: Stack, address: int) -> None:
    store(stack.items, stack.count, address)
    stack.count += 1


@compiled
def check_fingerprint(engine: Engine, theirs: Fingerprint, peer: int) -> int:
    ours = engine.fingerprint
    # The length is compared by itself too, so that memory safety never rests on a hash.
    if theirs.digest == ours.digest and theirs.nbytes == ours.nbytes:
        return DONE
    engine.culprit = peer
    copy(address_of(engine.culprit_fingerprint), address_of(theirs), FINGERPRINT_BYTES)
    return MISMATCH
