"""The engine: one resumable function that takes every segment of a call through its program."""

import ctypes

import numpy as np

from hpccoll.diagnostics.compiled_trace import CALL_BEGIN, CALL_END, trace_call
from hpccoll.native import layout
from hpccoll.native.gpu_layout import GpuState
from hpccoll.native.intrinsics import accessor, address_of, call, compiled, copy, load, store
from hpccoll.native.layout import (
    AS_FIRST,
    FINGERPRINT_BYTES,
    HISTORY_LENGTH,
    NO_REFERENCE,
    RESUME,
    WORD_BYTES,
    Channel,
    Engine,
    Instruction,
    Program,
)
from hpccoll.native.packer import copy_from_box, write_span
from hpccoll.native.spans import (
    DONE,
    EVEN,
    MISMATCH,
    OUTPUT,
    RAGGED,
    WAITING,
    box_at,
    engine_at,
    fingerprint_at,
    program_at,
    push,
    resolve_span,
)
from hpccoll.transport.mpi import compiled_link as mpi_link
from hpccoll.transport.mpi.compiled_link import deadline_after, should_go_on
from hpccoll.transport.shm import compiled_link as shared_link

SHARED_SEND = layout.Opcode.SHARED_SEND.value
SHARED_RECEIVE = layout.Opcode.SHARED_RECEIVE.value
SHARED_OPERAND = layout.Opcode.SHARED_OPERAND.value
SHARED_RELEASE = layout.Opcode.SHARED_RELEASE.value
SHARED_COLLECT = layout.Opcode.SHARED_COLLECT.value
MPI_SEND = layout.Opcode.MPI_SEND.value
MPI_RECEIVE = layout.Opcode.MPI_RECEIVE.value
MPI_AWAIT_SENDS = layout.Opcode.MPI_AWAIT_SENDS.value
MPI_AWAIT_RECEIVES = layout.Opcode.MPI_AWAIT_RECEIVES.value
OPERAND = layout.Opcode.OPERAND.value
REDUCE = layout.Opcode.REDUCE.value
LIST_INPUT = layout.Opcode.LIST_INPUT.value
BUNDLE, LIST_BUNDLE = layout.Opcode.BUNDLE.value, layout.Opcode.LIST_BUNDLE.value
GPU_LAUNCH = layout.Opcode.GPU_LAUNCH.value
IPC_SEND = layout.Opcode.IPC_SEND.value
IPC_OPERAND = layout.Opcode.IPC_OPERAND.value
IPC_RELEASE = layout.Opcode.IPC_RELEASE.value
GPU_ACQUIRE, GPU_RESTORE = layout.Opcode.GPU_ACQUIRE.value, layout.Opcode.GPU_RESTORE.value
GPU_ENTER, GPU_LEAVE = layout.Opcode.GPU_ENTER.value, layout.Opcode.GPU_LEAVE.value
HOST = layout.Route.HOST.value
GPU_FAILED = layout.Status.GPU_FAILED.value
OP_RAISED = layout.Status.OP_RAISED.value
REMOTE_REDUCTION = layout.Flag.REMOTE_REDUCTION.value
UNLESS_SHORT = layout.Flag.UNLESS_SHORT.value
IDLE = layout.State.IDLE.value
RUNNING = layout.State.RUNNING.value
INSTRUCTION_BYTES = ctypes.sizeof(Instruction)
LENGTH_OFFSET = layout.Block.nbytes.offset  # type: ignore[attr-defined]

# An odd multiplier (2**64 over the golden ratio) and a fold spread each bit over the whole word.
MIX_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
MIX_FOLD = np.uint64(32)

block_at = accessor(layout.Block)
gpu_at = accessor(GpuState)
instruction_at = accessor(Instruction)
channel_at = accessor(Channel)
chunk_elements = compiled(layout.chunk_elements)


@compiled
def mix(digest: int, word: int) -> np.int64:
    product = np.uint64(digest ^ word) * MIX_MULTIPLIER
    return np.int64(product ^ (product >> MIX_FOLD))


