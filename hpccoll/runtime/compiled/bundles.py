"""Makes and reads the bundles of a two-level all-to-all. See `schedules/hierarchical/hops.py`.

A bundle is its own length and then, for each block, the block's length and any short content.
"""

from hpccoll.native import layout
from hpccoll.native.intrinsics import accessor, address_of, compiled, copy, load, store
from hpccoll.native.layout import FINGERPRINT_BYTES, WORD_BYTES, Channel, Engine, Instruction
from hpccoll.native.spans import DONE, MISMATCH, program_at

LIST_INPUT, BUNDLE = layout.Opcode.LIST_INPUT.value, layout.Opcode.BUNDLE.value
LIST_BUNDLE = layout.Opcode.LIST_BUNDLE.value
LENGTH_OFFSET = layout.Block.nbytes.offset  # type: ignore[attr-defined]

block_at = accessor(layout.Block)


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
def execute(engine: Engine, channel: Channel, instruction: Instruction) -> int:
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
