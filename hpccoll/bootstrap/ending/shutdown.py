"""What outlives a group: unfinished finalizations, broken groups' memory, forks and the exit."""

import atexit
import ctypes
import itertools
import math
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from functools import cache
from typing import Protocol

from mpi4py import MPI

from hpccoll.bootstrap.ending import finalizers, forks, job_end, program_end
from hpccoll.bootstrap.ending.job_end import ExitBarrier
from hpccoll.diagnostics import exit_state
from hpccoll.native import signals
from hpccoll.native.mpi import free_endless_request
from hpccoll.runtime import scheduler
from hpccoll.runtime.scheduler import Steps, has_finished

# These limit the wait for finalizations that may never finish. MPI_Finalize then does the waiting.
HASTY_EXIT_SECONDS = 1.0
FINALIZATION_SECONDS = 10.0
FINALIZE_SECONDS = 10  # the shortest limit on MPI_Finalize
LONGEST_ALARM_SECONDS = 2**31 - 1
SHORT_WAIT_SECONDS = 0.2  # ranks that exit together have met by then
NOTICE_SECONDS = 1.0  # before a rank that has failed says that it waits
POLL_SECONDS = 0.001
LONG_POLL_SECONDS = 0.02


class Tracked(Protocol):
    is_closed: bool
    is_chained_on: bool

    def abandon(self, exception: str | None = None, speaks_for_exit: bool = False) -> None: ...

    def advance_interrupted_call(self) -> None: ...

    def forget(self) -> None: ...


must_finalize = False  # set by whoever starts MPI behind mpi4py's back
has_unraised_failure = False
is_leaving_early = False  # without waiting for the other ranks

_pid = os.getpid()
_endpoints: weakref.WeakValueDictionary[int, Tracked] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()
_broken: list[object] = []  # MPI cannot take a message back, so their buffers are never freed
_broke_first = False  # then this rank speaks for the others
_unfinished: deque[Steps] = deque()
_in_finalizers: "_Exit | None" = None


def track(endpoint: Tracked) -> None:
    watch_for_the_end()
    _endpoints[next(_serial_numbers)] = endpoint


def keep_broken(remains: object, is_from_peer: bool = False) -> None:
    global _broke_first
    watch_for_the_end()
    _broke_first |= not is_from_peer
    _broken.append(remains)


def finish_later(steps: Steps) -> None:
    """Take `steps` as far as they go now, and further in long waits and as groups come and go."""
    _unfinished.append(steps)
    advance_if_allowed()


def advance_if_allowed() -> None:
    """A finalizer can run on any thread."""
    if scheduler.allows_threads() or MPI.Is_thread_main():
        advance_unfinished()


@signals.deferred
def advance_unfinished() -> bool:
    """Return whether all are finished. Taking each out while it runs makes this reentrant."""
    for _ in range(len(_unfinished)):
        try:
            steps = _unfinished.popleft()
        except IndexError:
            break
        if not has_finished(steps):
            _unfinished.append(steps)
    return not _unfinished


def advance_interrupted_calls() -> None:
    if signals.is_main_thread():
        for endpoint in list(_endpoints.values()):
            endpoint.advance_interrupted_call()


@cache
def watch_for_the_end() -> None:
    # MPI deletes the attributes of COMM_SELF first thing in an explicit MPI_Finalize.
    key = MPI.Comm.Create_keyval(delete_fn=_before_finalize)
    MPI.COMM_SELF.Set_attr(key, None)
    watch_for_the_exit()


@cache
def watch_for_the_exit() -> None:
    atexit.register(id, _AfterExitHandlers())


def _before_finalize(*_attribute: object) -> None:
    if _in_finalizers is not None:  # one of the program's calls MPI_Finalize
        _in_finalizers.finish_in_finalize()
    _wind_down(is_exiting=False)


class _MpiFinalizedError(Exception):
    """Unwinds a wait that was finished inside one of the program's finalizers."""


class _AfterExitHandlers:
    """Python drops the handlers' arguments once all have run. Any of them may still use a group."""

    def __del__(self) -> None:
        if os.getpid() == _pid and MPI.Is_initialized() and not MPI.Is_finalized():
            is_aborting = _wind_down(is_exiting=True)
            if must_finalize and not is_aborting and not MPI.Is_finalized():
                MPI.Finalize()


