"""The thread's side of `engine/compiled/shielding.py`."""

import ctypes
from typing import Any

from mpi4py import MPI


def _run_task(task: list[Any]) -> None:
    """Add the result to a function and its operands. Or add None, and then the error."""
    function, operands = task
    try:
        task.append(function(*operands))
    except BaseException as error:
        task += [None, error]


_THREAD_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(_run_task)


def thread_function() -> int:
    """Return its address, or 0 if only the main thread may call MPI."""
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        return 0
    return ctypes.cast(_THREAD_FUNCTION, ctypes.c_void_p).value or 0