@compiled
def record_call(engine: Engine, program: Program, nbytes: int) -> None:
    fingerprint = engine.fingerprint
    fingerprint.number += 1
    fingerprint.nbytes = nbytes
    fingerprint.signature = program.signature
    for word in (fingerprint.number, nbytes, program.signature, program.detail):
        fingerprint.digest = int(mix(fingerprint.digest, word))
    record = fingerprint_at(engine.history, fingerprint.number % HISTORY_LENGTH)
    copy(address_of(record), address_of(fingerprint), FINGERPRINT_BYTES)


@compiled
def start_segment(engine: Engine, program: Program, channel: Channel) -> bool:
    """Start `channel.segment`, if there is one. An empty message has one, for the fingerprints."""
    first_segments = min(channel.segment, program.channels)
    channel.first_element = first_segments * program.segment_elements
    channel.first_element += (channel.segment - first_segments) * channel.full_elements
    if channel.segment > 0 and channel.first_element >= engine.elements:
        channel.instruction = 0
        return False
    channel.elements = min(channel.full_elements, engine.elements - channel.first_element)
    channel.chunk_elements = chunk_elements(channel.elements, program.chunk_count)
    channel.instruction = program.instructions
    return True


@compiled
def start_next_segment(engine: Engine, program: Program, channel: Channel) -> bool:
    # Short segments keep staging buffers in the cache. Where none is used, they only add waits.
    later = program.later_elements if channel.has_copied else program.later_elements_in_windows
    if channel.segment == channel.index and later != AS_FIRST:
        channel.full_elements = later
    channel.segment += program.channels
    return start_segment(engine, program, channel)


@compiled
def begin(engine: Engine) -> None:
    program = program_at(engine.program)
    nbytes = engine.elements * program.itemsize
    engine.state = RUNNING
    engine.is_entering = program.route != HOST
    record_call(engine, program, nbytes if program.cutting == EVEN else program.agreed_bytes)
    if engine.trace != 0:
        trace_call(engine, CALL_BEGIN)
    # In place, the lines of the output are in the cache already.
    is_apart = engine.input != engine.output or program.output_boxes != 0
    engine.streams_output = nbytes >= program.stream_output_from and is_apart
    engine.input_reference = NO_REFERENCE
    engine.output_reference = NO_REFERENCE
    if nbytes >= program.window_from:
        engine.input_reference = shared_link.reference_to(engine, engine.input)
        engine.output_reference = shared_link.reference_to(engine, engine.output)
    if program.instructions == program.end:
        return
    for index in range(program.channels):
        channel = channel_at(engine.channels, index)
        channel.scratch = channel.partials = channel.next_scratch
        channel.segment = index
        channel.full_elements = program.segment_elements
        channel.has_copied = False
        copy(
            address_of(channel.span.fingerprint), address_of(engine.fingerprint), FINGERPRINT_BYTES
        )
        if not start_segment(engine, program, channel):
            break
        engine.busy_channels += 1


@compiled
def streams(engine: Engine, instruction: Instruction) -> bool:
    return engine.streams_output != 0 and instruction.place == OUTPUT


@compiled
def reduce(engine: Engine, channel: Channel, instruction: Instruction) -> int:
    operands = channel.operands
    targets = channel.targets
    span = channel.span
    kernel = instruction.kernel
    if kernel != 0:
        push(targets, span.address)
        count = span.nbytes // instruction.itemsize
        divisor = engine.size
        has_finished = call(
            kernel, operands.items, operands.count, targets.items, targets.count, count, divisor
        )
        if not has_finished:
            return (
                OP_RAISED  # with no remote reduction handed back, so that no peer takes the targets
            )
    elif channel.operand_box != 0:
        box, offset = box_at(channel.operand_box), channel.operand_offset
        copy_from_box(span, box, offset, channel.scratch, streams(engine, instruction))
        channel.operand_box = 0
    else:
        write_span(span, load(operands.items, 0), streams(engine, instruction))
    operands.count = 0
    targets.count = 0
    return DONE


