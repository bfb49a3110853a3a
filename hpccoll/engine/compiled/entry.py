"""The lean entry: a CPython builtin that takes a plain NumPy array straight to the engine.

It declines whatever it has no shortcut for, and whatever might be an error.
"""

from hpccoll.engine import layout
from hpccoll.engine.compiled.common import DONE, WAITING, engine_at, program_at
from hpccoll.engine.compiled.machine import accessor, bit_length, c_function, call, compiled, load
from hpccoll.engine.layout import (
    ARRAY_ALIGNED,
    ARRAY_C_CONTIGUOUS,
    ARRAY_WRITEABLE,
    C_INT_MASK,
    PATIENCE_NANOSECONDS,
    RESUME,
    ArrayHeader,
    Entry,
    EntryArguments,
)

DECLINED = layout.Status.DECLINED.value
IDLE = layout.State.IDLE.value
RUNNING = layout.State.RUNNING.value
PLAIN = ARRAY_C_CONTIGUOUS | ARRAY_ALIGNED
ARGUMENT_COUNT = len(EntryArguments.__annotations__)
# A shorter call is over in microseconds, too soon to be worth releasing the GIL for.
LONG_CALL_BYTES = 64 * 1024

arguments_at = accessor(EntryArguments)
array_at = accessor(ArrayHeader)
entry_at = accessor(Entry)
shortcut_at = accessor(layout.Shortcut)
long_as_address = c_function("PyLong_AsVoidPtr")
list_append = c_function("PyList_Append")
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
def find_shortcut(entry: Entry, arguments: EntryArguments, dtype: int, elements: int) -> int:
    address = load(entry.shortcuts, bit_length(elements))
    while address != 0:
        shortcut = shortcut_at(address)
        if (
            shortcut.collective == arguments.collective
            and shortcut.dtype == dtype
            and shortcut.op == arguments.op
            and shortcut.root == arguments.root
            and shortcut.algorithm == arguments.algorithm
            and shortcut.fewest_elements <= elements <= shortcut.most_elements
        ):
            break
        address = shortcut.next
    return address


@compiled
def is_fit_output(entry: Entry, out: ArrayHeader, x: ArrayHeader, nbytes: int) -> bool:
    if not is_plain(entry, out) or not out.flags & ARRAY_WRITEABLE:
        return False
    overlaps = 0 < abs(out.data - x.data) < nbytes
    return out.dtype == x.dtype and element_count(out) == element_count(x) and not overlaps


@compiled
def run(entry: Entry, program: int, source: int, target: int, units: int) -> int:
    engine_at(entry.engine).state = RUNNING  # while the GIL still keeps other threads out
    if units * program_at(program).itemsize < LONG_CALL_BYTES:
        status = call(entry.run, entry.engine, program, source, target, units, 0)
        if status != WAITING:
            return status
        program = RESUME
    thread = release_gil()
    status = call(entry.run, entry.engine, program, source, target, units, PATIENCE_NANOSECONDS)
    acquire_gil(thread)
    return status


@compiled
def try_call(entry: Entry, arguments: EntryArguments) -> int:
    x = array_at(arguments.x)
    if engine_at(entry.engine).state != IDLE or not is_plain(entry, x):
        return DECLINED
    elements = element_count(x)
    found = find_shortcut(entry, arguments, x.dtype, elements)
    if found == 0:
        return DECLINED
    shortcut = shortcut_at(found)
    program = shortcut.program
    units = elements * shortcut.units_per_element
    nbytes = units * program_at(program).itemsize
    target = x.data
    if program_at(program).writes_output:
        out = x if arguments.out == entry.none else array_at(arguments.out)
        if not is_fit_output(entry, out, x, nbytes):
            return DECLINED
        target = out.data

    status = run(entry, program, x.data, target, units)
    if status != DONE:
        # An interrupt can strike before Python takes over, and peers may still use the arrays.
        list_append(entry.in_flight, arguments.x)
        list_append(entry.in_flight, arguments.out)
    return status


def enter(bound_to: int, arguments: int, argument_count: int) -> int:
    """A METH_FASTCALL function, bound to the address of an `Entry`, that returns a `Status`."""
    status = DECLINED
    if argument_count == ARGUMENT_COUNT:
        status = try_call(entry_at(long_as_address(bound_to)), arguments_at(arguments))
    return new_long(status)
