"""Starts MPI for an application, and makes one rank's failure the whole job's."""

import contextlib
import io
import os
import socket
import sys
import time
from functools import cache
from types import TracebackType

from mpi4py import MPI

from hpccoll.engine import exit_status, shutdown, side_channel
from hpccoll.errors import LaunchError
from hpccoll.group import forks, launchers

# The rank that raised an error first gets this long to end the job, before the rest repeat it.
ECHO_SECONDS = 1.0


def start() -> MPI.Intracomm:
    if not MPI.Is_initialized():
        MPI.Init_thread()
        shutdown.must_finalize = True
    if MPI.Is_finalized():
        raise LaunchError("MPI has been finalised, and cannot be started again")
    if MPI.COMM_WORLD.size == 1:
        launchers.check_lone_process()
    else:
        _take_charge_of_failures()
    forks.protect_parent()
    return MPI.COMM_WORLD


@cache
def _take_charge_of_failures() -> None:
    print_exception = sys.excepthook
    pid = os.getpid()

    def abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != pid or MPI.Is_finalized():
            print_exception(kind, error, trace)
            return
        # Collected first, since launchers interleave the ranks' writes.
        text = io.StringIO()
        try:
            if side_channel.is_relayed(error):
                shutdown.flush_output()
                time.sleep(ECHO_SECONDS)
            rank, host = MPI.COMM_WORLD.rank, socket.gethostname()
            text.write(f"hpccoll: rank {rank} failed on {host}, so the job is ending\n")
            with contextlib.redirect_stderr(text):
                print_exception(kind, error, trace)
        finally:
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stderr.write(text.getvalue())
            shutdown.end_job(exit_status.FAILURE)

    sys.excepthook = abort
    shutdown.owns_job = True
    exit_status.observe()
