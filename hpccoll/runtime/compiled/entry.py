"""What the CPython builtins share: reading arrays, finding cached programs, and running them."""

from hpccoll.native import entry_layout, layout
from hpccoll.native.entry_layout import (
    ARRAY_ALIGNED,
    ARRAY_C_CONTIGUOUS,
    ARRAY_WRITEABLE,
    C_INT_MASK,
    NO_ROOT,
    ArrayHeader,
    BucketArguments,
    Entry,
    Process,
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

array_at = accessor(ArrayHeader)
bucket_at = accessor(entry_layout.Bucket)
bucket_arguments_at = accessor(BucketArguments)
entry_at = accessor(Entry)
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
    if (
        entry.is_queueing
        or entry.is_posting
        or (process.is_exclusive and process.threads_inside > 0)
    ):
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
    return run_for(entry, program, source, target, units, process_at(entry.process).time_slice)


@compiled
def run_for(
    entry: Entry, program: int, source: int, target: int, units: int, time_slice: int
) -> int:
    engine_at(entry.engine).state = RUNNING  # while the GIL still keeps other threads out
    if units * program_at(program).itemsize < LONG_CALL_BYTES:
        status = call(entry.run, entry.engine, program, source, target, units, 0)
        if status != WAITING:
            return status
        program = RESUME
    process = process_at(entry.process)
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


def move_bucket(bound_to: int, arguments: int, _count: int) -> int:
    """move_bucket(address of a Bucket, list of arrays, measures) makes the bucket's `Move`."""
    entry = entry_at(long_as_address(bound_to))
    return new_long(try_bucket(entry, bucket_arguments_at(arguments)))
