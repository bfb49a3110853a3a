"""The link between ranks of one node.

A cell announces each message. The sender chooses where the payload is (see `Form`) and the
receiver takes it from there, so the two need not agree on where their arrays came from.
"""

from hpccoll.native import layout
from hpccoll.native.intrinsics import (
    accessor,
    address_of,
    compiled,
    copy,
    load_acquire,
    now,
    read_across,
    store_release,
)
from hpccoll.native.layout import (
    CELLS_PER_FIFO,
    FINGERPRINT_BYTES,
    FRAMES_PER_LANE,
    INLINE_BYTES,
    INLINE_OFFSET,
    NO_REFERENCE,
    WINDOW_OFFSET_BITS,
    Cell,
    Edge,
    Engine,
    Instruction,
    Lane,
    Stack,
)
from hpccoll.native.spans import (
    DONE,
    INPUT,
    OUTPUT,
    WAITING,
    check_fingerprint,
    copy_payload,
    program_at,
    push,
)

INLINE = layout.Form.INLINE.value
FRAME = layout.Form.FRAME.value
WINDOW = layout.Form.WINDOW.value
PRIVATE = layout.Form.PRIVATE.value
WITHDRAWN = layout.Form.WITHDRAWN.value
LOAN = layout.Flag.LOAN.value
OVERWRITTEN = layout.Flag.OVERWRITTEN.value
REPEAT = layout.Flag.REPEAT.value
SINGLE_COPY_FAILED = layout.Status.SINGLE_COPY_FAILED.value
WINDOW_OFFSET_MASK = (1 << WINDOW_OFFSET_BITS) - 1
# A line comes from a core that shares the last-level cache well within this.
DISTANT_MISS_NANOSECONDS = 70
MISS_SMOOTHING = 4
MESSAGES_PER_SAMPLE = 3

cell_at = accessor(Cell)
claim_at = accessor(layout.Claim)
edge_at = accessor(Edge)
frame_at = accessor(layout.Frame)
stack_at = accessor(Stack)
window_at = accessor(layout.Window)
cell_offset = compiled(layout.cell_offset)


@compiled
def reference_to(engine: Engine, address: int) -> int:
    """Name an address in a way that the node's other ranks can resolve, if it is in a window."""
    windows = stack_at(engine.windows)
    for slot in range(windows.count):
        window = window_at(windows.items, slot)
        if window.address <= address < window.address + window.nbytes:
            return (slot << WINDOW_OFFSET_BITS) + (address - window.address)
    return NO_REFERENCE


@compiled
def resolve(engine: Engine, reference: int) -> int:
    window = window_at(stack_at(engine.windows).items, reference >> WINDOW_OFFSET_BITS)
    return window.address + (reference & WINDOW_OFFSET_MASK)


@compiled
def read_released(edge: Edge) -> None:
    edge.last_read = edge.released = load_acquire(edge.outbox)


@compiled
def is_released(lane: Lane, edge: Edge, sequence: int) -> bool:
    """Return whether the peer has finished with this rank's messages up to `sequence`."""
    if edge.released < sequence:
        read_released(edge)
        lane.awaited = edge.rank
    return edge.released >= sequence


@compiled
def note_arrival(engine: Engine, edge: Edge) -> None:
    """A peer that is in this call has finished with all earlier ones, which saves asking it."""
    earlier = edge.sent_before_call if edge.call == engine.fingerprint.number else edge.sent
    edge.released = max(edge.released, earlier)


@compiled
def is_distant(edge: Edge) -> bool:
    """Now and then, time a read of the peer's count. Cores move, so once is not enough."""
    edge.long_messages += 1
    if edge.long_messages % MESSAGES_PER_SAMPLE == 0:
        last_read = edge.last_read
        before = now()
        read_released(edge)
        after = now()
        if edge.last_read != last_read:  # otherwise the line was still in this core's cache
            clock_cost = now() - after
            sample = min(after - before - clock_cost, 2 * DISTANT_MISS_NANOSECONDS)
            edge.miss_nanoseconds += (sample - edge.miss_nanoseconds) // MISS_SMOOTHING
    return edge.miss_nanoseconds > DISTANT_MISS_NANOSECONDS


@compiled
def add_claim(claims: Stack, edge: Edge) -> None:
    claim = claim_at(claims.items, claims.count)
    claim.edge = address_of(edge)
    claim.sequence = edge.sent
    claims.count += 1


@compiled
def settle(lane: Lane, claims: Stack) -> int:
    while claims.count > 0:
        claim = claim_at(claims.items, claims.count - 1)
        if not is_released(lane, edge_at(claim.edge), claim.sequence):
            return WAITING
        claims.count -= 1
    return DONE


@compiled
def choose_form(engine: Engine, instruction: Instruction, nbytes: int) -> int:
    if nbytes <= INLINE_BYTES:
        return INLINE
    if instruction.flags & OVERWRITTEN:
        return FRAME
    if instruction.place == INPUT:
        in_window = engine.input_reference != NO_REFERENCE
    else:
        in_window = instruction.place == OUTPUT and engine.output_reference != NO_REFERENCE
    if instruction.flags & LOAN and engine.output_reference == NO_REFERENCE:
        in_window = False
    program = program_at(engine.program)
    if in_window and nbytes >= program.window_from:
        return WINDOW
    return PRIVATE if engine.elements * program.itemsize >= program.single_copy_from else FRAME


