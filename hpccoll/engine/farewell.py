"""Takes a group down, with nonblocking calls only.

A rank that leaves its group to the garbage collector cannot wait there, yet its peers may be
waiting in `close()`. It starts the same steps, and MPI carries them on.
"""

import time
from collections.abc import Callable, Iterator

import numpy as np
from mpi4py import MPI

from hpccoll.engine.polling import poll
from hpccoll.engine.watch import Watch
from hpccoll.errors import MismatchError

DIAGNOSIS_SECONDS = 2.0
DIAGNOSIS_POLL_SECONDS = 0.01
# When all ranks are in close(), the last step takes microseconds and is worth waiting for.
LAST_STEP_SECONDS = 1.0


class Farewell:
    """As an `Operation`, waits for all ranks and checks that they made the same calls."""

    def __init__(self, comm: MPI.Intracomm, watch: Watch, digest: int, is_abandoned: bool) -> None:
        self._comm = comm
        self._watch = watch
        # The maximum of the complements gives the minimum.
        self._maxima = np.array([digest, ~digest, is_abandoned], np.int64)
        self._request: MPI.Request | None = None

    def advance(self) -> bool:
        if not poll(self._have_all_arrived):
            return False
        highest, complement_of_lowest, _ = self._maxima
        if highest != ~complement_of_lowest:
            self._diagnose()
        return True

    def progress(self) -> int:
        return 0

    def awaited(self) -> set[int]:
        """Around the ring of neighbours, questions reach every rank."""
        rank, size = self._comm.rank, self._comm.size
        return {(rank - 1) % size, (rank + 1) % size} - {rank}

    def free(self, comms: list[MPI.Intracomm]) -> Iterator[None]:
        """Yield until `comms` are freed. A message left behind would reach a later group."""
        yield from self._until(self._have_all_arrived)
        sent = np.array([self._watch.sent[peer] for peer in range(self._comm.size)], np.int64)
        expected = np.zeros(1, np.int64)
        yield from self._until(self._comm.Ireduce_scatter_block(sent, expected).Test)

        def is_drained() -> bool:
            self._watch.discard_messages()
            return self._watch.received == expected.item() and self._watch.has_sent_all()

        yield from self._until(is_drained)
        for comm in comms:
            comm.free()

    def _until(self, is_done: Callable[[], bool]) -> Iterator[None]:
        *_, some_rank_abandoned = self._maxima
        if not some_rank_abandoned:
            poll(is_done, LAST_STEP_SECONDS)
        while not is_done():
            yield

    def _have_all_arrived(self) -> bool:
        if self._request is None:
            self._request = self._comm.Iallreduce(MPI.IN_PLACE, self._maxima, MPI.MAX)
        return self._request.Test()

    def _diagnose(self) -> None:
        deadline = time.monotonic() + DIAGNOSIS_SECONDS
        while time.monotonic() < deadline:
            self._watch.ask(self.awaited())
            self._watch.read_messages(set())
            time.sleep(DIAGNOSIS_POLL_SECONDS)
        raise MismatchError("the ranks did not all make the same calls before closing the group")
