"""The compiled entry, for callers in compiled code, which may or may not hold the GIL."""

import ctypes

from hpccoll.interop.numba.layout import PREPARED, RAISED, EntryPoint, JitCall
from hpccoll.native.intrinsics import accessor, address_of, c_function, compiled, copy, load
from hpccoll.native.references import call_with_tuple
from hpccoll.native.spans import DONE, program_at
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    cached_program_at,
    entry_at,
    find_cached_program,
    is_free,
    overlaps_in_part,
    run,
)

JIT_CALL_BYTES = ctypes.sizeof(JitCall)

entry_point_at = accessor(EntryPoint)
jit_call_at = accessor(JitCall)
call_python = c_function("PyObject_CallNoArgs")
drop_reference = c_function("Py_DecRef")
ensure_gil = c_function("PyGILState_Ensure")
restore_gil = c_function("PyGILState_Release")


@compiled
def try_call(entry_point: EntryPoint, jit_call: JitCall) -> int:
    entry = entry_at(entry_point.entry)
    if jit_call.collective == PREPARED:
        if entry_point.posted == 0:
            return DECLINED
        result = call_with_tuple(entry_point.post, entry_point.posted)
        drop_reference(result)
        return RAISED if result == 0 else DECLINED if result == entry_point.declined else DONE
    if not is_free(entry):
        return DECLINED
    names = entry_point.names
    collective = load(names, jit_call.collective)
    op = load(names, jit_call.op)
    algorithm = load(names, jit_call.algorithm)
    dtype = load(names, jit_call.dtype)
    found = find_cached_program(
        entry, collective, op, jit_call.root, algorithm, dtype, jit_call.elements
    )
    if found == 0:
        return DECLINED
    cached_program = cached_program_at(found)
    program = program_at(cached_program.program)
    units = jit_call.elements * cached_program.units_per_element
    is_overlap = overlaps_in_part(jit_call.source, jit_call.target, units * program.itemsize)
    if is_overlap or (program.writes_output and not jit_call.is_writable):
        return DECLINED
    return run(entry, cached_program.program, jit_call.source, jit_call.target, units)


def pass_through(entry_point_address: int, call_address: int) -> int:
    """Make the call, and return DONE or RAISED."""
    entry_point = entry_point_at(entry_point_address)
    gil = ensure_gil()
    status = try_call(entry_point, jit_call_at(call_address))
    if status not in (DONE, RAISED):
        entry_point.status = status
        copy(address_of(entry_point.jit_call), call_address, JIT_CALL_BYTES)
        result = call_python(entry_point.fallback)
        status = RAISED if result == 0 else DONE
        drop_reference(result)
    restore_gil(gil)
    return status
