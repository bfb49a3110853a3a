"""Carries a point-to-point payload inside a node, a chunk at a time."""

from hpccoll.native.intrinsics import (
    accessor,
    compiled,
    load,
    load_acquire,
    read_across,
    store_release,
)
from hpccoll.native.message_layout import (
    DRAINED_OFFSET,
    PIPE_BYTES,
    PIPE_CAPACITY,
    PIPE_CHUNK_BYTES,
    PIPE_DATA_OFFSET,
    PIPES,
    PULL_BYTES,
    WITHDRAWN,
    MessageContext,
    Pipe,
    Transfer,
)
from hpccoll.native.spans import DONE, WAITING, copy_payload, engine_at
from hpccoll.transport.shm.compiled_link import SINGLE_COPY_FAILED, edge_at, is_distant

pipe_at = accessor(Pipe)


@compiled
def pipe_of(context: MessageContext, transfer: Transfer) -> int:
    return engine_at(context.engine).shared + transfer.envelope.pipe


@compiled
def claim(context: MessageContext, transfer: Transfer) -> bool:
    """Give the transfer a pipe, if one is free."""
    for index in range(PIPES):
        address = context.pipes + index * PIPE_BYTES
        pipe = pipe_at(address)
        if pipe.is_held == 0 and load_acquire(address + DRAINED_OFFSET) == pipe.nbytes:
            store_release(address + DRAINED_OFFSET, 0)  # its last reader has left
            pipe.filled = 0
            pipe.nbytes = transfer.nbytes
            pipe.source = transfer.address
            pipe.is_held = True
            transfer.envelope.pipe = address - engine_at(context.engine).shared
            transfer.available = PIPE_CAPACITY
            is_long = transfer.nbytes >= context.stream_from
            transfer.streams = is_long and is_distant(edge_at(load(context.edges, transfer.peer)))
            return True
    return False


@compiled
def let_go(context: MessageContext, transfer: Transfer) -> None:
    pipe_at(pipe_of(context, transfer)).is_held = False


@compiled
def fill(context: MessageContext, transfer: Transfer) -> int:
    pipe = pipe_of(context, transfer)
    if transfer.done == transfer.available:
        drained = load_acquire(pipe + DRAINED_OFFSET)
        if drained == transfer.nbytes:  # the receiver has pulled it instead
            transfer.done = drained
            return DONE
        transfer.available = drained - drained % PIPE_CHUNK_BYTES + PIPE_CAPACITY
        if transfer.done == transfer.available:
            return WAITING
    nbytes = min(PIPE_CHUNK_BYTES, transfer.nbytes - transfer.done)
    target = pipe + PIPE_DATA_OFFSET + transfer.done % PIPE_CAPACITY
    copy_payload(target, transfer.address + transfer.done, nbytes, transfer.streams != 0)
    transfer.done += nbytes
    store_release(pipe, transfer.done)
    return DONE


@compiled
def drain(context: MessageContext, transfer: Transfer) -> int:
    pipe = pipe_of(context, transfer)
    if transfer.done == 0:
        transfer.available = PIPE_CHUNK_BYTES  # which went in before the envelope was sent
    elif transfer.done >= transfer.available:
        transfer.available = load_acquire(pipe)
        if transfer.done == transfer.available:
            return WAITING
    rest_of_chunk = PIPE_CHUNK_BYTES - transfer.done % PIPE_CHUNK_BYTES
    nbytes = min(rest_of_chunk, transfer.stop - transfer.done)
    source = pipe + PIPE_DATA_OFFSET + transfer.done % PIPE_CAPACITY
    past_cache = transfer.nbytes >= context.stream_output_from
    copy_payload(transfer.address + transfer.done, source, nbytes, past_cache)
    transfer.done += nbytes
    store_release(pipe + DRAINED_OFFSET, transfer.done)
    return DONE


@compiled
def await_pull(context: MessageContext, transfer: Transfer) -> int:
    drained = load_acquire(pipe_of(context, transfer) + DRAINED_OFFSET)
    if drained == transfer.done:
        return WAITING
    transfer.done = drained
    return DONE


@compiled
def pull(context: MessageContext, transfer: Transfer) -> int:
    """If the array was withdrawn meanwhile, wait for its sender to say why."""
    address = pipe_of(context, transfer)
    source = pipe_at(address).source
    if source == WITHDRAWN:
        return WAITING
    pid = edge_at(load(context.edges, transfer.peer)).pid
    nbytes = min(PULL_BYTES, transfer.stop - transfer.done)
    if not read_across(pid, transfer.address + transfer.done, source + transfer.done, nbytes):
        engine_at(context.engine).culprit = transfer.peer
        return SINGLE_COPY_FAILED
    if pipe_at(address).source == WITHDRAWN:
        return WAITING
    transfer.done += nbytes
    if transfer.done == transfer.nbytes:
        store_release(address + DRAINED_OFFSET, transfer.done)
    return DONE
