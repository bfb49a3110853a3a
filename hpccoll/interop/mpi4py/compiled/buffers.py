"""Reads buffers as mpi4py does, for the calls in which all ranks know all lengths.

It declines long buffers with gaps, objects that lack the buffer protocol, and whatever might be an
error.

Under mpi4py a handler runs only once the call is over. A signal that has come while compiled code
was waiting cannot be deferred any more: its handler would run at the main thread's next bytecode.
So that thread runs none, and sleeps while another makes the call.
"""

import ctypes

from hpccoll.interop.mpi4py import layout
from hpccoll.interop.mpi4py.layout import (
    ARRAY_F_CONTIGUOUS,
    OBJECT_HEADER_BYTES,
    SCRATCH_BYTES,
    Interposition,
    InterpositionArguments,
    Method,
    Region,
    TypeMap,
)
from hpccoll.native.intrinsics import (
    accessor,
    address_of,
    c_function,
    call,
    compiled,
    copy,
    load,
    store,
    two_stack_words,
)
from hpccoll.native.layout import ONLY_SPIN, RESUME, Box, Entry
from hpccoll.native.packer import LOOPS_OFFSET, copy_runs, move_part
from hpccoll.native.post_layout import (
    ARRAY_ALIGNED,
    ARRAY_C_CONTIGUOUS,
    ARRAY_WRITEABLE,
    C_INT_MASK,
    NO_ROOT,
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
from hpccoll.native.spans import DONE, WAITING, engine_at, program_at
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    IDLE,
    LONG_CALL_BYTES,
    RUNNING,
    acquire_gil,
    array_at,
    cached_program_at,
    can_enter,
    element_count,
    entry_at,
    find_cached_program,
    leave_python,
    list_append,
    list_item,
    list_size,
    long_as_address,
    new_long,
    process_at,
    release_gil,
    return_to_python,
    time_slice_of,
)

ALLREDUCE = Method.Allreduce.value
REDUCE = Method.Reduce.value
BCAST = Method.Bcast.value
ALLGATHER = Method.Allgather.value
ALLTOALL = Method.Alltoall.value
BARRIER = Method.Barrier.value
SCANS = (Method.Scan.value, Method.Exscan.value)
ON_ELEMENTS = (ALLREDUCE, REDUCE, *SCANS)
VIEW_WRITABLE, VIEW_FLAGS = 0x1, 0x9C  # PyBUF_ANY_CONTIGUOUS | PyBUF_FORMAT
VIEW_LENGTH, VIEW_FORMAT = 2, 5  # words of a Py_buffer
CONTIGUOUS = ARRAY_C_CONTIGUOUS | ARRAY_F_CONTIGUOUS
BOX_BYTES, INDEX_BYTES = ctypes.sizeof(Box), ctypes.sizeof(ctypes.c_int)
UNKNOWN = -1
BAD_ROOT = NO_ROOT - 1  # which no cached program has
NO_THREAD = 0  # in place of a thread's function
NO_LIST = -1  # in place of a length
MOST_ENTRIES = 2**40  # so that no product with an extent overflows

arguments_at = accessor(InterpositionArguments)
element_at = accessor(layout.Element)
region_at = accessor(Region)
clear_error = c_function("PyErr_Clear")
get_buffer = c_function("PyObject_GetBuffer")
has_buffer = c_function("PyObject_CheckBuffer")
release_buffer = c_function("PyBuffer_Release")
is_subtype = c_function("PyType_IsSubtype")
as_integer = c_function("PyLong_AsLongLong")
dict_item = c_function("PyDict_GetItem")
dict_item_by_text = c_function("PyDict_GetItemString")
interposition_at = accessor(Interposition)
known_op_at = accessor(layout.KnownOp)
type_map_at = accessor(TypeMap)


@compiled
def is_instance(given: int, kind: int) -> bool:
    return array_at(given).type == kind or is_subtype(array_at(given).type, kind) & C_INT_MASK != 0


