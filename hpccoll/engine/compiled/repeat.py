"""The lean entry for calls on rows that have been made before, on an array of the same shape."""

from hpccoll.engine import entry_layout
from hpccoll.engine.compiled.common import DONE
from hpccoll.engine.compiled.entry import (
    DECLINED,
    array_at,
    element_count,
    entry_at,
    is_plain,
    long_as_address,
    new_long,
    try_prepared,
)
from hpccoll.engine.compiled.machine import accessor, bit_length, compiled, load
from hpccoll.engine.entry_layout import (
    C_INT_MASK,
    IN_EXCHANGE,
    Entry,
    Repeat,
    RepeatArguments,
)

arguments_at = accessor(RepeatArguments)
repeat_at = accessor(Repeat)
table_at = accessor(entry_layout.RepeatTable)


@compiled
def are_equal(words: int, others: int, count: int) -> bool:
    index = 0
    while index < count and load(words, index) == load(others, index):
        index += 1
    return index == count


@compiled
def find(heads: int, arguments: RepeatArguments) -> int:
    x = array_at(arguments.x)
    ndim = x.ndim & C_INT_MASK
    address = load(heads, bit_length(element_count(x)))
    while address != 0:
        known = repeat_at(address)
        is_same_call = known.collective == arguments.collective and known.op == arguments.op
        is_same_kind = known.dtype == x.dtype and known.ndim == ndim
        if is_same_call and is_same_kind and are_equal(known.shape, x.shape, ndim):
            break
        address = known.next
    return address


@compiled
def run(entry: Entry, known: Repeat, x: int, out: int) -> int:
    if known.exchange == 0:
        return try_prepared(entry, known.prepared, x, out)
    status = try_prepared(entry, known.exchange, known.sent, known.received)
    if status != DONE:
        return status if status == DECLINED else status + IN_EXCHANGE
    received = array_at(known.received)
    if not are_equal(received.data, known.expected, element_count(received)):
        return DONE + IN_EXCHANGE
    status = try_prepared(entry, known.prepared, x, out)
    return DONE + IN_EXCHANGE if status == DECLINED else status


def repeat(bound_to: int, given: int, _count: int) -> int:
    """repeat(collective, x, out, op) makes the call, if it has been filed."""
    table = table_at(long_as_address(bound_to))
    entry = entry_at(table.entry)
    arguments = arguments_at(given)
    if not (is_plain(entry, array_at(arguments.x)) and is_plain(entry, array_at(arguments.out))):
        return new_long(DECLINED)
    found = find(table.heads, arguments)
    if found == 0:
        return new_long(DECLINED)
    return new_long(run(entry, repeat_at(found), arguments.x, arguments.out))
