"""The compiled entry of an accelerated communicator, which reads buffers as mpi4py does.

It knows arrays, `[array, datatype]`, `[array, count, datatype]` and `IN_PLACE`. It declines all
other forms, and whatever might be an error.

Under mpi4py a handler runs only once the call is over. A signal that has come while compiled code
was waiting cannot be deferred any more: its handler would run at the main thread's next bytecode.
So that thread runs none, and sleeps while another makes the call.
"""

from hpccoll.interop.mpi4py import layout
from hpccoll.interop.mpi4py.layout import (
    ARRAY_F_CONTIGUOUS,
    SCRATCH_BYTES,
    Interposition,
    InterpositionArguments,
    Method,
    Region,
)
from hpccoll.native.intrinsics import accessor, c_function, compiled, copy, load, two_stack_words
from hpccoll.native.post_layout import (
    ARRAY_ALIGNED,
    ARRAY_C_CONTIGUOUS,
    ARRAY_WRITEABLE,
    C_INT_MASK,
)
from hpccoll.native.references import (
    RAISED,
    call_with_tuple,
    drop,
    has_succeeded,
    hold,
    new_list,
    set_list_item,
    single,
    tuple_item,
    tuple_size,
)
from hpccoll.native.spans import DONE
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    acquire_gil,
    array_at,
    cached_program_at,
    element_count,
    entry_at,
    find_cached_program,
    is_free,
    keep_if_unfinished,
    list_item,
    list_size,
    long_as_address,
    long_as_long,
    new_long,
    release_gil,
    root_of,
    run,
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

arguments_at = accessor(InterpositionArguments)
element_at = accessor(layout.Element)
region_at = accessor(Region)
is_subtype = c_function("PyType_IsSubtype")
interposition_at = accessor(Interposition)


@compiled
def find_element(interposition: Interposition, datatype: int, dtype: int) -> int:
    for index in range(interposition.element_count):
        element = element_at(interposition.elements, index)
        if element.datatype == datatype or element.dtype == dtype:
            return index
    return UNKNOWN


@compiled
def read_array(interposition: Interposition, given: int, must_write: bool, region: Region) -> bool:
    array = array_at(given)
    ndarray = entry_at(interposition.entry).ndarray
    if array.type != ndarray and not is_subtype(array.type, ndarray) & C_INT_MASK:
        return False
    needed = ARRAY_ALIGNED | ARRAY_WRITEABLE if must_write else ARRAY_ALIGNED
    if array.flags & needed != needed or not array.flags & CONTIGUOUS:
        return False
    region.element = find_element(interposition, UNKNOWN, array.dtype)
    if region.element == UNKNOWN:
        return False
    region.address = array.data
    region.nbytes = (
        element_count(array) * element_at(interposition.elements, region.element).itemsize
    )
    return True


@compiled
def item_of(interposition: Interposition, items: int, index: int) -> int:
    if array_at(items).type == interposition.list:
        return list_item(items, index)
    return tuple_item(items, index)


@compiled
def length_of(interposition: Interposition, given: int) -> int:
    kind = array_at(given).type
    if kind == interposition.list:
        return list_size(given)
    return tuple_size(given) if kind == interposition.tuple else NO_LIST


@compiled
def is_in_place(interposition: Interposition, sendbuf: int) -> bool:
    if length_of(interposition, sendbuf) == WITH_DATATYPE:
        if find_element(interposition, item_of(interposition, sendbuf, 1), UNKNOWN) == UNKNOWN:
            return False
        return item_of(interposition, sendbuf, 0) == interposition.in_place
    return sendbuf == interposition.in_place


@compiled
def read(
    interposition: Interposition, given: int, must_write: bool, blocks: int, region: Region
) -> bool:
    """Fill in `region`, whose length is that of one of the `blocks`."""
    length = length_of(interposition, given)
    if length not in (NO_LIST, WITH_DATATYPE, WITH_COUNT):
        return False
    array = given if length == NO_LIST else item_of(interposition, given, 0)
    if not read_array(interposition, array, must_write, region):
        return False
    if length != NO_LIST:
        region.element = find_element(
            interposition, item_of(interposition, given, length - 1), UNKNOWN
        )
        if region.element == UNKNOWN:
            return False
    itemsize = element_at(interposition.elements, region.element).itemsize
    count = region.nbytes // (itemsize * blocks)
    if length == WITH_COUNT:
        given_count = item_of(interposition, given, 1)
        if array_at(given_count).type != entry_at(interposition.entry).long:
            return False
        most, count = count, long_as_long(given_count, two_stack_words())
        if count > most:
            return False
    elif count * itemsize * blocks != region.nbytes:
        return False
    region.nbytes = count * itemsize
    return count > 0 and region.address & (itemsize - 1) == 0