@compiled
def whole_number(given: int) -> int:
    """Return UNKNOWN unless it is an integer that may be a count, a displacement or a rank."""
    number = as_integer(given)
    if number == -1:
        clear_error()
    return number if 0 <= number < MOST_ENTRIES else UNKNOWN


@compiled
def rank_of(interposition: Interposition, root: int) -> int:
    if root == entry_at(interposition.entry).none:
        return NO_ROOT
    rank = whole_number(root)
    return rank if 0 <= rank < interposition.size else BAD_ROOT


@compiled
def handle_of(interposition: Interposition, given: int) -> int:
    return load(given + OBJECT_HEADER_BYTES, 0) & interposition.handle_mask


@compiled
def find_op(interposition: Interposition, op: int) -> int:
    if is_instance(op, interposition.op_type):
        for index in range(interposition.op_count):
            if known_op_at(interposition.ops, index).handle == handle_of(interposition, op):
                return index
    return UNKNOWN


@compiled
def find_element(interposition: Interposition, datatype: int) -> int:
    for index in range(interposition.element_count):
        if element_at(interposition.elements, index).handle == handle_of(interposition, datatype):
            return index
    return UNKNOWN


@compiled
def datatype_of(interposition: Interposition, given: int) -> int:
    """Return 0 unless it is a datatype, or a type code that Python has met."""
    if array_at(given).type == interposition.text:
        return dict_item(interposition.datatype_of_code, given)
    return given if is_instance(given, interposition.datatype_type) else 0


@compiled
def type_map_of(interposition: Interposition, datatype: int) -> int:
    handle = new_long(handle_of(interposition, datatype))
    found = dict_item(interposition.type_maps, handle)
    drop(handle)
    return long_as_address(found) if found != 0 else 0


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
    region.address, region.nbytes, region.datatype = load(view, 0), load(view, VIEW_LENGTH), 0
    if load(view, VIEW_FORMAT) != 0:
        formats = interposition.datatype_of_format
        region.datatype = dict_item_by_text(formats, load(view, VIEW_FORMAT))
    release_buffer(view)
    return True


@compiled
def read_array(interposition: Interposition, given: int, must_write: bool, region: Region) -> bool:
    """Fill in its address and length, and the datatype that mpi4py would infer."""
    array = array_at(given)
    needed = ARRAY_ALIGNED | ARRAY_WRITEABLE if must_write else ARRAY_ALIGNED
    if is_instance(given, entry_at(interposition.entry).ndarray) and array.flags & needed == needed:
        for index in range(interposition.element_count):
            element = element_at(interposition.elements, index)
            if element.dtype == array.dtype:
                region.address, region.datatype = array.data, element.datatype
                region.nbytes = element_count(array) * element.itemsize
                return array.flags & CONTIGUOUS != 0
    return read_view(interposition, given, must_write, region)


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
def fields_of(interposition: Interposition, given: int) -> tuple[int, int, int, int]:
    """Return the buffer, the counts, the displacements and the datatype, or 0 for each.

    There is no buffer if the list is not understood.
    """
    length, none = length_of(interposition, given), entry_at(interposition.entry).none
    if not 2 <= length <= 4:
        return given if length == NO_LIST else 0, 0, 0, 0
    counts, last = item_of(interposition, given, 1), item_of(interposition, given, length - 1)
    displacements = item_of(interposition, given, 2) if length == 4 else none
    datatype = datatype_of(interposition, last)
    if length > 2 and datatype == 0 and last != none:
        return 0, 0, 0, 0
    if length == 2 and datatype != 0:
        counts = none
    elif length < 4 and array_at(counts).type == interposition.tuple:
        if tuple_size(counts) != 2:
            return 0, 0, 0, 0
        counts, displacements = tuple_item(counts, 0), tuple_item(counts, 1)
    return (
        item_of(interposition, given, 0),
        0 if counts == none else counts,
        0 if displacements == none else displacements,
        datatype,
    )


