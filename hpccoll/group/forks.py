"""Keeps mpi4py from finalizing MPI in a forked child, over its parent's connections.

That cannot be turned off once mpi4py is imported, so the child leaves first, by `os._exit` as the
children of multiprocessing do.
"""

import atexit
import os
from functools import cache

from mpi4py import MPI

from hpccoll.engine import exit_status, shutdown


@cache
def protect_parent() -> None:
    os.register_at_fork(after_in_child=_leave_before_finalize)


def _leave_before_finalize() -> None:
    def leave() -> None:
        shutdown.flush_output()
        os._exit(exit_status.requested())

    if not MPI.Is_finalized():
        exit_status.observe()
        atexit.register(leave)