@compiled
def read_both(interposition: Interposition, method: int, sendbuf: int, recvbuf: int) -> bool:
    sent, received = region_at(interposition.sent), region_at(interposition.received)
    sent_blocks = interposition.size if method == ALLTOALL else 1
    is_reduction = method in (ALLREDUCE, REDUCE)
    received_blocks = 1 if is_reduction else interposition.size
    if not read(interposition, recvbuf, True, received_blocks, received):
        return False
    if is_in_place(interposition, sendbuf):
        sent.address = received.address + (
            0 if is_reduction else interposition.rank * received.nbytes
        )
        sent.nbytes = received.nbytes
        sent.element = received.element
        if method == ALLTOALL:
            if interposition.size * received.nbytes > SCRATCH_BYTES:
                return False
            sent.address = interposition.scratch
            copy(sent.address, received.address, interposition.size * received.nbytes)
        return True
    if not read(interposition, sendbuf, False, sent_blocks, sent) or sent.nbytes != received.nbytes:
        return False
    if is_reduction and sent.element != received.element:
        return False
    sent_end = sent.address + sent_blocks * sent.nbytes
    received_end = received.address + received_blocks * received.nbytes
    return sent_end <= received.address or received_end <= sent.address


@compiled
def try_call(interposition: Interposition, given: InterpositionArguments) -> int:
    entry = entry_at(interposition.entry)
    if not is_free(entry):
        return DECLINED
    method = long_as_address(given.method)
    root = root_of(entry, given.root)
    is_root = root == interposition.rank
    sent, received = region_at(interposition.sent), region_at(interposition.received)
    if method == BCAST or (method == REDUCE and not is_root):
        if not read(interposition, given.sendbuf, method == BCAST and not is_root, 1, sent):
            return DECLINED
        received.address = sent.address
    elif method == BARRIER:
        sent.address = received.address = sent.nbytes = 0
    elif not read_both(interposition, method, given.sendbuf, given.recvbuf):
        return DECLINED

    # Calls that only move data match by their bytes, whatever each rank's datatype.
    datatype, count = entry.none, sent.nbytes
    if method in (ALLREDUCE, REDUCE):
        element = element_at(interposition.elements, sent.element)
        datatype, count = element.datatype, sent.nbytes // element.itemsize
    found = find_cached_program(entry, given.method, given.op, root, entry.none, datatype, count)
    if found == 0:
        return DECLINED
    cached_program = cached_program_at(found)
    units = count * cached_program.units_per_element
    status = run(entry, cached_program.program, sent.address, received.address, units)
    return keep_if_unfinished(entry, status, given.sendbuf, given.recvbuf)


def take_over(bound_to: int, arguments: int, _count: int) -> int:
    """take_over(method, sendbuf, recvbuf, op, root) makes the whole call, or declines it."""
    interposition = interposition_at(long_as_address(bound_to))
    status = try_call(interposition, arguments_at(arguments))
    if status in (DONE, DECLINED):
        return new_long(status)
    result = apply_shielded(
        interposition.thread_function, interposition.finish, single(new_long(status))
    )
    return new_long(DONE) if has_succeeded(result) else RAISED


NO_THREAD = 0  # in place of a thread's function
DEFAULT_ATTRIBUTES = 0
FUNCTION, OPERANDS, RESULT, ERROR = range(4)  # the items of a task

raise_error = c_function("PyErr_SetObject")
start_thread = c_function("pthread_create")
join_thread = c_function("pthread_join")


@compiled
def has_run_on_thread(thread_function: int, task: int) -> bool:
    thread = two_stack_words()
    interpreter = release_gil()
    has_started = start_thread(thread, DEFAULT_ATTRIBUTES, thread_function, task) & C_INT_MASK == 0
    if has_started:
        join_thread(load(thread, 0), 0)
    acquire_gil(interpreter)
    return has_started


@compiled
def apply_shielded(thread_function: int, function: int, operands: int) -> int:
    """Return `function(*operands)`. See `interop/mpi4py/buffers.py` for the thread's side."""
    if operands == RAISED:
        return RAISED
    task = new_list(2)
    set_list_item(task, FUNCTION, hold(function))
    set_list_item(task, OPERANDS, operands)
    if thread_function == NO_THREAD or not has_run_on_thread(thread_function, task):
        result = call_with_tuple(function, operands)
    elif list_size(task) > ERROR:
        error = list_item(task, ERROR)
        raise_error(array_at(error).type, error)
        result = RAISED
    else:
        result = hold(list_item(task, RESULT))
    drop(task)
    return result
