"""Calls into Python from the middle of a collective, without letting a signal's handler run.

Under mpi4py a handler runs only once the call is over. A signal that has come while compiled code
was waiting cannot be deferred any more: its handler would run at the main thread's next bytecode.
So that thread runs none, and sleeps while another makes the call.
"""

from hpccoll.native.entry_layout import C_INT_MASK
from hpccoll.native.intrinsics import c_function, compiled, load, two_stack_words
from hpccoll.native.references import RAISED, call_with_tuple, drop, hold, new_list, set_list_item
from hpccoll.runtime.compiled.entry import acquire_gil, array_at, list_item, list_size, release_gil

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