@compiled
def content_bytes(engine: Engine, block: layout.Block) -> int:
    return block.nbytes if block.nbytes <= program_at(engine.program).short_bytes else 0


@compiled
def list_input(engine: Engine, channel: Channel) -> None:
    bounds = program_at(engine.program).input_bounds
    for rank in range(engine.size):
        block = block_at(channel.scratch, rank)
        block.address = engine.input + load(bounds, rank)
        block.nbytes = load(bounds, rank + 1) - load(bounds, rank)


@compiled
def bundle(engine: Engine, channel: Channel, instruction: Instruction) -> None:
    start = channel.span.address
    end = start + WORD_BYTES
    for index in range(instruction.piece):
        block = block_at(channel.scratch, load(instruction.kernel, index))
        copy(end, address_of(block) + LENGTH_OFFSET, WORD_BYTES)
        copy(end + WORD_BYTES, block.address, content_bytes(engine, block))
        end += WORD_BYTES + content_bytes(engine, block)
    store(start, 0, end - start)


@compiled
def list_bundle(engine: Engine, channel: Channel, instruction: Instruction) -> None:
    position = channel.span.address + WORD_BYTES
    for index in range(instruction.piece):
        block = block_at(channel.scratch, instruction.scratch_offset + index)
        copy(address_of(block) + LENGTH_OFFSET, position, WORD_BYTES)
        block.address = position + WORD_BYTES
        position = block.address + content_bytes(engine, block)


@compiled
def deliver(engine: Engine, channel: Channel, instruction: Instruction) -> int:
    bounds = program_at(engine.program).output_bounds
    for index in range(instruction.piece):
        block, source = block_at(channel.scratch, index), load(instruction.kernel, index)
        expected_bytes = load(bounds, source + 1) - load(bounds, source)
        if block.nbytes != expected_bytes:
            theirs = engine.culprit_fingerprint
            copy(address_of(theirs), address_of(engine.fingerprint), FINGERPRINT_BYTES)
            theirs.nbytes = block.nbytes
            engine.culprit, engine.expected_bytes = source, expected_bytes
            return MISMATCH
        copy(engine.output + load(bounds, source), block.address, content_bytes(engine, block))
    return DONE


@compiled
def execute_hop(engine: Engine, channel: Channel, instruction: Instruction) -> int:
    """Make or read a bundle of a two-level all-to-all. See `schedules/hierarchical/hops.py`.

    A bundle is its own length and then, for each block, the block's length and any short content.
    """
    if channel.segment > 0:
        return DONE
    if instruction.opcode == LIST_INPUT:
        list_input(engine, channel)
    elif instruction.opcode == BUNDLE:
        bundle(engine, channel, instruction)
    elif instruction.opcode == LIST_BUNDLE:
        list_bundle(engine, channel, instruction)
    else:
        return deliver(engine, channel, instruction)
    return DONE


@compiled
def is_past_its_block(engine: Engine, channel: Channel, opcode: int) -> bool:
    """Ragged edges end at different segments, and neither end knows when the others do."""
    is_message = opcode in (SHARED_SEND, SHARED_RECEIVE, MPI_SEND, MPI_RECEIVE)
    is_message |= opcode in (IPC_SEND, IPC_OPERAND, IPC_RELEASE)
    is_ragged = program_at(engine.program).cutting == RAGGED
    return is_ragged and is_message and channel.segment > 0 and channel.span.nbytes == 0


@compiled
def has_hopped(engine: Engine, channel: Channel, instruction: Instruction) -> bool:
    is_short = channel.span.fingerprint.nbytes <= program_at(engine.program).short_bytes
    return instruction.flags & UNLESS_SHORT != 0 and is_short


@compiled
def on_gpu(engine: Engine, opcode: int, subject: int) -> int:
    return call(gpu_at(engine.gpu).execute, address_of(engine), opcode, subject)


