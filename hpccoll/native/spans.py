"""What the loop and both links share: views of the layout, spans, and the fingerprint check."""

from hpccoll.native import layout
from hpccoll.native.intrinsics import (
    COPY_BYTES,
    accessor,
    address_of,
    compiled,
    copy,
    copy_line,
    fence_streams,
    load,
    store,
    stream_line,
)
from hpccoll.native.layout import (
    FINGERPRINT_BYTES,
    Channel,
    Engine,
    Fingerprint,
    Instruction,
    Stack,
)

# Numba types plain integers much faster than enum members.
DONE = layout.Status.DONE.value
WAITING = layout.Status.WAITING.value
MISMATCH = layout.Status.MISMATCH.value
INPUT = layout.Place.INPUT.value
OUTPUT = layout.Place.OUTPUT.value
PARTIAL = layout.Place.PARTIAL.value
BUNDLE = layout.Place.BUNDLE.value
SENDS = layout.Opcode.SHARED_SEND.value, layout.Opcode.MPI_SEND.value
EVEN = layout.Cutting.EVEN.value
PIECES = layout.Cutting.PIECES.value
RAGGED = layout.Cutting.RAGGED.value

SHORT_COPY_BYTES = 2048

box_at = accessor(layout.Box)
engine_at = accessor(Engine)
fingerprint_at = accessor(Fingerprint)
program_at = accessor(layout.Program)
span_limits = compiled(layout.span_limits)


@compiled
def resolve_bundle(channel: Channel, instruction: Instruction) -> None:
    span = channel.span
    span.address = channel.scratch + instruction.first_chunk
    span.box = span.staging_offset = span.nbytes = 0
    if channel.segment == 0:
        room = instruction.end_chunk - instruction.first_chunk
        span.nbytes = load(span.address, 0) if instruction.opcode in SENDS else room
    span.fingerprint.nbytes = span.nbytes


@compiled
def resolve_span(engine: Engine, channel: Channel, instruction: Instruction) -> None:
    """Fill in `channel.span`."""
    program = program_at(engine.program)
    channel.span.is_bundle = instruction.place == BUNDLE
    if channel.span.is_bundle:
        resolve_bundle(channel, instruction)
        return
    is_input = instruction.place == INPUT
    if program.cutting == EVEN:
        low = instruction.first_chunk * channel.chunk_elements
        high = instruction.end_chunk * channel.chunk_elements
    else:
        bounds = program.input_bounds if is_input else program.output_bounds
        low = load(bounds, instruction.first_chunk)
        high = load(bounds, instruction.end_chunk)
    start, stop = span_limits(program.cutting, channel.first_element, channel.elements, low, high)

    span = channel.span
    itemsize = instruction.itemsize
    span.nbytes = (stop - start) * itemsize
    partial_index = staging_index = start - channel.first_element
    if program.cutting >= PIECES:
        staging_index = instruction.piece * program.segment_elements
        partial_index = instruction.first_chunk * program.segment_elements
    span.staging_offset = staging_index * program.widest_itemsize
    if program.cutting == RAGGED:
        span.fingerprint.nbytes = (high - low) * itemsize

    span.box, boxes = 0, program.input_boxes if is_input else program.output_boxes
    if boxes != 0:
        box = box_at(boxes, instruction.first_chunk)
        span.address, span.box_offset = box.address + start - low, start - low
        span.box = address_of(box) if box.loop_count > 0 else 0
    elif is_input:
        span.address = engine.input + (start - program.input_origin) * itemsize
    elif instruction.place == OUTPUT:
        span.address = engine.output + (start - program.output_origin) * itemsize
    elif instruction.place == PARTIAL:
        span.address = channel.partials + partial_index * itemsize
    else:
        span.address = channel.partials + instruction.scratch_offset


@compiled
def copy_by_lines(target: int, source: int, nbytes: int, past_cache: bool) -> None:
    """It is at least a line long. A copy past the cache must be followed by `fence_streams`."""
    done = -target % COPY_BYTES
    copy(target, source, done)
    while done + COPY_BYTES <= nbytes:
        if past_cache:
            stream_line(target + done, source + done)
        else:
            copy_line(target + done, source + done)
        done += COPY_BYTES
    copy(target + done, source + done, nbytes - done)


@compiled
def copy_payload(target: int, source: int, nbytes: int, past_cache: bool) -> None:
    """Copy with vector moves. On Zen 3, glibc's `rep movsb` is far slower at NumPy's alignment."""
    if nbytes < SHORT_COPY_BYTES:
        copy(target, source, nbytes)
        return
    copy_by_lines(target, source, nbytes, past_cache)
    if past_cache:
        fence_streams()  # a release store does not order these


@compiled
def push(stack: Stack, address: int) -> None:
    store(stack.items, stack.count, address)
    stack.count += 1


@compiled
def check_fingerprint(engine: Engine, channel: Channel, theirs: Fingerprint, peer: int) -> int:
    ours = channel.span.fingerprint
    if channel.span.is_bundle:
        channel.span.nbytes = ours.nbytes = min(theirs.nbytes, ours.nbytes)
    # The length is compared by itself too, so that memory safety never rests on a hash.
    if theirs.digest == ours.digest and theirs.nbytes == ours.nbytes:
        return DONE
    engine.culprit = peer
    engine.expected_bytes = ours.nbytes
    copy(address_of(engine.culprit_fingerprint), address_of(theirs), FINGERPRINT_BYTES)
    return MISMATCH
