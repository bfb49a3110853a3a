"""What the CPython builtins share: reading arrays, finding cached programs, and leaving Python."""

from hpccoll.native import layout, post_layout
from hpccoll.native.intrinsics import (
    accessor,
    bit_length,
    c_function,
    compiled,
    load,
)
from hpccoll.native.layout import BRIEF_NANOSECONDS, WORD_BYTES, Entry, Process
from hpccoll.native.post_layout import (
    ARRAY_ALIGNED,
    ARRAY_C_CONTIGUOUS,
    C_INT_MASK,
    ArrayHeader,
)
from hpccoll.native.spans import engine_at

DECLINED = layout.Status.DECLINED.value
IDLE = layout.State.IDLE.value
RUNNING = layout.State.RUNNING.value
RETIRED = layout.State.RETIRED.value
PLAIN = ARRAY_C_CONTIGUOUS | ARRAY_ALIGNED
# A shorter call is over in microseconds, too soon to be worth releasing the GIL for.
LONG_CALL_BYTES = 64 * 1024
HASH_MODULUS = 2**41 - 21  # a prime, small enough that nothing overflows
HASH_BASE = 1_000_003
# The words of a PyListObject, which CPython's own macros read.
LIST_SIZE = object.__basicsize__ // WORD_BYTES
LIST_ITEMS = LIST_SIZE + 1

array_at = accessor(ArrayHeader)
entry_at = accessor(Entry)
process_at = accessor(Process)
cached_program_at = accessor(post_layout.CachedProgram)
long_as_address = c_function("PyLong_AsVoidPtr")
list_append = c_function("PyList_Append")
long_as_long = c_function("PyLong_AsLongAndOverflow")
new_long = c_function("PyLong_FromLong")
set_size = c_function("PySet_Size")
release_gil = c_function("PyEval_SaveThread")
acquire_gil = c_function("PyEval_RestoreThread")


@compiled
def list_size(items: int) -> int:
    return load(items, LIST_SIZE)


@compiled
def list_item(items: int, index: int) -> int:
    return load(load(items, LIST_ITEMS), index)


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
def can_enter(entry: Entry) -> bool:
    process = process_at(entry.process)
    if entry.is_broken or entry.is_posting or entry.polling_thread != 0:
        return False
    is_crowded = process.is_exclusive and process.threads_inside > 0
    return engine_at(entry.engine).state != RETIRED and not is_crowded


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
