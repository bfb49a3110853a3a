"""Python objects in compiled code, which must hold the GIL.

A function that takes an object as an operand uses up one reference to it, and one that returns an
object gives a new reference. `RAISED` stands for an exception, and is handed on as NaN would be.
"""

from hpccoll.native.intrinsics import c_function, compiled, store, two_stack_words

RAISED = 0  # CPython's NULL
NO_KEYWORDS = 0

add_reference = c_function("Py_IncRef")
drop = c_function("Py_DecRef")
call_with_one = c_function("PyObject_CallOneArg")
call_with_many = c_function("PyObject_Vectorcall")
call_method = c_function("PyObject_VectorcallMethod")
call_with_tuple = c_function("PyObject_CallObject")
new_list = c_function("PyList_New")
new_tuple = c_function("PyTuple_New")
set_list_item = c_function("PyList_SetItem")
set_tuple_item = c_function("PyTuple_SetItem")
tuple_item = c_function("PyTuple_GetItem")
tuple_size = c_function("PyTuple_Size")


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
def result_of_method(owner: int, name: int) -> int:
    operands = two_stack_words()
    store(operands, 0, owner)
    return call_method(name, operands, 1, NO_KEYWORDS)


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