@compiled
def send(engine: Engine, lane: Lane, edge: Edge, instruction: Instruction) -> int:
    if not is_released(lane, edge, edge.sent + 1 - CELLS_PER_FIFO):
        return WAITING
    nbytes = lane.span.nbytes
    form = choose_form(engine, instruction, nbytes)
    lane.has_copied |= form != WINDOW
    frame = frame_at(lane.frames, lane.frame_index)
    if form == FRAME and not lane.holds_frame:
        if settle(lane, frame.readers) != DONE:
            return WAITING
        lane.holds_frame = True

    if edge.call != engine.fingerprint.number:
        edge.call = engine.fingerprint.number
        edge.sent_before_call = edge.sent
    edge.sent += 1
    cell = cell_at(edge.outbox + cell_offset(edge.sent))
    source = lane.span.address
    if form == INLINE:
        edge.loan = address_of(cell) + INLINE_OFFSET
        copy(edge.loan, source, nbytes)
    elif form == FRAME:
        edge.loan = frame.address + lane.span.frame_offset
        if not instruction.flags & REPEAT:
            is_long = nbytes >= program_at(engine.program).stream_from
            copy_payload(edge.loan, source, nbytes, is_long and is_distant(edge))
        cell.payload = edge.loan - engine.shared
        add_claim(frame.readers, edge)
    else:
        edge.loan = 0
        point_at_arrays(engine, instruction, cell, source, form)
        if not instruction.flags & LOAN:
            add_claim(lane.borrowers, edge)
    cell.form = form
    copy(address_of(cell.fingerprint), address_of(lane.span.fingerprint), FINGERPRINT_BYTES)
    store_release(address_of(cell), edge.sent)
    return DONE


@compiled
def point_at_arrays(
    engine: Engine, instruction: Instruction, cell: Cell, source: int, form: int
) -> None:
    if form == PRIVATE:
        cell.payload = source
    elif instruction.place == INPUT:
        cell.payload = engine.input_reference + (source - engine.input)
        # If it is a loan, the result belongs at the same offset of the output.
        cell.reply = engine.output_reference + (source - engine.input)
    else:
        cell.payload = engine.output_reference + (source - engine.output)


@compiled
def next_cell(edge: Edge) -> Cell:
    return cell_at(edge.inbox + cell_offset(edge.received + 1))


@compiled
def await_message(engine: Engine, lane: Lane, edge: Edge) -> int:
    cell = next_cell(edge)
    if load_acquire(address_of(cell)) <= edge.received:
        lane.awaited = edge.rank
        return WAITING
    status = check_fingerprint(engine, lane, cell.fingerprint, edge.rank)
    if status == DONE:
        note_arrival(engine, edge)
    return status


@compiled
def payload_address(engine: Engine, cell: Cell, form: int) -> int:
    """Return where a payload that this process has mapped is."""
    if form == INLINE:
        return address_of(cell) + INLINE_OFFSET
    if form == FRAME:
        return engine.shared + cell.payload
    return resolve(engine, cell.payload)


@compiled
def release(lane: Lane, edge: Edge) -> int:
    """Hand a message back. If it was withdrawn meanwhile, wait for its sender to say why."""
    if next_cell(edge).form == WITHDRAWN:
        lane.awaited = edge.rank
        return WAITING
    edge.received += 1
    store_release(edge.inbox, edge.received)
    return DONE


@compiled
def receive(engine: Engine, lane: Lane, edge: Edge, past_cache: bool) -> int:
    status = await_message(engine, lane, edge)
    if status != DONE:
        return status
    span = lane.span
    cell = next_cell(edge)
    form = cell.form
    if form == PRIVATE:
        if not read_across(edge.pid, span.address, cell.payload, span.nbytes):
            engine.culprit = edge.rank
            return SINGLE_COPY_FAILED
    elif form != WITHDRAWN:
        copy_payload(span.address, payload_address(engine, cell, form), span.nbytes, past_cache)
    return release(lane, edge)


@compiled
def add_operand(engine: Engine, lane: Lane, edge: Edge, is_loan: bool) -> int:
    status = await_message(engine, lane, edge)
    if status != DONE:
        return status
    cell = next_cell(edge)
    form = cell.form
    if form == WITHDRAWN:
        return release(lane, edge)
    lane.has_copied |= form != WINDOW
    source = payload_address(engine, cell, form)
    push(lane.operands, source)
    if is_loan:
        push(lane.targets, resolve(engine, cell.reply) if form == WINDOW else source)
    return DONE


@compiled
def collect(lane: Lane, edge: Edge) -> int:
    if not is_released(lane, edge, edge.sent):
        return WAITING
    if edge.loan != 0:
        target = lane.span.address
        copy_payload(target, edge.loan, lane.span.nbytes, False)
    return DONE


@compiled
def end_round(lane: Lane) -> int:
    if lane.holds_frame:
        lane.holds_frame = False
        lane.frame_index = (lane.frame_index + 1) % FRAMES_PER_LANE
    return settle(lane, lane.borrowers)