def _wind_down(is_exiting: bool) -> bool:
    """Leave every group, and wait for the other ranks. Return whether the job is to be aborted."""
    if exit_state.is_winding_down:
        return False
    exit_state.is_winding_down = True
    leaving = _Exit(is_exiting)
    with program_end.contained(is_ending_job=is_exiting and job_end.is_in_charge()):
        if not job_end.is_aborting:
            return _wait_for_others(leaving)
        try:
            scheduler.progress_thread.stop()
            job_end.finish_crash()
        finally:
            leaving.abort()
        return True


def _wait_for_others(leaving: "_Exit") -> bool:
    try:
        scheduler.progress_thread.stop()
        job_end.stop_exit_timer()
        return leaving.run()
    except _MpiFinalizedError:
        return False
    except BaseException as error:
        if not job_end.is_in_charge():
            raise
        traceback.print_exception(error)
        job_end.say(f"{job_end.describe(error)}, so the job is ending")
        job_end.abort(program_end.status_of(error))


class _Exit:
    """This rank's wait for the others, at the process's exit or in an explicit MPI_Finalize."""

    def __init__(self, is_exiting: bool) -> None:
        self._is_exiting = is_exiting
        self._is_in_charge = job_end.is_in_charge()
        self._failure = job_end.failure or program_end.uncaught_exception()
        if not is_exiting and program_end.status_of(sys.exception()):  # in a `finally` clause
            self._failure = sys.exception()
        self._started = time.monotonic()
        self._has_saved_files = self._has_given_notice = self._has_warned = False

    def run(self) -> bool:
        """Return whether the job is to be aborted. It can be called again to resume."""
        self._leave_groups()
        if job_end.barrier is None:
            # After an error, or where mpi4py is about to abort the job, peers may never come.
            is_hasty = self._failure is not None or "mpi4py.run" in sys.modules
            self._finish_finalizations(HASTY_EXIT_SECONDS if is_hasty else math.inf)
        elif self._meet(job_end.barrier):
            self._finish_finalizations(FINALIZATION_SECONDS)
        else:
            self.abort()
            return True
        status = program_end.FAILURE if has_unraised_failure else program_end.requested_status
        if self._is_in_charge and status and not self._failure:
            program_end.force_failure(status)
        if _broken or (self._is_in_charge and self._failure):
            self._limit_finalize()
        if self._has_raised() and not self._has_saved_files:
            self._save_files()  # the traceback keeps the program's objects past Python's collection
        if scheduler.process.threads_inside == 0:  # a daemon thread may be waiting still
            free_endless_request()
        return False

    def finish_in_finalize(self) -> None:
        if self.run():
            job_end.abort(program_end.status_of(self._failure) or program_end.FAILURE)

    def abort(self) -> None:
        status = program_end.status_of(self._failure) or program_end.FAILURE
        if self._is_exiting:
            job_end.abort_after_shutdown(status)
            return
        if self._has_raised() and not job_end.is_aborting:  # it has yet to leave the program
            traceback.print_exception(self._failure)
        job_end.abort(status)

    def _has_raised(self) -> bool:
        return self._failure is not None and not isinstance(self._failure, SystemExit)

    def _leave_groups(self) -> None:
        """Peers may be waiting in any of them, in a call or in `close()`."""
        still_open = [endpoint for endpoint in list(_endpoints.values()) if not endpoint.is_closed]
        has_raised = self._has_raised() and self._is_exiting
        exception = type(self._failure).__name__ if has_raised else None

        def abandon(endpoints: list[Tracked]) -> None:
            for endpoint in endpoints:
                endpoint.abandon(exception, speaks_for_exit=endpoint is still_open[0])

        if self._is_in_charge or not has_raised:
            abandon([endpoint for endpoint in still_open if not endpoint.is_chained_on])
            scheduler.finish_all(self._take_turn)
        abandon(still_open)

    def _meet(self, barrier: ExitBarrier) -> bool:
        """Return False if this rank has failed, and the others have not come within the timeout."""
        while not barrier.have_all_arrived():
            self._take_turn()
            waited = time.monotonic() - self._started
            trouble = self._trouble()
            if trouble and waited > job_end.timeout():
                job_end.say(f"{trouble} and has waited {waited:.1f} s, so the job is ending")
                return False
            if trouble and waited > NOTICE_SECONDS and not self._has_given_notice:
                self._has_given_notice = True
                limit = job_end.config.timeout
                bound = "" if limit is None else f", for up to {limit:g} s"
                job_end.say(f"{trouble}, and waits for the other ranks to finish{bound}")
            self._warn_if_due(barrier, waited)
            self._sleep()
        return True

    def _trouble(self) -> str:
        if self._failure is not None:
            return job_end.describe(self._failure)
        return "is finishing with a broken group" if _broke_first else ""

    def _warn_if_due(self, barrier: ExitBarrier, waited: float) -> None:
        """Of a run of ranks that are waiting, only the first speaks."""
        warn_after = job_end.config.warn_after
        if self._has_warned or warn_after is None or waited < max(warn_after, SHORT_WAIT_SECONDS):
            return
        self._has_warned = True
        has_group_warned = time.monotonic() < exit_state.exit_watched_at + NOTICE_SECONDS
        if not has_group_warned and not barrier.has_predecessor_arrived():
            job_end.say(
                f"has waited {waited:.1f} s for rank {barrier.predecessor} in its exit\n"
                "  this is harmless if the ranks that are still running have work to finish"
            )

    def _finish_finalizations(self, seconds: float) -> None:
        started = time.monotonic()
        while not advance_unfinished():
            self._take_turn()
            if time.monotonic() - started > (HASTY_EXIT_SECONDS if _broken else seconds):
                _leave_early()
                return
            self._sleep()

    def _take_turn(self) -> None:
        if self._is_long() and not self._has_saved_files:
            self._save_files()
        advance_unfinished()

    def _save_files(self) -> None:
        """Another rank's crash, or the scheduler, may kill this one while it waits."""
        global _in_finalizers
        self._has_saved_files = True
        if not self._is_exiting:
            finalizers.flush()
            return
        _in_finalizers = self
        try:
            job_end.run_finalizers(self._failure)
        finally:
            _in_finalizers = None
        if MPI.Is_finalized():
            raise _MpiFinalizedError

    def _is_long(self) -> bool:
        return time.monotonic() - self._started > SHORT_WAIT_SECONDS

    def _sleep(self) -> None:
        time.sleep(LONG_POLL_SECONDS if self._is_long() else POLL_SECONDS)

    def _limit_finalize(self) -> None:
        """Have the kernel end this process, and so the launcher the job, if MPI_Finalize hangs."""
        limit = job_end.timeout() if self._is_in_charge else exit_state.longest_timeout
        if not self._is_in_charge and job_end.is_crash(self._failure):
            limit = 0
        if limit > LONGEST_ALARM_SECONDS:
            return
        seconds = max(math.ceil(limit), FINALIZE_SECONDS)
        if _broke_first and job_end.barrier is None:
            job_end.say(
                "is finishing with a broken group; "
                f"the job will be ended if MPI_Finalize takes over {seconds} s"
            )
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)
        if not self._is_exiting:
            threading.Thread(target=_lift_limit_once_finalized, daemon=True).start()


def _leave_early() -> None:
    global is_leaving_early
    is_leaving_early = True
    advance_unfinished()
    _keep_for_ever(list(_unfinished))  # MPI may yet write to their buffers


def _keep_for_ever(remains: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(remains))


def _lift_limit_once_finalized() -> None:
    while not MPI.Is_finalized():
        time.sleep(POLL_SECONDS)
    signal.alarm(0)


def _after_fork() -> None:
    """The child must leave its parent's messages alone."""
    _keep_for_ever(list(_unfinished))
    _unfinished.clear()
    scheduler.forget_all()
    for endpoint in _endpoints.values():
        endpoint.forget()
    forks.detach_from_mpi()


_keep_for_ever(_unfinished)  # closed late in the exit, they would find their modules cleared
os.register_at_fork(after_in_child=_after_fork)
exit_state.chores += [advance_if_allowed, advance_interrupted_calls]
