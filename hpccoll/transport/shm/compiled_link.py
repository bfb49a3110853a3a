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
    INLINE_BYTES,
    INLINE_OFFSET,
    NEVER,
    NO_REFERENCE,
    STAGING_BUFFERS_PER_CHANNEL,
    WINDOW_OFFSET_BITS,
    Cell,
    Channel,
    Edge,
    Engine,
    Instruction,
    Stack,
)
from hpccoll.native.packer import read_span, write_span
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
STAGING = layout.Form.STAGING.value
STREAMED = layout.Form.STREAMED.value
WINDOW = layout.Form.WINDOW.value
PRIVATE = layout.Form.PRIVATE.value
WITHDRAWN = layout.Form.WITHDRAWN.value
REMOTE_REDUCTION = layout.Flag.REMOTE_REDUCTION.value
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
staging_at = accessor(layout.Staging)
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
def is_released(channel: Channel, edge: Edge, sequence: int) -> bool:
    """Return whether the peer has finished with this rank's messages up to `sequence`."""
    if edge.released < sequence:
        read_released(edge)
        channel.awaited = edge.rank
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
            # An interrupt may have stretched either interval.
            sample = min(max(after - before - clock_cost, 0), 2 * DISTANT_MISS_NANOSECONDS)
            edge.miss_nanoseconds += (sample - edge.miss_nanoseconds) // MISS_SMOOTHING
    return edge.miss_nanoseconds > DISTANT_MISS_NANOSECONDS


@compiled
def add_claim(claims: Stack, edge: Edge) -> None:
    claim = claim_at(claims.items, claims.count)
    claim.edge = address_of(edge)
    claim.sequence = edge.sent
    claims.count += 1


@compiled
def settle(channel: Channel, claims: Stack) -> int:
    while claims.count > 0:
        claim = claim_at(claims.items, claims.count - 1)
        if not is_released(channel, edge_at(claim.edge), claim.sequence):
            return WAITING
        claims.count -= 1
    return DONE


@compiled
def choose_form(engine: Engine, instruction: Instruction, span: layout.Span) -> int:
    nbytes = span.nbytes
    if nbytes <= INLINE_BYTES:
        return INLINE
    if instruction.flags & OVERWRITTEN or span.box != 0:
        return STAGING
    if instruction.place == INPUT:
        in_window = engine.input_reference != NO_REFERENCE
    else:
        in_window = instruction.place == OUTPUT and engine.output_reference != NO_REFERENCE
    if instruction.flags & REMOTE_REDUCTION and engine.output_reference == NO_REFERENCE:
        in_window = False
    program = program_at(engine.program)
    if in_window and nbytes >= program.window_from:
        return WINDOW
    return PRIVATE if engine.elements * program.itemsize >= program.single_copy_from else STAGING


@compiled
def new_cell(engine: Engine, edge: Edge) -> Cell:
    if edge.call != engine.fingerprint.number:
        edge.call = engine.fingerprint.number
        edge.sent_before_call = edge.sent
    edge.sent += 1
    return cell_at(edge.outbox + cell_offset(edge.sent))


@compiled
def publish(channel: Channel, edge: Edge, cell: Cell, form: int) -> None:
    cell.form = form
    copy(address_of(cell.fingerprint), address_of(channel.span.fingerprint), FINGERPRINT_BYTES)
    store_release(address_of(cell), edge.sent)


@compiled
def send(engine: Engine, channel: Channel, edge: Edge, instruction: Instruction) -> int:
    if not is_released(channel, edge, edge.sent + 1 - CELLS_PER_FIFO):
        return WAITING
    form = choose_form(engine, instruction, channel.span)
    channel.has_copied |= form != WINDOW
    may_stream = form == STAGING and channel.span.nbytes >= program_at(engine.program).stream_from
    # This comes before `settle` reads the peer's count, which would leave no miss to time.
    streams = may_stream and is_distant(edge)
    staging = staging_at(channel.staging_buffers, channel.staging_index)
    if form == STAGING and not channel.holds_staging:
        if settle(channel, staging.readers) != DONE:
            return WAITING
        channel.holds_staging = True

    cell = new_cell(engine, edge)
    source = channel.span.address
    if form == INLINE:
        edge.remote_reduction = address_of(cell) + INLINE_OFFSET
        read_span(channel.span, edge.remote_reduction, False)
    elif form == STAGING:
        edge.remote_reduction = staging.address + channel.span.staging_offset
        if not instruction.flags & REPEAT:
            read_span(channel.span, edge.remote_reduction, streams)
        cell.payload = edge.remote_reduction - engine.shared
        add_claim(staging.readers, edge)
    else:
        edge.remote_reduction = 0
        point_at_arrays(engine, instruction, cell, source, form)
        if not instruction.flags & REMOTE_REDUCTION:
            add_claim(channel.borrowers, edge)
    publish(channel, edge, cell, STREAMED if streams else form)
    return DONE


