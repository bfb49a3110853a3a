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
    "interop/mpi4py/layout.py",
    "[a-z]*/compiled*",
    "[a-z]*/[a-z]*/compiled*",
)
SOURCES = tuple(path for pattern in _PATTERNS for path in sorted(_ROOT.glob(pattern)))
BUILD = "hpccoll.native.intrinsics:build"

METH_FASTCALL = 0x80


# Each is a module, named from below `hpccoll`, and a function. Only the compile server imports it.
LOOP = "runtime.compiled.loop", "run"
POST = "runtime.compiled.post", "enter"
ELEMENTS = "runtime.compiled.elements", "take_stage"
BLOCKS = "runtime.compiled.blocks", "take_stage"
BUCKETS = "runtime.compiled.buckets", "take_stage"
MESSAGES = "runtime.compiled.messages", "take_stage"
NEIGHBOURS = "runtime.compiled.neighbours", "advance"
TRANSFERS = "transport.compiled_messages", "advance"
GPU = "transport.compiled_gpu", "execute"
MPI4PY_BUFFERS = "interop.mpi4py.compiled.blocks", "take_over"
MPI4PY_OBJECTS = "interop.mpi4py.compiled.objects", "exchange"
NUMBERS = "runtime.compiled.numbers"  # which has a function for each op

# The slowest to compile come first.
FOR_A_GROUP = (ELEMENTS, LOOP, POST)
FOR_MPI4PY = (MPI4PY_BUFFERS, LOOP, MPI4PY_OBJECTS)
FOR_THE_HOST = (*FOR_MPI4PY, *FOR_A_GROUP, BLOCKS, TRANSFERS, BUCKETS, MESSAGES, NEIGHBOURS)


def address_of(module: str, function: str, waits: bool = True) -> int:
    name = f"{module}.{function}"
    return native.load(name, SOURCES, BUILD, f"hpccoll.{module}", function, waits=waits)


def load_together(*functions: tuple[str, str]) -> None:
    """A node's ranks share the compiling: each first takes what no other has begun."""
    for waits in (False, True):
        for function in functions:
            address_of(*function, waits=waits)


def run_address() -> int:
    return address_of(*LOOP)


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
