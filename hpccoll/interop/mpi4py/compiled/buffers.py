"""Reads buffers as mpi4py does, for the calls in which all ranks know all lengths.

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
from hpccoll.native.intrinsics import (
    accessor,
    c_function,
    compiled,
    copy,
    load,
    store,
    two_stack_words,
)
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
    hold,
    new_list,
    set_list_item,
    tuple_item,
    tuple_size,
)
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    acquire_gil,
    array_at,
    cached_program_at,
    element_count,
    entry_at,
    find_cached_program,
    list_item,
    list_size,
    long_as_long,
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
ON_ELEMENTS = (ALLREDUCE, REDUCE, Method.Scan.value, Method.Exscan.value)
VIEW_WRITABLE, VIEW_FLAGS = 0x1, 0x9C  # PyBUF_ANY_CONTIGUOUS | PyBUF_FORMAT
VIEW_LENGTH, VIEW_FORMAT = 2, 5  # words of a Py_buffer
CONTIGUOUS = ARRAY_C_CONTIGUOUS | ARRAY_F_CONTIGUOUS
UNKNOWN = -1
NO_LIST, WITH_DATATYPE, WITH_COUNT = -1, 2, 3  # lengths of a buffer's list

arguments_at = accessor(InterpositionArguments)
element_at = accessor(layout.Element)
region_at = accessor(Region)
clear_error = c_function("PyErr_Clear")
get_buffer = c_function("PyObject_GetBuffer")
has_buffer = c_function("PyObject_CheckBuffer")
release_buffer = c_function("PyBuffer_Release")
is_subtype = c_function("PyType_IsSubtype")
interposition_at = accessor(Interposition)


@compiled
def find_element(interposition: Interposition, datatype: int, dtype: int) -> int:
    for index in range(interposition.elements_in_use):
        element = element_at(interposition.elements, index)
        if element.datatype == datatype or element.dtype == dtype:
            return index
    return UNKNOWN


@compiled
def read_view(interposition: Interposition, given: int, must_write: bool, region: Region) -> bool:
    """The view is given back at once. Its owner stays with the caller."""
    view = interposition.buffer_view
    flags = VIEW_FLAGS | VIEW_WRITABLE if must_write else VIEW_FLAGS
    if given == interposition.in_place or not has_buffer(given) & C_INT_MASK:
        return False
    if get_buffer(given, view, flags) & C_INT_MASK != 0:
        clear_error()
        return False
    region.address, region.nbytes, region.element = load(view, 0), load(view, VIEW_LENGTH), UNKNOWN
    code = two_stack_words()
    store(code, 0, 0)
    copy(code, load(view, VIEW_FORMAT), 2 if load(view, VIEW_FORMAT) else 0)
    for index in range(interposition.dense_count):
        if element_at(interposition.elements, index).code == load(code, 0) != 0:
            region.element = index
    release_buffer(view)
    return True


@compiled
def read_array(interposition: Interposition, given: int, must_write: bool, region: Region) -> bool:
    """Its element is UNKNOWN if mpi4py's choice of datatype is not plain."""
    array, ndarray = array_at(given), entry_at(interposition.entry).ndarray
    is_ndarray = array.type == ndarray or is_subtype(array.type, ndarray) & C_INT_MASK != 0
    region.element = find_element(interposition, UNKNOWN, array.dtype) if is_ndarray else UNKNOWN
    if region.element == UNKNOWN:
        return read_view(interposition, given, must_write, region)
    needed = ARRAY_ALIGNED | ARRAY_WRITEABLE if must_write else ARRAY_ALIGNED
    itemsize = element_at(interposition.elements, region.element).itemsize
    region.address, region.nbytes = array.data, element_count(array) * itemsize
    return array.flags & needed == needed and array.flags & CONTIGUOUS != 0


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
    is_reduction = method in ON_ELEMENTS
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
def try_call(interposition: Interposition, given: InterpositionArguments, method: int) -> int:
    entry = entry_at(interposition.entry)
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
    if method in ON_ELEMENTS:
        element = element_at(interposition.elements, sent.element)
        datatype, count = element.datatype, sent.nbytes // element.itemsize
    found = find_cached_program(entry, given.method, given.op, root, entry.none, datatype, count)
    if found == 0:
        return DECLINED
    cached_program = cached_program_at(found)
    units = count * cached_program.units_per_element
    return run(entry, cached_program.program, sent.address, received.address, units)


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
