"""One rank's end of a group: its engine, links and queues, and whether it can still be used."""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from mpi4py import MPI

from hpccoll.bootstrap.ending import shutdown
from hpccoll.bootstrap.finalize import Finalization
from hpccoll.config import CollectiveConfig
from hpccoll.diagnostics import fingerprints
from hpccoll.diagnostics.out_of_band import OutOfBandChannel, PeerTable, Purpose, is_from_peer
from hpccoll.diagnostics.trace import start_trace
from hpccoll.diagnostics.watchdog import Watchdog, warn
from hpccoll.errors import GroupBrokenError
from hpccoll.native import signals
from hpccoll.native.layout import RESUME, TIME_SLICE_NANOSECONDS, State, Status
from hpccoll.runtime import scheduler
from hpccoll.runtime.gpu import GroupGpu
from hpccoll.runtime.host import HostCall, HostEngine, failure
from hpccoll.runtime.messages import PointToPoint
from hpccoll.runtime.program_cache import ProgramCache
from hpccoll.runtime.queues import COLLECTIVES, Queues, broken_by
from hpccoll.runtime.scheduler import Failed, Job, Steps, only
from hpccoll.runtime.work import Work
from hpccoll.transport.links import connect
from hpccoll.transport.shm.node import Node


class Endpoint:
    def __init__(
        self,
        comm: MPI.Intracomm,
        config: CollectiveConfig,
        node: Node,
        peer_table: PeerTable,
        trace_identity: int,
    ) -> None:
        """Set up on `comm`, which it then owns. Collective."""
        self.comm = comm
        self.is_closed = False
        self._is_abandoned = False  # so it closes by itself, once its unfinished work has ended
        self.is_chained_on = False  # so unfinished work may need it even while its queues are empty
        self.release_requests: Callable[[], None] = lambda: None  # those that `post` has pooled
        self._pid = os.getpid()
        self._in_flight: list[Any] = []  # whatever peers or MPI may still read or write
        self._broken_by: BaseException | None = None

        boxes, self.links = connect(comm, node, config)
        self.host = HostEngine(comm, node, boxes, start_trace(comm, trace_identity))
        self.program_cache = ProgramCache(self.host.address, self._in_flight)
        self.point_to_point = PointToPoint(comm, self.host, self.links)
        self.gpu = GroupGpu(self.host, self.links, node.ranks)
        self.out_of_band = OutOfBandChannel(comm, peer_table, self.host.recent_calls)
        self._watchdog = Watchdog(self.out_of_band, config, self._has_sent_in)
        self.queues = Queues(
            self._watchdog,
            self.program_cache.entry,
            config.progress_thread,
            self.point_to_point.queue_with_arrival,
            self._record_refusal,
            self._break,
        )
        scheduler.process.is_exclusive = not scheduler.allows_threads()
        shutdown.track(self)

    def check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise GroupBrokenError("a group cannot be used in a forked child of its process")
        self.queues.take_posted()
        if self._broken_by is not None:
            raise self.queues.to_report(broken_by(self._broken_by))
        if self.is_closed:
            raise ValueError("the group is closed")
        has_other_waiter = self.queues.waiting_thread not in (None, threading.get_ident())
        is_in_use = has_other_waiter or self.queues.is_interrupted
        # A chain's next call is made by whoever finds it ready, on behalf of the waiter.
        if (is_in_use and not scheduler.is_chaining()) or self._is_in_compiled_entry():
            raise self.in_use_error()
        scheduler.check_thread()

    def in_use_error(self) -> GroupBrokenError:
        return GroupBrokenError(
            f"the group is still in call {self.host.state.fingerprint.number}: "
            "a signal's handler has interrupted it, or another thread is using the group"
        )

    def _has_sent_in(self, peer: int, number: int) -> bool:
        return self.host.fifos is not None and self.host.fifos.has_sent_in(peer, number)

    def _is_in_compiled_entry(self) -> bool:
        entry = self.program_cache.entry
        return bool(entry.is_posting or entry.polling_thread) or self._has_unqueued_call()

    def _has_unqueued_call(self) -> bool:
        """An accelerated communicator begins its calls without a request."""
        entry = self.program_cache.entry
        has_requests = entry.is_queueing or entry.posted_count or entry.is_handing_over
        return not has_requests and self.host.state.state == State.RUNNING

    @signals.deferred
    def run(self, job: Job, queue: Hashable = COLLECTIVES) -> Any:
        return self.queues.wait(self.queues.add(job, queue))

    @signals.deferred
    def run_together(self, *jobs: tuple[Job, Hashable]) -> Any:
        """Run jobs, each on its queue. The first gives the result."""
        return Work(self.queues, [self.queues.add(job, queue) for job, queue in jobs]).wait()

    @signals.deferred
    def start(self, *jobs: tuple[Job, Hashable]) -> Work:
        """Like `run_together`, without waiting."""
        requests = [self.queues.add(job, queue) for job, queue in jobs]
        self.queues.get_going(requests)
        return Work(self.queues, requests)

    @contextlib.contextmanager
    def refusing_on_error(self) -> Iterator[None]:
        """Surround the preparation of a collective, during which nothing is sent.

        A refused call still takes its number, in its turn, so peers that made it see a mismatch.
        """

        self.check_usable()
        try:
            yield
        except BaseException:
            self.refuse()
            raise

    def refuse(self) -> None:
        def record() -> Job:
            self._record_refusal()
            yield from ()

        self.start((record(), COLLECTIVES))

    def sign(self, purpose: tuple[int, ...]) -> None:
        """Mix `purpose` into the digest that the next collective carries, in its turn."""

        def mix() -> Job:
            fingerprint = self.host.state.fingerprint
            fingerprint.digest = hash((fingerprint.digest, *purpose))  # alike in every process
            yield from ()

        self.check_usable()
        if self.program_cache.entry.is_queueing:
            self.start((mix(), COLLECTIVES))
        else:
            next(mix(), None)

    def finish(self, status: int) -> None:
        """Complete a call that the compiled entry has begun, and left with `status`."""
        if self._broken_by is not None:
            raise broken_by(self._broken_by)
        self.run(self._rest_of_call(status))

    def _rest_of_call(self, status: int) -> Job:
        if status not in (Status.DONE, Status.WAITING):
            yield Failed(failure(self.host, status))
        elif self.host.state.state != State.IDLE:  # see `advance_interrupted_call`
            yield HostCall(self.host)
        self._in_flight.clear()

    def advance_interrupted_call(self) -> None:
        """A signal's handler can run before a call that the compiled entry has begun is queued.

        If the handler then waits in another group, its peers may first need that call to end.
        """
        if not (self._in_flight and self.queues.turn.acquire(blocking=False)):
            return
        try:
            if self._has_unqueued_call():
                status = self.host.run(RESUME, 0, 0, 0, TIME_SLICE_NANOSECONDS)
                if status not in (Status.DONE, Status.WAITING):
                    self.queues.fail(failure(self.host, status), is_reported=False)
        finally:
            self.queues.turn.release()

    @signals.deferred
    def close(self) -> None:
        if self.is_closed or self._is_abandoned or os.getpid() != self._pid:
            return
        self.queues.take_posted()
        if self.queues.waiting_thread is not None or self._is_in_compiled_entry():
            self._fail_current_call()  # this is a signal's handler, or another thread
        self.queues.wait_for_all()
        if finalization := self._begin_finalization(is_abandoned=False):
            self.run(only(finalization))
            self.host.end_elsewhere()  # only now, so that a trace covers the wait
            self._end_finalization(finalization)
        if self._broken_by is not None and not self.queues.has_reported_failure:
            raise self.queues.to_report(self._broken_by)

    @signals.deferred
    def abandon(self, exception: str | None = None, speaks_for_exit: bool = False) -> None:
        """Close without waiting. Safe in a finalizer, which runs when each rank pleases."""
        if self.is_closed or os.getpid() != self._pid or MPI.Is_finalized():
            return
        self._is_abandoned = True
        self.queues.take_posted()
        has_raised = exception is not None
        self.out_of_band.exception = exception or self.out_of_band.exception
        if has_raised and self.queues.has_messages():  # their other ends may never come
            error = GroupBrokenError(f"its messages unfinished, after {exception}")
            self.queues.fail(error, is_reported=True)
        if not self.queues.is_idle():
            self.queues.when_idle = lambda: self.abandon(exception, speaks_for_exit)
        elif finalization := self._begin_finalization(is_abandoned=True):
            self.host.end_elsewhere()
            if has_raised:  # this rank may not be there to be asked for its calls
                self.out_of_band.tell(Purpose.ANSWER, self.out_of_band.peer_table.peers)
            self._end_finalization(finalization, has_raised, speaks_for_exit)
        elif self._broken_by is not None and not self.queues.has_reported_failure:
            self._report_unraised(self._broken_by, has_raised)

    def forget(self) -> None:
        """Stop the compiled entry in a forked child, which shares its parent's FIFOs."""
        self.host.state.state = State.RETIRED

    def _record_refusal(self) -> None:
        self.host.record(fingerprints.encode(fingerprints.REFUSED))

    def _begin_finalization(self, is_abandoned: bool) -> Finalization | None:
        if self._is_in_compiled_entry():
            self._fail_current_call()
        self.is_closed = True
        self.out_of_band.retire()
        is_healthy = self._broken_by is None and not MPI.Is_finalized()
        if is_healthy:
            self.host.begin_elsewhere(
                fingerprints.encode("close"), nbytes=0, detail=0, traced_bytes=0
            )
            self.program_cache.clear()
            self.release_requests()
            self.host.release_scratch()
            self.gpu.close()
        self.host.state.state = State.RETIRED
        digest = self.host.state.fingerprint.digest
        if not is_healthy:
            return None
        return Finalization(self.comm, self.out_of_band, self.point_to_point, digest, is_abandoned)

    def _end_finalization(
        self, finalization: Finalization, has_raised: bool = False, speaks_for_exit: bool = False
    ) -> None:
        def report(error: BaseException) -> None:
            self._break(error, [finalization])
            self._report_unraised(error, has_raised)

        def steps() -> Steps:
            yield from finalization.free(report, self._watchdog if speaks_for_exit else None)
            if self._broken_by is None:
                self.gpu.release()

        self.host.fifos = None
        shutdown.finish_later(steps())

    def _report_unraised(self, error: BaseException, has_raised: bool) -> None:
        """No call is left to raise `error`, so unless another rank has it, the exit must tell."""
        if is_from_peer(error):
            return
        warn(f"rank {self.host.rank} has left a group, but {type(error).__name__}: {error}")
        shutdown.has_unraised_failure |= not has_raised

    def _fail_current_call(self) -> None:
        error = GroupBrokenError("the group was closed in the middle of a call")
        self.queues.fail(error, is_reported=True)

    def _break(self, error: BaseException, remains: list[Any]) -> None:
        self.host.state.state = State.RETIRED
        self.program_cache.entry.is_broken = True  # whatever a running call does to `state`
        self._in_flight += remains
        if self._broken_by is not None:
            return
        self._broken_by = error
        shutdown.keep_broken(self, is_from_peer(error))
        if self.host.fifos is not None:
            self.host.fifos.withdraw_references()
            self.point_to_point.withdraw_arrays()
        self.out_of_band.announce(error)
