"""The lean entry of an accelerated communicator, which reads buffers as mpi4py does.

It knows arrays, `[array, datatype]`, `[array, count, datatype]` and `IN_PLACE`. It declines all
other forms, and whatever might be an error.
"""

from hpccoll.engine import takeover_layout
from hpccoll.engine.compiled.common import DONE
from hpccoll.engine.compiled.entry import (
    DECLINED,
    array_at,
    element_count,
    entry_at,
    find_shortcut,
    is_free,
    keep_if_unfinished,
    list_item,
    list_size,
    long_as_address,
    long_as_long,
    new_long,
    root_of,
    run,
    shortcut_at,
)
from hpccoll.engine.compiled.machine import accessor, c_function, compiled, copy, two_stack_words
from hpccoll.engine.compiled.references import RAISED, has_succeeded
from hpccoll.engine.compiled.shielding import apply_shielded, single
from hpccoll.engine.entry_layout import ARRAY_ALIGNED, ARRAY_C_CONTIGUOUS, ARRAY_WRITEABLE
from hpccoll.engine.takeover_layout import (
    ARRAY_F_CONTIGUOUS,
    SCRATCH_BYTES,
    Method,
    Region,
    Takeover,
    TakeoverArguments,
)

ALLREDUCE = Method.Allreduce.value
REDUCE = Method.Reduce.value
BCAST = Method.Bcast.value
ALLGATHER = Method.Allgather.value
ALLTOALL = Method.Alltoall.value
BARRIER = Method.Barrier.value
CONTIGUOUS = ARRAY_C_CONTIGUOUS | ARRAY_F_CONTIGUOUS
UNKNOWN = -1
NO_LIST, WITH_DATATYPE, WITH_COUNT = -1, 2, 3  # lengths of a buffer's list

arguments_at = accessor(TakeoverArguments)
element_at = accessor(takeover_layout.Element)
region_at = accessor(Region)
takeover_at = accessor(Takeover)
tuple_item = c_function("PyTuple_GetItem")
tuple_size = c_function("PyTuple_Size")


@compiled
def find_element(takeover: Takeover, datatype: int, dtype: int) -> int:
    for index in range(takeover.element_count):
        element = element_at(takeover.elements, index)
        if element.datatype == datatype or element.dtype == dtype:
            return index
    return UNKNOWN


@compiled
def read_array(takeover: Takeover, given: int, must_write: bool, region: Region) -> bool:
    array = array_at(given)
    if array.type != entry_at(takeover.entry).ndarray:
        return False
    needed = ARRAY_ALIGNED | ARRAY_WRITEABLE if must_write else ARRAY_ALIGNED
    if array.flags & needed != needed or not array.flags & CONTIGUOUS:
        return False
    region.element = find_element(takeover, UNKNOWN, array.dtype)
    if region.element == UNKNOWN:
        return False
    region.address = array.data
    region.nbytes = element_count(array) * element_at(takeover.elements, region.element).itemsize
    return True


@compiled
def item_of(takeover: Takeover, items: int, index: int) -> int:
    if array_at(items).type == takeover.list:
        return list_item(items, index)
    return tuple_item(items, index)


@compiled
def length_of(takeover: Takeover, given: int) -> int:
    kind = array_at(given).type
    if kind == takeover.list:
        return list_size(given)
    return tuple_size(given) if kind == takeover.tuple else NO_LIST


@compiled
def is_in_place(takeover: Takeover, sendbuf: int) -> bool:
    if length_of(takeover, sendbuf) == WITH_DATATYPE:
        if find_element(takeover, item_of(takeover, sendbuf, 1), UNKNOWN) == UNKNOWN:
            return False
        return item_of(takeover, sendbuf, 0) == takeover.in_place
    return sendbuf == takeover.in_place


