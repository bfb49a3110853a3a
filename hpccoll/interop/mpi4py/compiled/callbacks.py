"""Python objects in compiled code, which must hold the GIL.

A function that takes an object as an operand uses up one reference to it, and one that returns an
object gives a new reference. `RAISED` stands for an exception, and is handed on as NaN would be.

Calls into Python from the middle of a collective, without letting a signal's handler run.

Under mpi4py a handler runs only once the call is over. A signal that has come while compiled code
was waiting cannot be deferred any more: its handler would run at the main thread's next bytecode.
So that thread runs none, and sleeps while another makes the call.
"""

from hpccoll.native.entry_layout import C_INT_MASK
from hpccoll.native.intrinsics import c_function, compiled, load, store, two_stack_words
from hpccoll.runtime.compiled.entry import acquire_gil, array_at, release_gil

RAISED = 0  # CPython's NULL
NO_KEYWORDS = 0

add_reference = c_function("Py_IncRef")
drop = c_function("Py_DecRef")
call_with_one = c_function("PyObject_CallOneArg")
call_with_many = c_function("PyObject_Vectorcall")

NO_THREAD = 0  # in place of a thread's function
DEFAULT_ATTRIBUTES = 0
FUNCTION, OPERANDS, RESULT, ERROR = range(4)  # the items of a task

call_with_tuple = c_function("PyObject_CallObject")
list_item = c_function("PyList_GetItem")
new_list = c_function("PyList_New")
new_tuple = c_function("PyTuple_New")
set_list_item = c_function("PyList_SetItem")
set_tuple_item = c_function("PyTuple_SetItem")
list_size = c_function("PyList_Size")
raise_error = c_function("PyErr_SetObject")
start_thread = c_function("pthread_create")
join_thread = c_function("pthread_join")


@compiled
def hold(borrowed: int) -> int:
    add_reference(borrowed)
    return borrowed


@compiled
def apply(function: int, operand: int) -> int:
    if operand == RAISED:
        return RAISED
    result = call_with_one(function, operand)
    drop(operand)
    return result


@compiled
def apply_to_pair(function: int, left: int, right: int) -> int:
    result = RAISED
    if left != RAISED and right != RAISED:
        operands = two_stack_words()
        store(operands, 0, left)
        store(operands, 1, right)
        result = call_with_many(function, operands, 2, NO_KEYWORDS)
    drop(left)
    drop(right)
    return result


@compiled
def has_succeeded(result: int) -> bool:
    drop(result)
    return result != RAISED


@compiled
def keep_if(is_well: bool, kept: int) -> int:
    """Return `kept`, unless the step that it was kept through has raised."""
    if is_well:
        return kept
    drop(kept)
    return RAISED


@compiled
def single(operand: int) -> int:
    if operand == RAISED:
        return RAISED
    operands = new_tuple(1)
    set_tuple_item(operands, 0, operand)
    return operands


@compiled
def pair(left: int, right: int) -> int:
    operands = new_tuple(2)
    set_tuple_item(operands, 0, left)
    set_tuple_item(operands, 1, right)
    return operands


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
