"""The status that this process is leaving with, which Python does not tell exit handlers.

The interpreter reads an uncaught SystemExit's `code` just before it runs them, and that read is
watched here. A trace function would slow the program, a wrapper of `sys.exit` misses earlier
look-ups and `raise SystemExit`, and C's `on_exit` runs only after the wait for the other ranks.
"""

import ctypes
import gc
import sys
from functools import cache

from hpccoll.engine import lazy_exit

FAILURE = 1

_requested: int | None = None  # until a SystemExit goes uncaught


@cache
def observe() -> None:
    """Put a property in front of `SystemExit.code`. Its values stay where they were."""
    [attributes] = gc.get_referents(vars(SystemExit))  # the dict behind the read-only view
    slot = attributes["code"]
    current_frame = sys._getframe  # a finalizer may read a code after the globals are cleared

    def read_code(error: SystemExit) -> object:
        global _requested
        code = slot.__get__(error)
        if current_frame().f_back is None:  # no code of the program is left to catch it
            _requested = code if isinstance(code, int) else int(code is not None)
        return code

    attributes["code"] = property(read_code, slot.__set__, slot.__delete__, slot.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if lazy_exit.IS_LAZY:
        lazy_exit.make_eager()


def has_crashed() -> bool:
    """An uncaught exception sets `last_value`. So do pytest and consoles, which then exit."""
    return hasattr(sys, "last_value") and _requested != 0


def requested() -> int:
    return _requested or int(has_crashed())


def force_failure() -> None:
    """Change the status only after Python and MPI have finished, so that no output is lost."""
    libc = ctypes.CDLL(None)
    # glibc lets a handler call exit() again, and goes on with the remaining handlers.
    leave = libc.exit if hasattr(libc, "gnu_get_libc_version") else libc._exit
    libc["__cxa_atexit"](leave, ctypes.c_void_p(FAILURE), None)