@compiled
def read_memory(
    interposition: Interposition, given: int, must_write: bool, region: Region
) -> tuple[bool, int, int]:
    """Fill in a whole buffer and its datatype. Return too the counts and the displacements."""
    owner, counts, displacements, datatype = fields_of(interposition, given)
    if owner == 0 or not read_array(interposition, owner, must_write, region):
        return False, 0, 0
    if datatype != 0:
        region.datatype = datatype
    return region.datatype != 0, counts, displacements


@compiled
def narrow(region: Region, count: int, displacement: int, extent: int, blocks: int) -> int:
    """Apply these two fields of a list. Return the entries of one of the `blocks`, or UNKNOWN."""
    skipped = whole_number(displacement) * extent if displacement != 0 else 0
    if not 0 <= skipped <= region.nbytes:
        return UNKNOWN
    region.address += skipped
    if count != 0:
        return whole_number(count)
    entries, left_over = divmod(region.nbytes - skipped, extent * blocks)
    return UNKNOWN if left_over else entries


@compiled
def is_in_place(interposition: Interposition, sendbuf: int) -> bool:
    owner, count, displacement, datatype = fields_of(interposition, sendbuf)
    if owner == sendbuf:
        return sendbuf in (interposition.in_place, entry_at(interposition.entry).none)
    is_plain = displacement == 0 and (count == 0 or whole_number(count) != UNKNOWN)
    is_typed = datatype != 0 and find_element(interposition, datatype) != UNKNOWN
    return owner == interposition.in_place and is_plain and is_typed


@compiled
def has_gaps(type_map: TypeMap, count: int) -> bool:
    is_one_run = type_map.box.loop_count == 0 and (type_map.size == type_map.extent or count == 1)
    return not is_one_run and count * type_map.size != 0


@compiled
def set_box(box: Box, address: int, count: int, type_map: TypeMap) -> None:
    copy(address_of(box), address_of(type_map.box), BOX_BYTES)
    box.address += address
    store(address_of(box) + LOOPS_OFFSET, 2 * box.loop_count, count)  # it has left room
    store(address_of(box) + LOOPS_OFFSET, 2 * box.loop_count + 1, type_map.extent)
    box.loop_count += 1


@compiled
def move_packed(region: Region, is_packing: bool) -> None:
    if region.value_bytes == 0:
        move_part(region.box, 0, region.packed_bytes, region.scratch, is_packing, False)
        return
    buffer, scratch = region.box.address, region.scratch
    target, source = (scratch, buffer) if is_packing else (buffer, scratch)
    steps, pairs = (region.itemsize, region.itemsize), region.packed_bytes // region.itemsize
    index = max(region.value_bytes, INDEX_BYTES)
    copy_runs(target, source, steps, pairs, region.value_bytes, False)
    copy_runs(target + index, source + index, steps, pairs, INDEX_BYTES, False)


@compiled
def use_scratch(interposition: Interposition, region: Region, must_write: bool) -> bool:
    """Have the call work on a packed copy, since the gaps may hold other data."""
    # With no thread to wait in, a signal's handler could run before the result is unpacked.
    may_be_interrupted = must_write and interposition.thread_function == NO_THREAD
    if region.packed_bytes > SCRATCH_BYTES or may_be_interrupted:
        return False
    move_packed(region, True)  # a target too, which may be in place, or be left as it is
    region.address = region.scratch
    if must_write:
        interposition.to_unpack = address_of(region)
    return True


