"""Starts MPI for an application, and makes one rank's failure the whole job's."""

import contextlib
import io
import sys
from functools import cache
from types import TracebackType

from mpi4py import MPI

from hpccoll.bootstrap import launchers
from hpccoll.bootstrap.ending import job_end, shutdown
from hpccoll.config import CollectiveConfig
from hpccoll.errors import LaunchError


def start() -> MPI.Intracomm:
    if not MPI.Is_initialized():
        MPI.Init_thread()
        shutdown.must_finalize = True
    if MPI.Is_finalized():
        raise LaunchError("MPI has been finalised, and cannot be started again")
    if MPI.COMM_WORLD.size == 1:
        launchers.check_lone_process()
    else:
        job_end.take_charge()
        shutdown.watch_for_the_end()
        _wrap_excepthook()
    return MPI.COMM_WORLD


def connect(config: CollectiveConfig) -> None:
    """Collective. It has no timeout of its own, so call it when the ranks have just met."""
    if MPI.COMM_WORLD.size > 1:
        job_end.config = config
        job_end.connect()


@cache
def _wrap_excepthook() -> None:
    """The hook ends nothing: consoles call it too, and another may hold back what it prints."""
    print_exception = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        job_end.check_before_joining_threads()
        if print_exception is not sys.__excepthook__ or sys.stderr is None:
            print_exception(kind, error, trace)
            return
        # Collected first, since launchers interleave the ranks' writes.
        with contextlib.redirect_stderr(io.StringIO()) as text:
            print_exception(kind, error, trace)
        sys.stderr.write(text.getvalue())

    sys.excepthook = hook
