"""CPython's builtin functions, made from C functions of our choosing."""

import ctypes
from collections.abc import Callable
from typing import Any

METH_FASTCALL = 0x80


class MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def new_builtin(definition: MethodDefinition, bound_to: object) -> Callable[..., Any]:
    """The caller must keep `definition` for as long as the builtin lives."""
    pointer, python_object = ctypes.c_void_p, ctypes.py_object
    prototype = ctypes.PYFUNCTYPE(python_object, pointer, python_object, pointer)
    create = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    builtin: Callable[..., Any] = create(ctypes.addressof(definition), bound_to, None)
    return builtin
