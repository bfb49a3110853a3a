"""The lean entry: CPython builtins that take plain NumPy arrays straight to the engine.

Each is a METH_FASTCALL function, bound to the address of an `Entry`, that returns a `Status`. They
decline whatever they have not been prepared for, and whatever might be an error.
"""

from hpccoll.native import entry_layout, layout
from hpccoll.native.entry_layout import (
    ARRAY_ALIGNED,
    ARRAY_C_CONTIGUOUS,
    ARRAY_WRITEABLE,
    C_INT_MASK,
    IN_EXCHANGE,
    NO_ARRAY,
    NO_ROOT,
    ArrayHeader,
    BucketArguments,
    Entry,
    EntryArguments,
    LaunchArguments,
    Process,
    Repeat,
    RepeatArguments,
)
from hpccoll.native.intrinsics import (
    accessor,
    bit_length,
    c_function,
    call,
    compiled,
    load,
    store,
    two_stack_words,
)
from hpccoll.native.layout import RESUME
from hpccoll.native.spans import DONE, WAITING, copy_payload, engine_at, program_at

DECLINED = layout.Status.DECLINED.value
IDLE = layout.State.IDLE.value
RUNNING = layout.State.RUNNING.value
PACK = entry_layout.Move.PACK.value
UNPACK = entry_layout.Move.UNPACK.value
BAD_ROOT = NO_ROOT - 1  # which no cached program has
PLAIN = ARRAY_C_CONTIGUOUS | ARRAY_ALIGNED
# A shorter call is over in microseconds, too soon to be worth releasing the GIL for.
LONG_CALL_BYTES = 64 * 1024

arguments_at = accessor(EntryArguments)
array_at = accessor(ArrayHeader)
bucket_at = accessor(entry_layout.Bucket)
bucket_arguments_at = accessor(BucketArguments)
entry_at = accessor(Entry)
launch_arguments_at = accessor(LaunchArguments)
prepared_at = accessor(entry_layout.Prepared)
process_at = accessor(Process)
cached_program_at = accessor(entry_layout.CachedProgram)
long_as_address = c_function("PyLong_AsVoidPtr")
list_append = c_function("PyList_Append")
list_item = c_function("PyList_GetItem")
list_size = c_function("PyList_Size")
long_as_long = c_function("PyLong_AsLongAndOverflow")
new_long = c_function("PyLong_FromLong")
release_gil = c_function("PyEval_SaveThread")
acquire_gil = c_function("PyEval_RestoreThread")

repeat_arguments_at = accessor(RepeatArguments)
repeat_at = accessor(Repeat)
table_at = accessor(entry_layout.RepeatTable)


@compiled
def is_plain(entry: Entry, array: ArrayHeader) -> bool:
    return array.type == entry.ndarray and array.flags & PLAIN == PLAIN


@compiled
def element_count(array: ArrayHeader) -> int:
    count = 1
    for axis in range(array.ndim & C_INT_MASK):
        count *= load(array.shape, axis)
    return count


@compiled
def root_of(entry: Entry, root: int) -> int:
    if array_at(root).type != entry.long:
        return NO_ROOT if root == entry.none else BAD_ROOT
    value = long_as_long(root, two_stack_words())  # on overflow, -1 without an error
    return value if value >= 0 else BAD_ROOT


@compiled
def find_cached_program(
    entry: Entry, collective: int, op: int, root: int, algorithm: int, dtype: int, elements: int
) -> int:
    address = load(entry.program_cache, bit_length(elements))
    while address != 0:
        cached_program = cached_program_at(address)
        if (
            cached_program.collective == collective
            and cached_program.dtype == dtype
            and cached_program.op == op
            and cached_program.root == root
            and cached_program.algorithm == algorithm
            and cached_program.fewest_elements <= elements <= cached_program.most_elements
        ):
            break
        address = cached_program.next
    return address


@compiled
def fits(entry: Entry, array: ArrayHeader, dtype: int, elements: int, must_write: bool) -> bool:
    if not is_plain(entry, array) or (must_write and not array.flags & ARRAY_WRITEABLE):
        return False
    return array.dtype == dtype and element_count(array) == elements


@compiled
def overlaps_in_part(source: int, target: int, nbytes: int) -> bool:
    return 0 < abs(target - source) < nbytes


@compiled
def is_free(entry: Entry) -> bool:
    process = process_at(entry.process)
    if entry.is_queueing or (process.is_exclusive and process.threads_inside > 0):
        return False
    return engine_at(entry.engine).state == IDLE


@compiled
def leave_python(process: Process) -> int:
    process.threads_inside += 1
    return release_gil()


@compiled
def return_to_python(process: Process, thread: int) -> None:
    acquire_gil(thread)
    process.threads_inside -= 1


