"""Keeps mpi4py from finalizing MPI in a forked child, over its parent's connections.

That cannot be turned off once mpi4py is imported, so the child leaves first, by `os._exit` as the
children of multiprocessing do.
"""

import atexit
import contextlib
import os
import sys
from functools import cache
from typing import NoReturn

from mpi4py import MPI


@cache
def protect_parent() -> None:
    os.register_at_fork(after_in_child=_leave_before_finalize)


def _leave_before_finalize() -> None:
    if MPI.Is_finalized():
        return
    status = 0
    python_exit = sys.exit

    # Exit handlers are not told the status.
    def remember_status(code: str | int | None = None, /) -> NoReturn:
        nonlocal status
        status = code if isinstance(code, int) else int(code is not None)
        python_exit(code)

    def leave() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        has_uncaught_exception = hasattr(sys, "last_value")
        os._exit(status or int(has_uncaught_exception))

    sys.exit = remember_status
    atexit.register(leave)
