"""What outlives a group: unfinished farewells, broken groups' memory, forks and the exit."""

import atexit
import os
import signal
import sys
import threading
import time
import weakref
from collections import deque
from functools import cache
from typing import Protocol

from mpi4py import MPI

from hpccoll.engine import scheduler
from hpccoll.engine.operation import Steps, has_finished

HASTY_EXIT_SECONDS = 1.0
FINALIZE_SECONDS = 10
POLL_SECONDS = 0.001


class Tracked(Protocol):
    def abandon(self) -> None: ...

    def forget(self) -> None: ...


must_finalize = False  # set by whoever starts MPI behind mpi4py's back

_pid = os.getpid()
_endpoints: weakref.WeakSet[Tracked] = weakref.WeakSet()
_broken: list[object] = []  # MPI cannot take a message back, so their buffers are never freed
_unfinished: deque[Steps] = deque()


def track(endpoint: Tracked) -> None:
    _watch_for_the_end()
    _endpoints.add(endpoint)


def keep_broken(remains: object) -> None:
    _watch_for_the_end()
    _broken.append(remains)


def finish_later(steps: Steps) -> None:
    """Take `steps` as far as they go now, and further whenever a group is made or closed."""
    _unfinished.append(steps)
    # A finalizer can run on any thread.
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


_has_wound_down = False


def _wind_down(is_exiting: bool) -> None:
    """Say farewell in every group, since peers may be waiting in a call or in `close()`."""
    global _has_wound_down
    if _has_wound_down:
        return
    _has_wound_down = True
    # After an error, or where mpi4py is about to abort the job, peers may never come.
    is_hasty = hasattr(sys, "last_value") or "mpi4py.run" in sys.modules
    if not hasattr(sys, "last_value"):
        scheduler.finish_all()
    for endpoint in list(_endpoints):
        endpoint.abandon()
    started = time.monotonic()
    while not advance_unfinished():
        if (is_hasty or _broken) and time.monotonic() - started > HASTY_EXIT_SECONDS:
            break
        time.sleep(POLL_SECONDS)
    if _broken:
        _limit_finalize(is_exiting)


def _limit_finalize(is_exiting: bool) -> None:
    """Have the kernel end this process, and so the launcher the job, if MPI_Finalize hangs."""

    def lift_limit() -> None:
        while not MPI.Is_finalized():
            time.sleep(POLL_SECONDS)
        signal.alarm(0)

    sys.stderr.write(
        f"hpccoll: world rank {MPI.COMM_WORLD.rank} is finishing with a broken group; "
        f"the job will be ended if MPI_Finalize takes over {FINALIZE_SECONDS} s\n"
    )
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(FINALIZE_SECONDS)
    if not is_exiting:
        threading.Thread(target=lift_limit, daemon=True).start()


def _after_fork() -> None:
    scheduler.forget_all()
    for endpoint in _endpoints:
        endpoint.forget()