@compiled
def run(entry: Entry, program: int, source: int, target: int, units: int) -> int:
    engine_at(entry.engine).state = RUNNING  # while the GIL still keeps other threads out
    if units * program_at(program).itemsize < LONG_CALL_BYTES:
        status = call(entry.run, entry.engine, program, source, target, units, 0)
        if status != WAITING:
            return status
        program = RESUME
    process = process_at(entry.process)
    time_slice = process.time_slice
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
def try_cached_program(entry: Entry, arguments: EntryArguments) -> int:
    x = array_at(arguments.x)
    if not is_free(entry) or not is_plain(entry, x):
        return DECLINED
    elements = element_count(x)
    root = root_of(entry, arguments.root)
    found = find_cached_program(
        entry, arguments.collective, arguments.op, root, arguments.algorithm, x.dtype, elements
    )
    if found == 0:
        return DECLINED
    cached_program = cached_program_at(found)
    program = program_at(cached_program.program)
    units = elements * cached_program.units_per_element
    target = x.data
    if program.writes_output:
        out = x if arguments.out == entry.none else array_at(arguments.out)
        if not fits(entry, out, x.dtype, elements, True):
            return DECLINED
        if overlaps_in_part(x.data, out.data, units * program.itemsize):
            return DECLINED
        target = out.data
    status = run(entry, cached_program.program, x.data, target, units)
    return keep_if_unfinished(entry, status, arguments.x, arguments.out)


@compiled
def try_prepared(entry: Entry, address: int, x_object: int, out_object: int) -> int:
    if not is_free(entry):
        return DECLINED
    prepared = prepared_at(address)
    source = target = 0
    if prepared.input_elements != NO_ARRAY:
        x = array_at(x_object)
        if not fits(entry, x, prepared.dtype, prepared.input_elements, False):
            return DECLINED
        source = x.data
    if prepared.output_elements != NO_ARRAY:
        out = array_at(out_object)
        if not fits(entry, out, prepared.dtype, prepared.output_elements, True):
            return DECLINED
        target = out.data
    source_end = source + prepared.input_elements * prepared.itemsize
    target_end = target + prepared.output_elements * prepared.itemsize
    is_in_place = prepared.allows_in_place and source == target
    if source < target_end and target < source_end and not is_in_place:
        return DECLINED
    status = run(entry, prepared.program, source, target, prepared.units)
    return keep_if_unfinished(entry, status, x_object, out_object)


@compiled
def try_bucket(entry: Entry, arguments: BucketArguments) -> int:
    bucket = bucket_at(long_as_address(arguments.bucket))
    packed = bucket.address
    count = list_size(arguments.arrays)
    for index in range(count):
        array = array_at(list_item(arguments.arrays, index))
        if not is_plain(entry, array):
            return DECLINED
        elements = element_count(array)
        nbytes = elements * bucket.itemsize
        if bucket.move == PACK:
            copy_payload(packed, array.data, nbytes, False)
        elif bucket.move == UNPACK:
            copy_payload(array.data, packed, nbytes, False)
        elif fits(entry, array, bucket.dtype, elements, True):
            store(array_at(arguments.measures).data, index, elements)
            store(array_at(arguments.measures).data, count + index, array.data)
        else:
            return DECLINED
        packed += nbytes
    return DONE


def enter(bound_to: int, arguments: int, _count: int) -> int:
    """enter(collective, x, out, op, root, algorithm) runs the call, if it has a cached program."""
    return new_long(
        try_cached_program(entry_at(long_as_address(bound_to)), arguments_at(arguments))
    )


def launch(bound_to: int, arguments: int, _count: int) -> int:
    """launch(address of a Prepared, x, out) runs it, if the arrays fit."""
    entry = entry_at(long_as_address(bound_to))
    given = launch_arguments_at(arguments)
    return new_long(try_prepared(entry, long_as_address(given.prepared), given.x, given.out))


def move_bucket(bound_to: int, arguments: int, _count: int) -> int:
    """move_bucket(address of a Bucket, list of arrays, measures) makes the bucket's `Move`."""
    entry = entry_at(long_as_address(bound_to))
    return new_long(try_bucket(entry, bucket_arguments_at(arguments)))


@compiled
def are_equal(words: int, others: int, count: int) -> bool:
    index = 0
    while index < count and load(words, index) == load(others, index):
        index += 1
    return index == count


@compiled
def find_repeat(heads: int, arguments: RepeatArguments) -> int:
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
def run_repeat(entry: Entry, known: Repeat, x: int, out: int) -> int:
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
    arguments = repeat_arguments_at(given)
    if not (is_plain(entry, array_at(arguments.x)) and is_plain(entry, array_at(arguments.out))):
        return new_long(DECLINED)
    found = find_repeat(table.heads, arguments)
    if found == 0:
        return new_long(DECLINED)
    return new_long(run_repeat(entry, repeat_at(found), arguments.x, arguments.out))
