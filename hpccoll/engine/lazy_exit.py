"""Has CPython 3.11's `sys.exit` make its exception at once, as later versions do.

3.11 makes one only for a handler, so an uncaught exit has no `code` to read. The builtin is changed
in place, because `sys.exit(main())` has looked it up before `main` calls `init`. This relies on the
layout of 3.11's objects, which is final.
"""

import ctypes
import gc
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType

from hpccoll.engine.cpython import MethodDefinition, new_builtin

IS_LAZY = sys.version_info < (3, 12)

_python = ctypes.pythonapi


class _PyCFunctionObject(ctypes.Structure):
    _fields_ = (
        ("header", ctypes.c_byte * object.__basicsize__),
        ("definition", ctypes.POINTER(MethodDefinition)),
        ("bound_to", ctypes.c_void_p),
    )


class _EagerExit(ModuleType):
    """Only a builtin that is bound to a module prints and pickles as a plain function."""

    def __init__(self, original: Callable[..., None]) -> None:
        super().__init__(sys.__name__)
        self._original = original

    def __call__(self, *status: object) -> None:
        try:
            self._original(*status)
        except SystemExit:  # a handler is all that it takes
            raise


def make_eager() -> None:
    # If a library has wrapped the builtin, it is still among those that are bound to `sys`.
    for candidate in [sys.exit] if _is_pythons_exit(sys.exit) else gc.get_referrers(sys):
        if _is_pythons_exit(candidate):
            _redirect(_PyCFunctionObject.from_address(id(candidate)))


def _is_pythons_exit(candidate: object) -> bool:
    if type(candidate) is not BuiltinFunctionType:
        return False
    return candidate.__self__ is sys and candidate.__name__ == "exit"


def _redirect(builtin: _PyCFunctionObject) -> None:
    eager = _EagerExit(new_builtin(builtin.definition.contents, sys))
    # A builtin passes its C function the object that it is bound to, and this one calls that.
    definition = MethodDefinition.from_buffer_copy(builtin.definition.contents)
    definition.function = ctypes.cast(_python._PyObject_FastCall, ctypes.c_void_p)
    for needed_by_builtin in (eager, definition):
        _python.Py_IncRef(ctypes.py_object(needed_by_builtin))
    # With no call between these two stores, no other thread can see only the first.
    builtin.definition, builtin.bound_to = ctypes.pointer(definition), id(eager)
