"""The time allowed, on a clock that all ranks read alike, so that they stop together."""

import time

from mpi4py import MPI


class BudgetSpentError(Exception):
    pass


class Budget:
    def __init__(self, comm: MPI.Intracomm, seconds: float) -> None:
        comm.Barrier()
        self._comm = comm
        self._end = time.monotonic() + seconds

    def left(self) -> float:
        """Collective. Return the seconds left, or raise if there are none."""
        seconds: float = self._comm.bcast(self._end - time.monotonic())
        if seconds <= 0:
            raise BudgetSpentError
        return seconds
