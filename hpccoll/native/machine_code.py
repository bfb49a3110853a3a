"""Loads the compiled functions, as C code or as CPython builtins."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpccoll_kernels import native

_ROOT = Path(__file__).parent.parent
# Compiled code is in files and folders named `compiled*`, and refers to nothing outside these.
_PATTERNS = (
    "native",
    "diagnostics/trace_format.py",
    "interop/*/layout.py",
    "[a-z]*/compiled*",
    "[a-z]*/[a-z]*/compiled*",
)
SOURCES = tuple(path for pattern in _PATTERNS for path in sorted(_ROOT.glob(pattern)))
BUILD = "hpccoll.native.intrinsics:build"

METH_FASTCALL = 0x80


def address_of(module: str, function: str) -> int:
    """`module` is named from below `hpccoll`. Only the compile server imports it."""
    return native.load(f"{module}.{function}", SOURCES, BUILD, f"hpccoll.{module}", function)


def run_address() -> int:
    return address_of("runtime.compiled.loop", "run")


def gpu_address() -> int:
    return address_of("transport.compiled_gpu", "execute")


def transfers_address() -> int:
    return address_of("transport.compiled_messages", "advance")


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