@compiled
def execute(engine: Engine, channel: Channel, instruction: Instruction) -> int:
    opcode = instruction.opcode
    resolve_span(engine, channel, instruction)
    if is_past_its_block(engine, channel, opcode) or has_hopped(engine, channel, instruction):
        return DONE
    if opcode >= GPU_LAUNCH:
        return on_gpu(engine, opcode, address_of(channel))
    if opcode >= LIST_INPUT:
        return execute_hop(engine, channel, instruction)
    edge = shared_link.edge_at(channel.edges, instruction.edge)
    if opcode == SHARED_SEND:
        return shared_link.send(engine, channel, edge, instruction)
    if opcode == SHARED_RECEIVE:
        return shared_link.receive(engine, channel, edge, streams(engine, instruction))
    if opcode == SHARED_OPERAND:
        return shared_link.add_operand(
            engine, channel, edge, instruction.flags & REMOTE_REDUCTION != 0
        )
    if opcode == SHARED_RELEASE:
        return shared_link.release(channel, edge)
    if opcode == SHARED_COLLECT:
        return shared_link.collect(channel, edge)
    if opcode == MPI_SEND:
        return mpi_link.send(engine, channel, instruction)
    if opcode == MPI_RECEIVE:
        return mpi_link.receive(engine, channel, instruction)
    if opcode == MPI_AWAIT_SENDS:
        return mpi_link.complete(engine, channel, channel.sends)
    if opcode == MPI_AWAIT_RECEIVES:
        return mpi_link.complete(engine, channel, channel.receives)
    if opcode == OPERAND:
        channel.operand_box, channel.operand_offset = channel.span.box, channel.span.box_offset
        push(channel.operands, channel.span.address)
        return DONE
    if opcode == REDUCE:
        return reduce(engine, channel, instruction)
    return shared_link.end_round(channel)


@compiled
def sweep(engine: Engine) -> int:
    """Run each channel until it must wait or ends a segment. Return DONE once all have finished."""
    program = program_at(engine.program)
    for index in range(program.channels):
        channel = channel_at(engine.channels, index)
        while channel.instruction != 0:
            status = execute(engine, channel, instruction_at(channel.instruction))
            if status == WAITING:
                break
            if status != DONE:
                return status
            engine.progress += 1
            channel.instruction += INSTRUCTION_BYTES
            if channel.instruction == program.end:
                if not start_next_segment(engine, program, channel):
                    engine.busy_channels -= 1
                break
    return DONE if engine.busy_channels == 0 else WAITING


@compiled
def advance(engine: Engine, time_slice: int, is_on_gpu: bool) -> int:
    deadline = deadline_after(time_slice)
    fruitless = 0
    while True:
        progress = engine.progress
        status = on_gpu(engine, GPU_ENTER, 0) if engine.is_entering else DONE
        if status == DONE:
            engine.is_entering = False
            status = sweep(engine)
        if status == DONE and is_on_gpu:
            status = on_gpu(engine, GPU_LEAVE, 0)
        if status != WAITING:
            return status
        fruitless = fruitless + 1 if engine.progress == progress else 0
        if not should_go_on(engine, fruitless, deadline):
            return WAITING


def run(state: int, program: int, source: int, target: int, elements: int, time_slice: int) -> int:
    """Begin a call, or resume one, and return when it ends or `time_slice` nanoseconds have passed.

    With no time slice it only spins briefly, and is safe to call while holding the GIL.
    """
    engine = engine_at(state)
    if program != RESUME:
        engine.program = program
        engine.input = source
        engine.output = target
        engine.elements = elements
        begin(engine)
    is_on_gpu = program_at(engine.program).route != HOST
    acquired = on_gpu(engine, GPU_ACQUIRE, 0) if is_on_gpu else DONE
    if acquired == GPU_FAILED:
        return acquired
    status = advance(engine, time_slice, is_on_gpu)
    if is_on_gpu:
        on_gpu(engine, GPU_RESTORE, acquired)
    if status == DONE:
        if engine.trace != 0:
            trace_call(engine, CALL_END)
        engine.state = IDLE
    return status
