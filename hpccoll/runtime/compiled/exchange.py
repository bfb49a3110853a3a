"""The compiled entry for blocking point-to-point calls. Its builtin is bound to a `Counter`."""

from hpccoll.native import message_layout
from hpccoll.native.entry_layout import ARRAY_WRITEABLE, C_INT_MASK, ArrayHeader, Entry
from hpccoll.native.intrinsics import accessor, address_of, call, compiled, copy, two_stack_words
from hpccoll.native.layout import WORD_BYTES
from hpccoll.native.message_layout import (
    ENVELOPE_BYTES,
    LAST_TAG,
    MOST_DTYPES,
    Counter,
    ExchangeArguments,
    Transfer,
)
from hpccoll.native.spans import DONE, WAITING
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    LONG_CALL_BYTES,
    array_at,
    element_count,
    entry_at,
    is_free,
    is_plain,
    keep_if_unfinished,
    leave_python,
    long_as_address,
    long_as_long,
    new_long,
    process_at,
    return_to_python,
)
from hpccoll.transport.compiled_messages import IDLE, TO_RECEIVE, TO_SEND

NOT_AN_INDEX = -1
BLOCKING_ARGUMENTS = len(ExchangeArguments.__annotations__)
AT_ONCE = 1  # a time slice, in nanoseconds

arguments_at = accessor(ExchangeArguments)
counter_at = accessor(Counter)
known_dtype_at = accessor(message_layout.KnownDtype)


@compiled
def index_of(entry: Entry, number: int, limit: int) -> int:
    if array_at(number).type != entry.long:
        return NOT_AN_INDEX
    value = long_as_long(number, two_stack_words())  # on overflow, -1 without an error
    return value if 0 <= value < limit else NOT_AN_INDEX


@compiled
def describe(counter: Counter, transfer: Transfer, array: ArrayHeader, peer: int) -> bool:
    """Fill in all but the phase and the tag, and return whether the arguments are plain ones."""
    entry = entry_at(counter.entry)
    transfer.peer = index_of(entry, peer, counter.size)
    if transfer.peer == NOT_AN_INDEX or not is_plain(entry, array):
        return False
    for code in range(MOST_DTYPES):
        known = known_dtype_at(counter.dtypes, code)
        if known.identity == array.dtype:
            transfer.dtype = code
            transfer.address = array.data
            transfer.nbytes = transfer.stop = element_count(array) * known.itemsize
            return True
    return False


@compiled
def address_envelope(transfer: Transfer, array: ArrayHeader, traits: int) -> None:
    envelope = transfer.envelope
    envelope.nbytes = transfer.nbytes
    envelope.dtype = transfer.dtype
    envelope.traits = traits
    envelope.ndim = array.ndim & C_INT_MASK
    copy(address_of(envelope) + ENVELOPE_BYTES, array.shape, envelope.ndim * WORD_BYTES)


@compiled
def overlap(one: Transfer, other: Transfer) -> bool:
    return one.address < other.address + other.nbytes and other.address < one.address + one.nbytes


@compiled
def run(counter: Counter, nbytes: int) -> int:
    outgoing = address_of(counter.outgoing)
    incoming = address_of(counter.incoming)
    status = WAITING
    if nbytes < LONG_CALL_BYTES:
        status = call(counter.advance, outgoing, incoming, 0)
    if status == WAITING:
        process = process_at(entry_at(counter.entry).process)
        time_slice = process.time_slice
        thread = leave_python(process)
        status = call(counter.advance, outgoing, incoming, time_slice)
        return_to_python(process, thread)
    return WAITING if status == DONE and counter.incoming.phase != IDLE else status


@compiled
def try_exchange(counter: Counter, arguments: ExchangeArguments, stays: bool) -> int:
    entry = entry_at(counter.entry)
    outgoing = counter.outgoing
    incoming = counter.incoming
    is_busy = outgoing.phase != IDLE or incoming.phase != IDLE or (stays and entry.is_messaging)
    tag = index_of(entry, arguments.tag, LAST_TAG + 1)
    if is_busy or not is_free(entry) or tag == NOT_AN_INDEX:
        return DECLINED
    sends = arguments.dest != entry.none
    receives = arguments.source != entry.none
    x = array_at(arguments.x)
    out = array_at(arguments.out)
    if sends and not describe(counter, outgoing, x, arguments.dest):
        return DECLINED
    if receives and not describe(counter, incoming, out, arguments.source):
        return DECLINED
    if receives and (not out.flags & ARRAY_WRITEABLE or (sends and overlap(outgoing, incoming))):
        return DECLINED

    nbytes = 0
    outgoing.tag = incoming.tag = tag
    if sends:
        address_envelope(outgoing, x, long_as_address(arguments.traits))
        outgoing.stays = stays
        outgoing.phase = TO_SEND
        nbytes += outgoing.nbytes
    if receives:
        incoming.phase = TO_RECEIVE
        nbytes += incoming.nbytes
    if not stays:
        return call(counter.advance, address_of(outgoing), address_of(outgoing), AT_ONCE)
    return keep_if_unfinished(entry, run(counter, nbytes), arguments.x, arguments.out)


def exchange(bound_to: int, arguments: int, count: int) -> int:
    """exchange(x, dest, out, source, tag, traits) sends and receives. A None peer is skipped.

    One more argument makes it only start a send, for a caller that has checked the queues.
    """
    counter = counter_at(long_as_address(bound_to))
    return new_long(try_exchange(counter, arguments_at(arguments), count == BLOCKING_ARGUMENTS))
