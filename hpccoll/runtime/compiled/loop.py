"""The engine: one resumable function that takes every segment of a call through its program."""

import ctypes

import numpy as np

from hpccoll.diagnostics.compiled_trace import CALL_BEGIN, CALL_END, trace_call
from hpccoll.native import layout
from hpccoll.native.intrinsics import accessor, address_of, call, compiled, copy, load
from hpccoll.native.layout import (
    AS_FIRST,
    FINGERPRINT_BYTES,
    HISTORY_LENGTH,
    NO_REFERENCE,
    RESUME,
    Engine,
    Instruction,
    Lane,
    Program,
)
from hpccoll.native.spans import (
    DONE,
    EVEN,
    OUTPUT,
    RAGGED,
    WAITING,
    copy_payload,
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
OP_RAISED = layout.Status.OP_RAISED.value
LOAN = layout.Flag.LOAN.value
IDLE = layout.State.IDLE.value
RUNNING = layout.State.RUNNING.value
INSTRUCTION_BYTES = ctypes.sizeof(Instruction)

# An odd multiplier (2**64 over the golden ratio) and a fold spread each bit over the whole word.
MIX_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
MIX_FOLD = np.uint64(32)

instruction_at = accessor(Instruction)
lane_at = accessor(Lane)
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
def start_segment(engine: Engine, program: Program, lane: Lane) -> bool:
    """Start `lane.segment`, if there is one. An empty message has one, for the fingerprints."""
    first_segments = min(lane.segment, program.lanes)
    lane.first_element = first_segments * program.segment_elements
    lane.first_element += (lane.segment - first_segments) * lane.full_elements
    if lane.segment > 0 and lane.first_element >= engine.elements:
        lane.instruction = 0
        return False
    lane.elements = min(lane.full_elements, engine.elements - lane.first_element)
    lane.chunk_elements = chunk_elements(lane.elements, program.chunk_count)
    lane.instruction = program.instructions
    return True


@compiled
def start_next_segment(engine: Engine, program: Program, lane: Lane) -> bool:
    # Short segments keep frames in the cache. Where none is used, they only add waits.
    later = program.later_elements if lane.has_copied else program.later_elements_in_windows
    if lane.segment == lane.index and later != AS_FIRST:
        lane.full_elements = later
    lane.segment += program.lanes
    return start_segment(engine, program, lane)


@compiled
def begin(engine: Engine) -> None:
    program = program_at(engine.program)
    nbytes = engine.elements * program.itemsize
    engine.state = RUNNING
    record_call(engine, program, nbytes if program.cutting == EVEN else program.agreed_bytes)
    if engine.trace != 0:
        trace_call(engine, CALL_BEGIN)
    # In place, the lines of the output are in the cache already.
    engine.streams_output = nbytes >= program.stream_output_from and engine.input != engine.output
    engine.input_reference = NO_REFERENCE
    engine.output_reference = NO_REFERENCE
    if nbytes >= program.window_from:
        engine.input_reference = shared_link.reference_to(engine, engine.input)
        engine.output_reference = shared_link.reference_to(engine, engine.output)
    if program.instructions == program.end:
        return
    for index in range(program.lanes):
        lane = lane_at(engine.lanes, index)
        lane.scratch = lane.next_scratch
        lane.segment = index
        lane.full_elements = program.segment_elements
        lane.has_copied = False
        copy(address_of(lane.span.fingerprint), address_of(engine.fingerprint), FINGERPRINT_BYTES)
        if not start_segment(engine, program, lane):
            break
        engine.busy_lanes += 1


@compiled
def streams(engine: Engine, instruction: Instruction) -> bool:
    return engine.streams_output != 0 and instruction.place == OUTPUT


@compiled
def reduce(engine: Engine, lane: Lane, instruction: Instruction) -> int:
    operands = lane.operands
    targets = lane.targets
    span = lane.span
    kernel = instruction.kernel
    if kernel != 0:
        push(targets, span.address)
        count = span.nbytes // instruction.itemsize
        divisor = engine.size
        has_finished = call(
            kernel, operands.items, operands.count, targets.items, targets.count, count, divisor
        )
        if not has_finished:
            return OP_RAISED  # with no loan handed back, so that no peer takes the targets
    else:
        copy_payload(
            span.address, load(operands.items, 0), span.nbytes, streams(engine, instruction)
        )
    operands.count = 0
    targets.count = 0
    return DONE


@compiled
def is_past_its_block(engine: Engine, lane: Lane, opcode: int) -> bool:
    """Ragged edges end at different segments, and neither end knows when the others do."""
    is_message = opcode in (SHARED_SEND, SHARED_RECEIVE, MPI_SEND, MPI_RECEIVE)
    is_ragged = program_at(engine.program).cutting == RAGGED
    return is_ragged and is_message and lane.segment > 0 and lane.span.nbytes == 0


@compiled
def execute(engine: Engine, lane: Lane, instruction: Instruction) -> int:
    opcode = instruction.opcode
    resolve_span(engine, lane, instruction)
    if is_past_its_block(engine, lane, opcode):
        return DONE
    edge = shared_link.edge_at(lane.edges, instruction.edge)
    if opcode == SHARED_SEND:
        return shared_link.send(engine, lane, edge, instruction)
    if opcode == SHARED_RECEIVE:
        return shared_link.receive(engine, lane, edge, streams(engine, instruction))
    if opcode == SHARED_OPERAND:
        return shared_link.add_operand(engine, lane, edge, instruction.flags & LOAN != 0)
    if opcode == SHARED_RELEASE:
        return shared_link.release(lane, edge)
    if opcode == SHARED_COLLECT:
        return shared_link.collect(lane, edge)
    if opcode == MPI_SEND:
        return mpi_link.send(engine, lane, instruction)
    if opcode == MPI_RECEIVE:
        return mpi_link.receive(engine, lane, instruction)
    if opcode == MPI_AWAIT_SENDS:
        return mpi_link.complete(engine, lane, lane.sends)
    if opcode == MPI_AWAIT_RECEIVES:
        return mpi_link.complete(engine, lane, lane.receives)
    if opcode == OPERAND:
        push(lane.operands, lane.span.address)
        return DONE
    if opcode == REDUCE:
        return reduce(engine, lane, instruction)
    return shared_link.end_round(lane)


@compiled
def sweep(engine: Engine) -> int:
    """Run each lane until it must wait or ends a segment. Return DONE once all have finished."""
    program = program_at(engine.program)
    for index in range(program.lanes):
        lane = lane_at(engine.lanes, index)
        while lane.instruction != 0:
            status = execute(engine, lane, instruction_at(lane.instruction))
            if status == WAITING:
                break
            if status != DONE:
                return status
            engine.progress += 1
            lane.instruction += INSTRUCTION_BYTES
            if lane.instruction == program.end:
                if not start_next_segment(engine, program, lane):
                    engine.busy_lanes -= 1
                break
    return DONE if engine.busy_lanes == 0 else WAITING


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
    deadline = deadline_after(time_slice)
    fruitless = 0
    while True:
        progress = engine.progress
        status = sweep(engine)
        if status == DONE:
            if engine.trace != 0:
                trace_call(engine, CALL_END)
            engine.state = IDLE
        if status != WAITING:
            return status
        fruitless = fruitless + 1 if engine.progress == progress else 0
        if not should_go_on(engine, fruitless, deadline):
            return WAITING
