"""What follows the program: the report, and the end of the job if this rank has failed."""

import contextlib
import functools
import os
import sys
import time
from typing import Any

MPI_MODULE = "mpi4py.MPI"
# Often all ranks exit with a failure, and only one says why. It gets this long to do so.
LAST_WORDS_SECONDS = 1.0


class Ending:
    def __init__(self, with_report: bool) -> None:
        self._with_report = with_report
        self._pid = os.getpid()
        self._mpi: Any = None
        self._rank: int | None = None
        self._failure: BaseException | None = None

    def watch(self, mpi: Any) -> None:
        """Call it when the program has imported MPI, which may not have been started yet."""
        self._mpi = mpi
        if not self._with_report:
            return
        from hpccoll.interop import tally

        tally.enable()
        self._note_rank()
        finalize = mpi.Finalize

        @functools.wraps(finalize)
        def finalize_knowing_rank() -> None:
            self._note_rank()
            finalize()

        mpi.Finalize = finalize_knowing_rank

    def note(self, error: BaseException) -> None:
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            self._failure = error

    def finish(self) -> None:
        if os.getpid() != self._pid:  # a forked child speaks neither for the rank nor for the job
            return
        self._note_rank()
        if self._with_report and self._rank in (0, None):
            _say(self._report())
        if self._failure is not None and self._mpi_is_running() and self._mpi.COMM_WORLD.size > 1:
            self._end_job(self._failure)

    def _report(self) -> list[str]:
        if self._mpi is None:
            return [f"hpccoll: the program did not import {MPI_MODULE}"]
        from hpccoll.interop import tally

        lines = tally.lines() or ["none"]
        heading = "hpccoll: rank 0's calls of the kinds that can be taken over"
        return [heading, *(f"  {line}" for line in lines)]

    def _end_job(self, failure: BaseException) -> None:
        """mpi4py aborts in place of finalizing, once Python has closed the program's files."""
        from mpi4py.run import set_abort_status

        set_abort_status(failure)
        _say([f"hpccoll: rank {self._rank} failed, so the job is ending"])
        time.sleep(LAST_WORDS_SECONDS)

    def _mpi_is_running(self) -> bool:
        return self._mpi is not None and self._mpi.Is_initialized() and not self._mpi.Is_finalized()

    def _note_rank(self) -> None:
        if self._mpi_is_running():
            self._rank = self._mpi.COMM_WORLD.rank


def _say(lines: list[str]) -> None:
    """In one write, since launchers interleave the ranks'. The program may have closed a stream."""
    for stream, text in ((sys.stdout, ""), (sys.stderr, "".join(f"{line}\n" for line in lines))):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.write(text)
            stream.flush()
