"""What outlives a group: unfinished farewells, broken groups' memory, forks and the exit."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import NoReturn, Protocol

from mpi4py import MPI

from hpccoll.engine.polling import poll
from hpccoll.engine.watch import Watch

FAREWELL_SECONDS_AT_EXIT = 1.0
FINALIZE_SECONDS = 10
FINALIZE_POLL_SECONDS = 0.05


class Tracked(Protocol):
    watch: Watch

    def forget(self) -> None: ...


_pid = os.getpid()
_endpoints: weakref.WeakSet[Tracked] = weakref.WeakSet()
_broken: list[object] = []  # MPI cannot take a message back, so their buffers are never freed
_unfinished: deque[Iterator[None]] = deque()


def track(endpoint: Tracked) -> None:
    _endpoints.add(endpoint)


def finish_later(steps: Iterator[None]) -> None:
    """Take `steps` as far as they go now, and further whenever a group is made or closed."""
    _unfinished.append(steps)
    # A finalizer can run on any thread.
    if MPI.Query_thread() == MPI.THREAD_MULTIPLE or MPI.Is_thread_main():
        advance_unfinished()


def advance_unfinished() -> bool:
    """Return whether all are finished. Taking each out while it runs makes this reentrant."""
    for _ in range(len(_unfinished)):
        try:
            steps = _unfinished.popleft()
            next(steps)
        except (IndexError, StopIteration):
            continue
        _unfinished.append(steps)
    return not _unfinished


def keep_broken(remains: object) -> None:
    if not _broken:
        # MPI deletes the attributes of COMM_SELF first thing in MPI_Finalize.
        key = MPI.Comm.Create_keyval(delete_fn=lambda *_: _limit_explicit_finalize())
        MPI.COMM_SELF.Set_attr(key, None)
    _broken.append(remains)


def _limit_finalize() -> None:
    """Have the kernel end this process, and so the launcher the job, if MPI_Finalize hangs."""
    sys.stderr.write(
        f"hpccoll: world rank {MPI.COMM_WORLD.rank} is finishing with a broken group; "
        f"the job will be ended if MPI_Finalize takes over {FINALIZE_SECONDS} s\n"
    )
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(FINALIZE_SECONDS)


def _limit_explicit_finalize() -> None:
    def lift_limit() -> None:
        while not MPI.Is_finalized():
            time.sleep(FINALIZE_POLL_SECONDS)
        signal.alarm(0)

    _discard_messages()
    _limit_finalize()
    threading.Thread(target=lift_limit, daemon=True).start()


def _discard_messages() -> None:
    """Take in questions that were never answered, which some MPIs would complain of."""
    for endpoint in list(_endpoints):
        endpoint.watch.discard_messages()


@atexit.register
def _at_exit() -> None:
    if os.getpid() != _pid or not MPI.Is_initialized() or MPI.Is_finalized():
        return
    poll(advance_unfinished, FAREWELL_SECONDS_AT_EXIT)
    _discard_messages()
    if _broken:
        _limit_finalize()


def _after_fork() -> None:
    for endpoint in _endpoints:
        endpoint.forget()
    if MPI.Is_initialized() and not MPI.Is_finalized():
        _leave_before_finalize()


def _leave_before_finalize() -> None:
    """Keep mpi4py from finalizing MPI in a forked child, over its parent's connections.

    That cannot be turned off once mpi4py is imported, so the child leaves first, by `os._exit` as
    the children of multiprocessing do. Exit handlers are not told the status, hence the wrapper.
    """
    status = 0
    python_exit = sys.exit

    def remember_status(code: str | int | None = None, /) -> NoReturn:
        nonlocal status
        status = code if isinstance(code, int) else int(code is not None)
        python_exit(code)

    def leave() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        has_uncaught_exception = hasattr(sys, "last_value")
        os._exit(status or int(has_uncaught_exception))

    sys.exit = remember_status
    atexit.register(leave)


os.register_at_fork(after_in_child=_after_fork)
