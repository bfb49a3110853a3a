"""The status that this process is leaving with, which Python does not tell exit handlers."""

import ctypes
import sys
import threading
from functools import cache
from typing import Any, NoReturn

FAILURE = 1

_requested = 0


class _Exit(SystemExit):
    """The interpreter reads `code` from outside any frame, and only if nothing has caught this."""

    def __getattribute__(self, name: str) -> Any:
        global _requested
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            _requested = value if isinstance(value, int) else int(value is not None)
        return value


@cache
def observe() -> None:
    """Wrap `sys.exit`. A bare `raise SystemExit`, or an earlier look-up of it, stays unseen."""
    python_exit = sys.exit

    def exit_observed(status: Any = None, /) -> NoReturn:
        if status in (None, 0) or threading.current_thread() is not threading.main_thread():
            python_exit(status)
        raise _Exit(status)

    sys.exit = exit_observed


def requested() -> int:
    return _requested or int(hasattr(sys, "last_value"))  # which an uncaught exception sets


def force_failure() -> None:
    """Change the status only after Python and MPI have finished, so that no output is lost."""
    libc = ctypes.CDLL(None)
    # glibc lets a handler call exit() again, and goes on with the remaining handlers.
    leave = libc.exit if hasattr(libc, "gnu_get_libc_version") else libc._exit
    libc["__cxa_atexit"](leave, ctypes.c_void_p(FAILURE), None)
