"""The loop's instructions for GPU arrays: copy, launch, record and wait, and the CUDA IPC link.

The host decides, and the GPU follows. Cells in the host's shared memory announce each message, and
the host then waits for its sender's event. So no stream waits for another process, whose queued
work would be lost with it, unless `block_current_stream` has asked for that.
"""

from hpccoll.native import gpu_layout, layout, message_layout
from hpccoll.native.gpu_layout import (
    ARENA_SLOT,
    CUDA_ERROR_NOT_READY,
    CUDA_SUCCESS,
    FIRST_RING_OFFSET,
    GPU_CHANNELS,
    GPU_RING_BYTES,
    GPU_RING_CHUNK_BYTES,
    GPU_SEGMENT_BYTES,
    GPU_STREAMS,
    MESSAGE_STREAM,
    NO_FLAGS,
    NO_READER,
    GpuState,
    GpuStream,
)
from hpccoll.native.intrinsics import (
    accessor,
    call_for_int,
    compiled,
    load,
    load_acquire,
    store,
    store_release,
    two_stack_words,
)
from hpccoll.native.layout import (
    CELLS_PER_FIFO,
    NO_PEER,
    NO_REFERENCE,
    WINDOW_OFFSET_BITS,
    Channel,
    Edge,
    Engine,
    Instruction,
    Opcode,
)
from hpccoll.native.message_layout import DRAINED_OFFSET, RING_BYTES, Transfer
from hpccoll.native.spans import DONE, INPUT, OUTPUT, WAITING, engine_at, program_at, push
from hpccoll.transport import compiled_messages as messages
from hpccoll.transport.shm import compiled_link as shared_link
from hpccoll.transport.shm.compiled_link import OVERWRITTEN, STAGING, WINDOW, WITHDRAWN, edge_at

DOWNLOAD, UPLOAD = Opcode.GPU_DOWNLOAD.value, Opcode.GPU_UPLOAD.value
LAUNCH, RECORD = Opcode.GPU_LAUNCH.value, Opcode.GPU_RECORD.value
WAIT, DRAIN = Opcode.GPU_WAIT.value, Opcode.GPU_DRAIN.value
STAGE, SEND = Opcode.IPC_STAGE.value, Opcode.IPC_SEND.value
OPERAND, RELEASE = Opcode.IPC_OPERAND.value, Opcode.IPC_RELEASE.value
ACQUIRE, RESTORE = Opcode.GPU_ACQUIRE.value, Opcode.GPU_RESTORE.value
ENTER, LEAVE, MESSAGE = Opcode.GPU_ENTER.value, Opcode.GPU_LEAVE.value, Opcode.IPC_MESSAGE.value
THROUGH_HOST = layout.Route.THROUGH_HOST.value
GPU_FAILED = layout.Status.GPU_FAILED.value
WAS_CURRENT, HAS_PUSHED = DONE, WAITING  # the outcomes of ACQUIRE

ACCESS_BYTES = 16  # of the kernels' widest loads and stores
THREADS_PER_BLOCK = 256
MOST_BLOCKS = 2**31 - 1
NO_SHARED_MEMORY = NO_EXTRA_OPTIONS = 0

call_at = accessor(gpu_layout.GpuCall)
channel_at = accessor(Channel)
gpu_at = accessor(GpuState)
instruction_at = accessor(Instruction)
kernel_at = accessor(gpu_layout.GpuKernel)
stream_at = accessor(GpuStream)


@compiled
def status_of(engine: Engine, code: int) -> int:
    if code == CUDA_SUCCESS:
        return DONE
    engine.error_code = code
    return GPU_FAILED


@compiled
def copy(engine: Engine, stream: GpuStream, target: int, source: int, nbytes: int) -> int:
    if nbytes == 0 or target == source:
        return DONE
    function = gpu_at(engine.gpu).driver.cuMemcpyAsync
    return status_of(engine, call_for_int(function, target, source, nbytes, stream.stream))


@compiled
def record(engine: Engine, stream: GpuStream) -> int:
    function = gpu_at(engine.gpu).driver.cuEventRecord
    return status_of(engine, call_for_int(function, stream.event, stream.stream))


@compiled
def wait(engine: Engine, stream: GpuStream, event: int) -> int:
    function = gpu_at(engine.gpu).driver.cuStreamWaitEvent
    return status_of(engine, call_for_int(function, stream.stream, event, NO_FLAGS))


