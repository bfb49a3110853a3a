"""What the CPython builtins share: reading arrays, finding cached programs, and running them."""

from hpccoll.native import layout, post_layout
from hpccoll.native.intrinsics import (
    accessor,
    bit_length,
    c_function,
    call,
    compiled,
    load,
    two_stack_words,
)
from hpccoll.native.layout import BRIEF_NANOSECONDS, ONLY_SPIN, RESUME, Entry, Process
from hpccoll.native.post_layout import (
    ARRAY_ALIGNED,
    ARRAY_C_CONTIGUOUS,
    C_INT_MASK,
    NO_ROOT,
    ArrayHeader,
)
from hpccoll.native.spans import DONE, WAITING, engine_at, program_at

DECLINED = layout.Status.DECLINED.value
IDLE = layout.State.IDLE.value
RUNNING = layout.State.RUNNING.value
RETIRED = layout.State.RETIRED.value
BAD_ROOT = NO_ROOT - 1  # which no cached program has
PLAIN = ARRAY_C_CONTIGUOUS | ARRAY_ALIGNED
# A shorter call is over in microseconds, too soon to be worth releasing the GIL for.
LONG_CALL_BYTES = 64 * 1024
HASH_MODULUS = 2**41 - 21  # a prime, small enough that nothing overflows
HASH_BASE = 1_000_003

array_at = accessor(ArrayHeader)
entry_at = accessor(Entry)
process_at = accessor(Process)
cached_program_at = accessor(post_layout.CachedProgram)
long_as_address = c_function("PyLong_AsVoidPtr")
list_append = c_function("PyList_Append")
list_item = c_function("PyList_GetItem")
list_size = c_function("PyList_Size")
long_as_long = c_function("PyLong_AsLongAndOverflow")
new_long = c_function("PyLong_FromLong")
set_size = c_function("PySet_Size")
release_gil = c_function("PyEval_SaveThread")
acquire_gil = c_function("PyEval_RestoreThread")


@compiled
def mix(detail: int, length: int) -> int:
    """Add a length to a hash of what the ranks must agree on."""
    return (detail * HASH_BASE + length % HASH_MODULUS) % HASH_MODULUS + 1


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
def overlaps_in_part(source: int, target: int, nbytes: int) -> bool:
    return 0 < abs(target - source) < nbytes


@compiled
def can_enter(entry: Entry) -> bool:
    process = process_at(entry.process)
    if entry.is_broken or entry.is_posting or entry.polling_thread != 0:
        return False
    is_crowded = process.is_exclusive and process.threads_inside > 0
    return engine_at(entry.engine).state != RETIRED and not is_crowded


@compiled
def is_free(entry: Entry) -> bool:
    """Return whether a collective can begin at once."""
    has_requests = entry.is_queueing or entry.posted_count > 0
    return can_enter(entry) and not has_requests and engine_at(entry.engine).state == IDLE


@compiled
def time_slice_of(entry: Entry) -> int:
    """A wait must soon make way if there are requests that it does not poll."""
    process = process_at(entry.process)
    has_others = set_size(process.posting_groups) > entry.is_listed
    return BRIEF_NANOSECONDS if has_others else process.time_slice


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