@compiled
def point_at_arrays(
    engine: Engine, instruction: Instruction, cell: Cell, source: int, form: int
) -> None:
    if form == PRIVATE:
        cell.payload = source
    elif instruction.place == INPUT:
        cell.payload = engine.input_reference + (source - engine.input)
        # If it is a remote reduction, the result belongs at the same offset of the output.
        cell.reply = engine.output_reference + (source - engine.input)
    else:
        cell.payload = engine.output_reference + (source - engine.output)


@compiled
def next_cell(edge: Edge) -> Cell:
    return cell_at(edge.inbox + cell_offset(edge.received + 1))


@compiled
def await_message(engine: Engine, channel: Channel, edge: Edge) -> int:
    cell = next_cell(edge)
    if load_acquire(address_of(cell)) <= edge.received:
        channel.awaited = edge.rank
        return WAITING
    status = check_fingerprint(engine, channel, cell.fingerprint, edge.rank)
    if status == DONE:
        note_arrival(engine, edge)
    return status


@compiled
def payload_address(engine: Engine, cell: Cell, form: int) -> int:
    """Return where a payload that this process has mapped is."""
    if form == INLINE:
        return address_of(cell) + INLINE_OFFSET
    if form in (STAGING, STREAMED):
        return engine.shared + cell.payload
    return resolve(engine, cell.payload)


@compiled
def release(channel: Channel, edge: Edge) -> int:
    """Hand a message back. If it was withdrawn meanwhile, wait for its sender to say why."""
    if next_cell(edge).form == WITHDRAWN:
        channel.awaited = edge.rank
        return WAITING
    edge.received += 1
    store_release(edge.inbox, edge.received)
    return DONE


@compiled
def receive(engine: Engine, channel: Channel, edge: Edge, past_cache: bool) -> int:
    status = await_message(engine, channel, edge)
    if status != DONE:
        return status
    span = channel.span
    cell = next_cell(edge)
    form = cell.form
    if form == STAGING and program_at(engine.program).stream_from != NEVER:
        past_cache = False  # streaming stores slow down reads from a near core's cache
    if form == PRIVATE:
        landing = channel.scratch if span.box else span.address
        if not read_across(edge.pid, landing, cell.payload, span.nbytes):
            engine.culprit = edge.rank
            return SINGLE_COPY_FAILED
        if span.box:
            write_span(span, landing, past_cache)
    elif form != WITHDRAWN:
        write_span(span, payload_address(engine, cell, form), past_cache)
    return release(channel, edge)


@compiled
def add_operand(engine: Engine, channel: Channel, edge: Edge, is_remote_reduction: bool) -> int:
    status = await_message(engine, channel, edge)
    if status != DONE:
        return status
    cell = next_cell(edge)
    form = cell.form
    if form == WITHDRAWN:
        return release(channel, edge)
    channel.has_copied |= form != WINDOW
    source = payload_address(engine, cell, form)
    push(channel.operands, source)
    if is_remote_reduction:
        push(channel.targets, resolve(engine, cell.reply) if form == WINDOW else source)
    return DONE


@compiled
def collect(channel: Channel, edge: Edge) -> int:
    if not is_released(channel, edge, edge.sent):
        return WAITING
    if edge.remote_reduction != 0:
        target = channel.span.address
        copy_payload(target, edge.remote_reduction, channel.span.nbytes, False)
    return DONE


@compiled
def end_round(channel: Channel) -> int:
    if channel.holds_staging:
        channel.holds_staging = False
        channel.staging_index = (channel.staging_index + 1) % STAGING_BUFFERS_PER_CHANNEL
    return settle(channel, channel.borrowers)