@compiled
def readiness(engine: Engine, code: int) -> int:
    return WAITING if code == CUDA_ERROR_NOT_READY else status_of(engine, code)


@compiled
def ends_once_queued(gpu: GpuState) -> bool:
    work = call_at(gpu.call).work
    return work != 0 and work == gpu.undrained_work


@compiled
def wait_for_peer(engine: Engine, stream_index: int, local_rank: int) -> int:
    gpu = gpu_at(engine.gpu)
    event = load(gpu.peer_events, local_rank * GPU_STREAMS + stream_index)
    if stream_index != MESSAGE_STREAM and ends_once_queued(gpu):
        return wait(engine, stream_at(gpu.streams, stream_index), event)
    return readiness(engine, call_for_int(gpu.driver.cuEventQuery, event))


@compiled
def drain(engine: Engine, stream: GpuStream) -> int:
    return readiness(engine, call_for_int(gpu_at(engine.gpu).driver.cuStreamQuery, stream.stream))


@compiled
def launch(engine: Engine, stream: GpuStream, channel: Channel, instruction: Instruction) -> int:
    """The parameters are those of `hpccoll_kernels.cuda.kernel`."""
    sources, count = channel.operands.items, channel.operands.count
    target, target_itemsize = channel.span.address, instruction.itemsize
    channel.operands.count = 0
    if channel.span.nbytes == 0 or instruction.kernel == 0:
        return copy(engine, stream, target, load(sources, 0), channel.span.nbytes)
    gpu, kernel = gpu_at(engine.gpu), kernel_at(instruction.kernel)
    elements = channel.span.nbytes // target_itemsize

    # The narrower type has just one aligned element in each pack, so it says where packs start.
    if kernel.source_itemsize < target_itemsize:
        start = (-load(sources, 0) % ACCESS_BYTES) // kernel.source_itemsize
    else:
        start = (-target % ACCESS_BYTES) // target_itemsize
    address_bits = target + start * target_itemsize
    for index in range(count):
        address_bits |= load(sources, index) + start * kernel.source_itemsize
        store(gpu.parameters, index, load(sources, index))
    packs = (elements - start) // kernel.pack_length
    if address_bits % ACCESS_BYTES or packs <= 0:
        start = packs = 0
    body = packs * kernel.pack_length
    for index, value in enumerate((count, target, elements, start, start + body, engine.size)):
        store(gpu.parameters, kernel.capacity + index, value)

    blocks = min(-(-max(packs, elements - body) // THREADS_PER_BLOCK), MOST_BLOCKS)
    code = call_for_int(
        gpu.driver.cuLaunchKernel,
        kernel.function,
        blocks,
        1,
        1,
        THREADS_PER_BLOCK,
        1,
        1,
        NO_SHARED_MEMORY,
        stream.stream,
        gpu.parameter_pointers,
        NO_EXTRA_OPTIONS,
    )
    return status_of(engine, code)


@compiled
def window_of(gpu: GpuState, slot: int, local_rank: int) -> int:
    return load(gpu.windows, slot * gpu.local_size + local_rank)


@compiled
def reference_in_window(gpu: GpuState, channel: Channel, instruction: Instruction) -> int:
    """Return where a peer can read the span as it lies, or NO_REFERENCE."""
    if instruction.place in (INPUT, OUTPUT) and not instruction.flags & OVERWRITTEN:
        for slot in range(ARENA_SLOT + 1, gpu.window_count):
            offset = channel.span.address - window_of(gpu, slot, gpu.local_rank)
            if 0 <= offset < load(gpu.window_bytes, slot):
                return (slot << WINDOW_OFFSET_BITS) + offset
    return NO_REFERENCE


@compiled
def arena_offset(channel: Channel) -> int:
    return channel.index * GPU_SEGMENT_BYTES + channel.span.staging_offset


@compiled
def stage(engine: Engine, stream: GpuStream, channel: Channel, instruction: Instruction) -> int:
    gpu = gpu_at(engine.gpu)
    if reference_in_window(gpu, channel, instruction) != NO_REFERENCE:
        return DONE
    target = window_of(gpu, ARENA_SLOT, gpu.local_rank) + arena_offset(channel)
    return copy(engine, stream, target, channel.span.address, channel.span.nbytes)


@compiled
def send(engine: Engine, channel: Channel, edge: Edge, instruction: Instruction) -> int:
    if not shared_link.is_released(channel, edge, edge.sent + 1 - CELLS_PER_FIFO):
        return WAITING
    reference = reference_in_window(gpu_at(engine.gpu), channel, instruction)
    is_staged = reference == NO_REFERENCE
    channel.has_copied |= is_staged
    cell = shared_link.new_cell(engine, edge)
    cell.payload = arena_offset(channel) if is_staged else reference
    shared_link.publish(channel, edge, cell, STAGING if is_staged else WINDOW)
    return DONE


@compiled
def add_operand(engine: Engine, channel: Channel, edge: Edge) -> int:
    status = shared_link.await_message(engine, channel, edge)
    if status != DONE:
        return status
    cell = shared_link.next_cell(edge)
    if cell.form == WITHDRAWN:
        return shared_link.release(channel, edge)
    channel.has_copied |= cell.form != WINDOW
    window = window_of(gpu_at(engine.gpu), cell.payload >> WINDOW_OFFSET_BITS, edge.local_rank)
    push(channel.operands, window + (cell.payload & shared_link.WINDOW_OFFSET_MASK))
    return DONE


@compiled
def run_instruction(engine: Engine, channel: Channel, instruction: Instruction) -> int:
    opcode, span = instruction.opcode, channel.span
    stream = stream_at(gpu_at(engine.gpu).streams, channel.index)
    edge = edge_at(channel.edges, instruction.edge)
    if opcode == LAUNCH:
        return launch(engine, stream, channel, instruction)
    if opcode == RECORD:
        return record(engine, stream)
    if opcode == WAIT:
        channel.awaited = instruction.peer
        return wait_for_peer(engine, channel.index, instruction.edge)
    if opcode == DRAIN:
        channel.awaited = NO_PEER
        return drain(engine, stream)
    if opcode == DOWNLOAD:
        return copy(engine, stream, channel.pinned + instruction.pinned, span.address, span.nbytes)
    if opcode == UPLOAD:
        return copy(engine, stream, span.address, channel.pinned + instruction.pinned, span.nbytes)
    if opcode == STAGE:
        return stage(engine, stream, channel, instruction)
    if opcode == SEND:
        return send(engine, channel, edge, instruction)
    if opcode == OPERAND:
        return add_operand(engine, channel, edge)
    if opcode == RELEASE:
        return shared_link.release(channel, edge)
    return DONE if shared_link.is_released(channel, edge, edge.sent) else WAITING


@compiled
def hand_on(engine: Engine, earlier: GpuStream, later: GpuStream) -> int:
    return record(engine, earlier) or wait(engine, later, earlier.event)


@compiled
def enter(engine: Engine) -> int:
    """Put the call behind the caller's work. All channels start from the first one's stream."""
    gpu = gpu_at(engine.gpu)
    call, first = call_at(gpu.call), stream_at(gpu.streams)
    is_through_host = program_at(engine.program).route == THROUGH_HOST
    if not gpu.has_entered:
        gpu.has_entered, gpu.has_left = True, False
        gpu.has_forked = engine.busy_channels > 1 and not is_through_host
        status = wait(engine, first, call.ready) if call.ready != 0 else DONE
        if status == DONE and gpu.has_forked:
            status = hand_on(engine, first, stream_at(gpu.streams, 1))
        if status != DONE:
            return status
        if is_through_host:
            gpu.device_input, gpu.device_output = engine.input, engine.output
            engine.input = gpu.host_input
            is_in_place = gpu.device_input == gpu.device_output
            engine.output = gpu.host_input if is_in_place else gpu.host_output
            status = copy(engine, first, engine.input, gpu.device_input, call.input_bytes)
            return status or drain(engine, first)
        for index in range(GPU_CHANNELS):
            channel_at(engine.channels, index).partials = stream_at(gpu.streams, index).scratch
            channel_at(engine.channels, index).pinned = stream_at(gpu.streams, index).pinned
    return drain(engine, first) if is_through_host else DONE


@compiled
def leave(engine: Engine) -> int:
    gpu = gpu_at(engine.gpu)
    call, first = call_at(gpu.call), stream_at(gpu.streams)
    status = DONE
    if not gpu.has_left and program_at(engine.program).route == THROUGH_HOST:
        status = copy(engine, first, gpu.device_output, engine.output, call.output_bytes)
    elif not gpu.has_left and gpu.has_forked:
        status = hand_on(engine, stream_at(gpu.streams, 1), first)
    gpu.has_left = True
    if status == DONE and not ends_once_queued(gpu):
        status = drain(engine, first)
    gpu.has_entered = status != DONE
    return status


@compiled
def fill_ring(engine: Engine, transfer: Transfer, ring: int, peer: int) -> int:
    gpu, context = gpu_at(engine.gpu), messages.context_at(transfer.context)
    index, stream = (ring - context.rings) // RING_BYTES, stream_at(gpu.streams, MESSAGE_STREAM)
    if transfer.done - load_acquire(ring + DRAINED_OFFSET) >= GPU_RING_BYTES:
        return WAITING
    last_reader = load(gpu.ring_readers, index)
    is_reused = transfer.done == 0 or transfer.done >= GPU_RING_BYTES
    if is_reused and last_reader != NO_READER:
        status = wait_for_peer(engine, MESSAGE_STREAM, last_reader)
        if status != DONE:
            return status
    store(gpu.ring_readers, index, peer)
    offset = messages.ring_at(ring).source = FIRST_RING_OFFSET + index * GPU_RING_BYTES
    target = window_of(gpu, ARENA_SLOT, gpu.local_rank) + offset + transfer.done % GPU_RING_BYTES
    nbytes = min(GPU_RING_CHUNK_BYTES, transfer.nbytes - transfer.done)
    status = copy(engine, stream, target, transfer.address + transfer.done, nbytes)
    status = status or record(engine, stream)
    if status == DONE:
        transfer.done += nbytes
        store_release(ring, transfer.done)
    return status


@compiled
def drain_ring(engine: Engine, transfer: Transfer, ring: int, peer: int) -> int:
    gpu = gpu_at(engine.gpu)
    if load_acquire(ring) == transfer.done:
        return WAITING
    offset, stream = messages.ring_at(ring).source, stream_at(gpu.streams, MESSAGE_STREAM)
    if offset == message_layout.WITHDRAWN:
        return WAITING
    source = window_of(gpu, ARENA_SLOT, peer) + offset + transfer.done % GPU_RING_BYTES
    nbytes = min(GPU_RING_CHUNK_BYTES, transfer.nbytes - transfer.done)
    status = wait_for_peer(engine, MESSAGE_STREAM, peer)
    status = status or copy(engine, stream, transfer.address + transfer.done, source, nbytes)
    status = status or record(engine, stream)
    if status == DONE:
        transfer.done += nbytes
        store_release(ring + DRAINED_OFFSET, transfer.done)
    return status


@compiled
def acquire(engine: Engine) -> int:
    gpu, current = gpu_at(engine.gpu), two_stack_words()
    status = status_of(engine, call_for_int(gpu.driver.cuCtxGetCurrent, current))
    if status != DONE or load(current, 0) == gpu.context:
        return status or WAS_CURRENT
    return (
        status_of(engine, call_for_int(gpu.driver.cuCtxPushCurrent_v2, gpu.context)) or HAS_PUSHED
    )


@compiled
def restore(engine: Engine, acquired: int) -> int:
    if acquired == HAS_PUSHED:
        call_for_int(gpu_at(engine.gpu).driver.cuCtxPopCurrent_v2, two_stack_words())
    return DONE


@compiled
def move_message(engine: Engine, transfer: Transfer) -> int:
    """Queue its next chunk. After the last, wait until this rank's array is free or filled."""
    context = messages.context_at(transfer.context)
    ring = messages.ring_of(context, transfer)
    peer = edge_at(load(context.edges, transfer.peer)).local_rank
    status = acquired = acquire(engine)
    if acquired == GPU_FAILED:
        return status
    if transfer.done == transfer.nbytes:
        status = drain(engine, stream_at(gpu_at(engine.gpu).streams, MESSAGE_STREAM))
    elif transfer.phase == messages.SENDING:
        status = fill_ring(engine, transfer, ring, peer)
    else:
        status = drain_ring(engine, transfer, ring, peer)
    restore(engine, acquired)
    return status


def execute(engine_address: int, opcode: int, subject: int) -> int:
    """`subject` is a channel, whose instruction this is, a transfer, or what ACQUIRE returned.

    This is compiled apart from the loop, so that programs without a GPU do not wait for it.
    """
    engine = engine_at(engine_address)
    if opcode == ACQUIRE:
        return acquire(engine)
    if opcode == RESTORE:
        return restore(engine, subject)
    if opcode == ENTER:
        return enter(engine)
    if opcode == LEAVE:
        return leave(engine)
    if opcode == MESSAGE:
        return move_message(engine, messages.transfer_at(subject))
    channel = channel_at(subject)
    return run_instruction(engine, channel, instruction_at(channel.instruction))