@compiled
def read(
    interposition: Interposition, given: int, must_write: bool, blocks: int, region: Region
) -> bool:
    """Fill in `region`, whose length is that of one of the `blocks`."""
    is_read, count, displacement = read_memory(interposition, given, must_write, region)
    if not is_read:
        return False
    region.element = find_element(interposition, region.datatype)
    is_reducing = interposition.is_reducing
    usable = interposition.element_count if is_reducing else interposition.dense_count
    if 0 <= region.element < usable:
        element = element_at(interposition.elements, region.element)
        region.itemsize, region.value_bytes = element.itemsize, element.value_bytes
        entries = narrow(region, count, displacement, region.itemsize, blocks)
        region.nbytes = entries * region.itemsize
        if entries <= 0 or not is_reducing:
            return entries != UNKNOWN
        if element.value_bytes == 0 or interposition.is_prepared:
            return region.address & (region.itemsize - 1) == 0
        region.box.address, region.packed_bytes = region.address, blocks * region.nbytes
        return use_scratch(interposition, region, must_write)
    found = 0 if is_reducing else type_map_of(interposition, region.datatype)
    if found == 0:
        return False
    type_map = type_map_at(found)
    entries = narrow(region, count, displacement, type_map.extent, blocks)
    region.nbytes, region.value_bytes = entries * type_map.size, 0
    if entries == UNKNOWN or not has_gaps(type_map, blocks * entries):
        region.address += type_map.box.address
        return entries != UNKNOWN
    set_box(region.box, region.address, blocks * entries, type_map)
    region.packed_bytes = blocks * region.nbytes
    return use_scratch(interposition, region, must_write)


@compiled
def is_unsupported(
    interposition: Interposition, given: InterpositionArguments, method: int, op: int
) -> bool:
    """Return whether `calls.examine` is sure to refuse a reduction for its op or its datatype."""
    if op == UNKNOWN:
        return True
    region = region_at(interposition.sent)
    owner, _, _, datatype = fields_of(interposition, given.sendbuf)
    if owner in (interposition.in_place, entry_at(interposition.entry).none):
        owner, _, _, datatype = fields_of(interposition, given.recvbuf)
    if datatype == 0 and owner != 0 and read_array(interposition, owner, False, region):
        datatype = region.datatype
    if datatype == 0:
        return False
    index = find_element(interposition, datatype)
    if index == UNKNOWN:
        return True
    element = element_at(interposition.elements, index)
    return not (element.scan_ops if method in SCANS else element.ops) >> op & 1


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
def is_free(entry: Entry) -> bool:
    """Return whether a collective can begin at once."""
    has_requests = entry.is_queueing or entry.posted_count > 0
    return can_enter(entry) and not has_requests and engine_at(entry.engine).state == IDLE


@compiled
def run(entry: Entry, program: int, source: int, target: int, units: int) -> int:
    """Make a call that is not queued. `is_free` must hold."""
    engine_at(entry.engine).state = RUNNING  # while the GIL still keeps other threads out
    if units * program_at(program).itemsize < LONG_CALL_BYTES:
        status = call(entry.run, entry.engine, program, source, target, units, ONLY_SPIN)
        if status != WAITING:
            return status
        program = RESUME
    process, time_slice = process_at(entry.process), time_slice_of(entry)
    thread = leave_python(process)
    status = call(entry.run, entry.engine, program, source, target, units, time_slice)
    return_to_python(process, thread)
    return status


@compiled
def keep_if_unfinished(entry: Entry, status: int, x: int, out: int) -> int:
    """An interrupt can strike before Python takes over, and peers may still use the arrays."""
    if status != DONE:
        list_append(entry.in_flight, x)
        list_append(entry.in_flight, out)
    return status


@compiled
def try_call(
    interposition: Interposition, given: InterpositionArguments, method: int, op: int
) -> int:
    entry = entry_at(interposition.entry)
    root = rank_of(interposition, given.root)
    if root < 0 and method in (BCAST, REDUCE):
        return DECLINED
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
    if sent.nbytes == 0 and method != BARRIER:
        return DONE

    # Calls that only move data match by their bytes, whatever each rank's datatype.
    datatype, count = entry.none, sent.nbytes
    if method in ON_ELEMENTS:
        element = element_at(interposition.elements, sent.element)
        datatype, count = element.datatype, sent.nbytes // element.itemsize
    found = find_cached_program(entry, given.method, op, root, entry.none, datatype, count)
    if found == 0:
        return DECLINED
    cached_program = cached_program_at(found)
    units = count * cached_program.units_per_element
    return run(entry, cached_program.program, sent.address, received.address, units)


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