@compiled
def read(takeover: Takeover, given: int, must_write: bool, blocks: int, region: Region) -> bool:
    """Fill in `region`, whose length is that of one of the `blocks`."""
    length = length_of(takeover, given)
    if length not in (NO_LIST, WITH_DATATYPE, WITH_COUNT):
        return False
    array = given if length == NO_LIST else item_of(takeover, given, 0)
    if not read_array(takeover, array, must_write, region):
        return False
    if length != NO_LIST:
        region.element = find_element(takeover, item_of(takeover, given, length - 1), UNKNOWN)
        if region.element == UNKNOWN:
            return False
    itemsize = element_at(takeover.elements, region.element).itemsize
    count = region.nbytes // (itemsize * blocks)
    if length == WITH_COUNT:
        given_count = item_of(takeover, given, 1)
        if array_at(given_count).type != entry_at(takeover.entry).long:
            return False
        most, count = count, long_as_long(given_count, two_stack_words())
        if count > most:
            return False
    elif count * itemsize * blocks != region.nbytes:
        return False
    region.nbytes = count * itemsize
    return count > 0 and region.address & (itemsize - 1) == 0


@compiled
def read_both(takeover: Takeover, method: int, sendbuf: int, recvbuf: int) -> bool:
    sent, received = region_at(takeover.sent), region_at(takeover.received)
    sent_blocks = takeover.size if method == ALLTOALL else 1
    is_reduction = method in (ALLREDUCE, REDUCE)
    received_blocks = 1 if is_reduction else takeover.size
    if not read(takeover, recvbuf, True, received_blocks, received):
        return False
    if is_in_place(takeover, sendbuf):
        sent.address = received.address + (0 if is_reduction else takeover.rank * received.nbytes)
        sent.nbytes = received.nbytes
        sent.element = received.element
        if method == ALLTOALL:
            if takeover.size * received.nbytes > SCRATCH_BYTES:
                return False
            sent.address = takeover.scratch
            copy(sent.address, received.address, takeover.size * received.nbytes)
        return True
    if not read(takeover, sendbuf, False, sent_blocks, sent) or sent.nbytes != received.nbytes:
        return False
    if is_reduction and sent.element != received.element:
        return False
    sent_end = sent.address + sent_blocks * sent.nbytes
    received_end = received.address + received_blocks * received.nbytes
    return sent_end <= received.address or received_end <= sent.address


@compiled
def try_call(takeover: Takeover, given: TakeoverArguments) -> int:
    entry = entry_at(takeover.entry)
    if not is_free(entry):
        return DECLINED
    method = long_as_address(given.method)
    root = root_of(entry, given.root)
    is_root = root == takeover.rank
    sent, received = region_at(takeover.sent), region_at(takeover.received)
    if method == BCAST or (method == REDUCE and not is_root):
        if not read(takeover, given.sendbuf, method == BCAST and not is_root, 1, sent):
            return DECLINED
        received.address = sent.address
    elif method == BARRIER:
        sent.address = received.address = sent.nbytes = 0
    elif not read_both(takeover, method, given.sendbuf, given.recvbuf):
        return DECLINED

    # Calls that only move data match by their bytes, whatever each rank's datatype.
    datatype, count = entry.none, sent.nbytes
    if method in (ALLREDUCE, REDUCE):
        element = element_at(takeover.elements, sent.element)
        datatype, count = element.datatype, sent.nbytes // element.itemsize
    found = find_shortcut(entry, given.method, given.op, root, entry.none, datatype, count)
    if found == 0:
        return DECLINED
    shortcut = shortcut_at(found)
    units = count * shortcut.units_per_element
    status = run(entry, shortcut.program, sent.address, received.address, units)
    return keep_if_unfinished(entry, status, given.sendbuf, given.recvbuf)


def take_over(bound_to: int, arguments: int, _count: int) -> int:
    """take_over(method, sendbuf, recvbuf, op, root) makes the whole call, or declines it."""
    takeover = takeover_at(long_as_address(bound_to))
    status = try_call(takeover, arguments_at(arguments))
    if status in (DONE, DECLINED):
        return new_long(status)
    result = apply_shielded(takeover.thread_function, takeover.finish, single(new_long(status)))
    return new_long(DONE) if has_succeeded(result) else RAISED
