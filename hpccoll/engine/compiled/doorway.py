"""The lean entry, for callers in compiled code, which may or may not hold the GIL."""

import ctypes

from hpccoll.engine.compiled.common import DONE, program_at
from hpccoll.engine.compiled.entry import (
    DECLINED,
    entry_at,
    find_shortcut,
    is_free,
    overlaps_in_part,
    run,
    shortcut_at,
    try_prepared,
)
from hpccoll.engine.compiled.machine import accessor, address_of, c_function, compiled, copy, load
from hpccoll.engine.doorway_layout import PREPARED, RAISED, Doorway, Visit

VISIT_BYTES = ctypes.sizeof(Visit)

doorway_at = accessor(Doorway)
visit_at = accessor(Visit)
call_python = c_function("PyObject_CallNoArgs")
drop_reference = c_function("Py_DecRef")
ensure_gil = c_function("PyGILState_Ensure")
restore_gil = c_function("PyGILState_Release")


@compiled
def try_visit(doorway: Doorway, visit: Visit) -> int:
    entry = entry_at(doorway.entry)
    if visit.collective == PREPARED:
        if doorway.prepared == 0:
            return DECLINED
        return try_prepared(entry, doorway.prepared, doorway.x, doorway.out)
    if not is_free(entry):
        return DECLINED
    names = doorway.names
    collective = load(names, visit.collective)
    op = load(names, visit.op)
    algorithm = load(names, visit.algorithm)
    dtype = load(names, visit.dtype)
    found = find_shortcut(entry, collective, op, visit.root, algorithm, dtype, visit.elements)
    if found == 0:
        return DECLINED
    shortcut = shortcut_at(found)
    program = program_at(shortcut.program)
    units = visit.elements * shortcut.units_per_element
    is_overlap = overlaps_in_part(visit.source, visit.target, units * program.itemsize)
    if is_overlap or (program.writes_output and not visit.is_writable):
        return DECLINED
    return run(entry, shortcut.program, visit.source, visit.target, units)


def pass_through(doorway_address: int, visit_address: int) -> int:
    """Make the call, and return DONE or RAISED."""
    doorway = doorway_at(doorway_address)
    gil = ensure_gil()
    status = try_visit(doorway, visit_at(visit_address))
    if status != DONE:
        doorway.status = status
        copy(address_of(doorway.visit), visit_address, VISIT_BYTES)
        result = call_python(doorway.fallback)
        status = RAISED if result == 0 else DONE
        drop_reference(result)
    restore_gil(gil)
    return status
