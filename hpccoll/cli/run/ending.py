"""What follows the program: the report, and this rank's part in the end of the job."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from hpccoll.bootstrap import launchers

MPI_MODULE = "mpi4py.MPI"


class Ending:
    def __init__(self, with_report: bool) -> None:
        self._with_report = with_report
        self._pid = os.getpid()
        self._mpi: Any = None
        self._rank: int | None = None

    def watch(self, mpi: Any) -> None:
        """Call it when the program has imported MPI, which may not have been started yet."""
        from hpccoll.bootstrap.ending import job_end, shutdown
        from hpccoll.config.environment import config_from_environment
        from hpccoll.interop.mpi4py import tally

        self._mpi = mpi
        job_end.take_charge()
        # The accelerated calls have no deadlines by default, but the exit has.
        job_end.config = config_from_environment(with_layout=False)
        shutdown.watch_for_the_exit()  # a C library may start MPI, unseen
        if self._with_report:
            tally.enable()
        if mpi.Is_initialized():
            self._connect()
        else:
            mpi.Init = self._then_connect(mpi.Init)
            mpi.Init_thread = self._then_connect(mpi.Init_thread)

    def note(self, error: BaseException) -> None:
        if self._mpi is not None:
            from hpccoll.bootstrap.ending import job_end

            job_end.note(error)

    def finish(self) -> None:
        if os.getpid() != self._pid:  # a forked child speaks neither for the rank nor for the job
            return
        self._note_rank()
        if self._with_report and self._rank in (0, None):
            _say(self._report())

    def _then_connect(self, start_mpi: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(start_mpi)
        def start_and_connect(*args: Any, **kwargs: Any) -> Any:
            thread_level = start_mpi(*args, **kwargs)
            self._connect()
            return thread_level

        return start_and_connect

    def _connect(self) -> None:
        from hpccoll.bootstrap.ending import job_end, shutdown

        self._note_rank()
        if job_end.is_in_charge():
            shutdown.watch_for_the_end()
            job_end.connect()
        elif not self._mpi.Is_finalized() and self._mpi.COMM_WORLD.size == 1:
            launchers.check_lone_process()

    def _note_rank(self) -> None:
        if self._mpi is not None and self._mpi.Is_initialized() and not self._mpi.Is_finalized():
            self._rank = self._mpi.COMM_WORLD.rank

    def _report(self) -> list[str]:
        if self._mpi is None:
            return [f"hpccoll: the program did not import {MPI_MODULE}"]
        from hpccoll.interop.mpi4py import tally

        lines = tally.lines() or ["none"]
        heading = "hpccoll: rank 0's calls of the kinds that can be taken over"
        return [heading, *(f"  {line}" for line in lines)]


def _say(lines: list[str]) -> None:
    """In one write, since launchers interleave the ranks'. The program may have closed a stream."""
    for stream, text in ((sys.stdout, ""), (sys.stderr, "".join(f"{line}\n" for line in lines))):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.write(text)
            stream.flush()
