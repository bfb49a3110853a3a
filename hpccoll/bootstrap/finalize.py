"""Takes a group down, with nonblocking calls only.

A rank that leaves its group to the garbage collector cannot wait there, yet its peers may be
waiting in `close()`. It starts the same steps, and MPI carries them on.
"""

import math
import time
from collections.abc import Callable

import numpy as np
from mpi4py import MPI

from hpccoll.bootstrap.ending import shutdown
from hpccoll.diagnostics.out_of_band import EXITING, OutOfBandChannel, Purpose
from hpccoll.diagnostics.watchdog import WaitTimer, Watchdog, warn
from hpccoll.errors import HpccollError, MismatchError
from hpccoll.native.mpi import poll
from hpccoll.runtime.messages import PointToPoint
from hpccoll.runtime.scheduler import Operation, Steps

DIAGNOSIS_SECONDS = 2.0
# When all ranks are in close(), the last step takes microseconds and is worth waiting for.
LAST_STEP_SECONDS = 1.0


class Finalization(Operation):
    """Waits for all ranks and checks that they made the same calls."""

    def __init__(
        self,
        comm: MPI.Intracomm,
        channel: OutOfBandChannel,
        context: PointToPoint,
        digest: int,
        is_abandoned: bool,
    ) -> None:
        self._comm = comm
        self._channel = channel
        self._point_to_point = context
        # The maximum of the complements gives the minimum.
        self._maxima = np.array([digest, ~digest, is_abandoned], np.int64)
        self._diagnosis_deadline = math.inf
        self._request: MPI.Request | None = None

    def advance(self, time_slice: float) -> bool:
        if not poll(self._have_all_arrived, time_slice):
            return False
        if not self._digests_differ():
            return True
        if time.monotonic() > self._diagnosis_deadline:
            raise _unexplained_mismatch()
        self._look_for_mismatch()
        return False

    def awaited(self) -> set[int]:
        """Around the ring of neighbours, questions reach every rank."""
        rank, size = self._comm.rank, self._comm.size
        return {(rank - 1) % size, (rank + 1) % size} - {rank}

    def free(
        self, on_failure: Callable[[HpccollError], None], exit_watchdog: Watchdog | None
    ) -> Steps:
        """Yield until the communicator is freed. A message left in it would reach a later group."""
        try:
            yield from self._await_peers(exit_watchdog)
            while self._digests_differ() and time.monotonic() < self._diagnosis_deadline:
                self._look_for_mismatch()
                yield
            if self._digests_differ():
                raise _unexplained_mismatch()
        except HpccollError as error:
            on_failure(error)
            return
        messages_sent, messages_taken = self._point_to_point.tallies()
        sent = np.column_stack([self._channel.sent + self._point_to_point.sent, messages_sent])
        totals = np.zeros(sent.shape[1], np.int64)
        yield from self._until(self._comm.Ireduce_scatter_block(sent, totals).Test)
        expected, messages_expected = totals.tolist()
        if messages_taken != messages_expected:
            warn(
                f"rank {self._comm.rank} has left a group without receiving all that was sent to it"
            )

        def is_drained() -> bool:
            self._channel.discard_messages()
            received = self._channel.received + self._point_to_point.context.received
            return received == expected and self._channel.has_sent_all()

        yield from self._until(is_drained)
        self._comm.Free()

    def _await_peers(self, exit_watchdog: Watchdog | None) -> Steps:
        """A peer may be waiting in a call instead, or for this process in one of MPI's."""
        self.label = EXITING
        timer, has_told = WaitTimer(self), False
        while not self._have_all_arrived():
            if shutdown.is_leaving_early and not has_told:  # and will answer no more questions
                self._channel.tell(Purpose.ANSWER, self._channel.peer_table.peers)
                has_told = True
            if exit_watchdog is None:
                self._channel.read()
            elif timer.is_due(is_waited_for=True):
                exit_watchdog.look(timer)
            yield

    def _until(self, is_done: Callable[[], bool]) -> Steps:
        *_, some_rank_abandoned = self._maxima
        if not some_rank_abandoned:
            poll(is_done, LAST_STEP_SECONDS)
        while not is_done():
            yield

    def _have_all_arrived(self) -> bool:
        if self._request is None:
            self._request = self._comm.Iallreduce(MPI.IN_PLACE, self._maxima, MPI.MAX)
        has_completed = self._request.Test()
        if has_completed:
            deadline = time.monotonic() + DIAGNOSIS_SECONDS
            self._diagnosis_deadline = min(self._diagnosis_deadline, deadline)
        return has_completed

    def _digests_differ(self) -> bool:
        highest, complement_of_lowest, _ = self._maxima
        return bool(highest != ~complement_of_lowest)

    def _look_for_mismatch(self) -> None:
        """Some pair of neighbours must differ, and can say in which call."""
        self._channel.ask(self.awaited())
        self._channel.read()


def _unexplained_mismatch() -> MismatchError:
    return MismatchError("the ranks did not all make the same calls before closing the group")
