"""What outlives a group: unfinished farewells, broken groups' memory, forks and the exit."""

import atexit
import contextlib
import ctypes
import itertools
import os
import signal
import sys
import threading
import time
import weakref
from collections import deque
from functools import cache
from typing import NoReturn, Protocol

from mpi4py import MPI

from hpccoll.engine import exit_status, scheduler
from hpccoll.engine.operation import Steps, has_finished

HASTY_EXIT_SECONDS = 1.0
FAILED_EXIT_SECONDS = 5.0  # that the other ranks get to reach their own exits
FINALIZE_SECONDS = 10
# An abort can overtake the output that the launcher has yet to forward.
OUTPUT_GRACE_SECONDS = 0.1
POLL_SECONDS = 0.001
EXIT_STATUSES = 256


class Tracked(Protocol):
    is_closed: bool

    def abandon(self, *, speaks_for_exit: bool) -> None: ...

    def forget(self) -> None: ...


must_finalize = False  # set by whoever starts MPI behind mpi4py's back
owns_job = False  # set by `init`: a library must not decide how its host program ends
has_unraised_failure = False
is_winding_down = False
is_leaving_early = False  # without waiting for the other ranks

_pid = os.getpid()
_endpoints: weakref.WeakValueDictionary[int, Tracked] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()
_broken: list[object] = []  # MPI cannot take a message back, so their buffers are never freed
_broke_first = False  # then this rank speaks for the others
_unfinished: deque[Steps] = deque()


def track(endpoint: Tracked) -> None:
    _watch_for_the_end()
    _endpoints[next(_serial_numbers)] = endpoint


def keep_broken(remains: object, is_relayed: bool = False) -> None:
    global _broke_first
    _watch_for_the_end()
    _broke_first |= not is_relayed
    _broken.append(remains)


def finish_later(steps: Steps) -> None:
    """Take `steps` as far as they go now, and further in long waits and as groups come and go."""
    _unfinished.append(steps)
    advance_if_allowed()


def advance_if_allowed() -> None:
    """A finalizer can run on any thread."""
    if scheduler.allows_threads() or MPI.Is_thread_main():
        advance_unfinished()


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


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def end_job(status: int) -> NoReturn:
    status = status % EXIT_STATUSES or exit_status.FAILURE
    flush_output()
    try:
        time.sleep(OUTPUT_GRACE_SECONDS)
    finally:
        MPI.COMM_WORLD.Abort(status)
        os._exit(status)


@cache
def _watch_for_the_end() -> None:
    # MPI deletes the attributes of COMM_SELF first thing in an explicit MPI_Finalize.
    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: _wind_down(is_exiting=False))
    MPI.COMM_SELF.Set_attr(key, None)
    atexit.register(id, _AfterExitHandlers())
    os.register_at_fork(after_in_child=_after_fork)


class _AfterExitHandlers:
    """Python drops the handlers' arguments once all have run. Any of them may still use a group."""

    def __del__(self) -> None:
        if os.getpid() == _pid and not MPI.Is_finalized():
            _wind_down(is_exiting=True)
            if must_finalize:
                MPI.Finalize()


def _wind_down(is_exiting: bool) -> None:
    """Say farewell in every group, since peers may be waiting in a call or in `close()`."""
    global is_winding_down
    if is_winding_down:
        return
    is_winding_down = True
    # After an error, or where mpi4py is about to abort the job, peers may never come.
    is_hasty = (exit_status.has_crashed() and not owns_job) or "mpi4py.run" in sys.modules
    deadline = time.monotonic() + FAILED_EXIT_SECONDS

    def end_job_if_failed() -> None:
        """The others may be waiting in MPI's own calls, where nothing would tell them."""
        status = exit_status.requested()
        if owns_job and status and time.monotonic() > deadline:
            rank = MPI.COMM_WORLD.rank
            sys.stderr.write(f"hpccoll: rank {rank} exited with status {status}; ending the job\n")
            end_job(status)

    if not exit_status.has_crashed():
        scheduler.finish_all(end_job_if_failed)
    still_open = [endpoint for endpoint in list(_endpoints.values()) if not endpoint.is_closed]
    for endpoint in still_open:
        endpoint.abandon(speaks_for_exit=endpoint is still_open[0])
    started = time.monotonic()
    while not advance_unfinished():
        end_job_if_failed()
        if (is_hasty or _broken) and time.monotonic() - started > HASTY_EXIT_SECONDS:
            _leave_early()
            break
        time.sleep(POLL_SECONDS)
    if owns_job and has_unraised_failure and not exit_status.requested():
        exit_status.force_failure()
    if _broke_first:
        sys.stderr.write(
            f"hpccoll: world rank {MPI.COMM_WORLD.rank} is finishing with a broken group; "
            f"the job will be ended if MPI_Finalize takes over {FINALIZE_SECONDS} s\n"
        )
    if _broken or (owns_job and exit_status.requested()):
        _limit_finalize(is_exiting)


def _leave_early() -> None:
    global is_leaving_early
    is_leaving_early = True
    advance_unfinished()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_unfinished))  # MPI may yet write to their buffers


def _limit_finalize(is_exiting: bool) -> None:
    """Have the kernel end this process, and so the launcher the job, if MPI_Finalize hangs."""

    def lift_limit() -> None:
        while not MPI.Is_finalized():
            time.sleep(POLL_SECONDS)
        signal.alarm(0)

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(FINALIZE_SECONDS)
    if not is_exiting:
        threading.Thread(target=lift_limit, daemon=True).start()


def _after_fork() -> None:
    scheduler.forget_all()
    for endpoint in _endpoints.values():
        endpoint.forget()
