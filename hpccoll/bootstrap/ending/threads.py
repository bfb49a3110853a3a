"""Bounds Python's wait for the threads of a rank that has failed."""

import atexit
import contextlib
import fcntl
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable

from hpccoll.bootstrap.ending.stalls import CHECK_SECONDS, STDERR, bytes_written

# A thread that appends or prints less than this is taken for a logger, which may never end.
PROGRESS_BYTES = 2**20


def awaited() -> list[threading.Thread]:
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    return [thread for thread in others if not thread.daemon]


class Writers:
    """Judges whether one of the threads is writing a checkpoint.

    They have `first_slice` seconds to write anything, and then `time_slice` for each step of
    progress, up to `limit` in all.
    """

    def __init__(self, first_slice: float, time_slice: float, limit: float) -> None:
        self._time_slice = time_slice
        self._started = time.monotonic()
        self._due = self._started + first_slice
        self._deadline = self._started + limit
        self._counts = {thread: bytes_written(thread) for thread in awaited()}
        self._files = _files_being_written()
        self._since_progress = 0

    def are_at_work(self) -> bool:
        now = time.monotonic()
        if written := self._newly_written():
            self._due = max(self._due, self._started + self._time_slice)
            self._since_progress += written
            files = _files_being_written()
            if files != self._files or self._since_progress >= PROGRESS_BYTES:
                self._files, self._since_progress = files, 0
                self._due = now + self._time_slice
        return now < min(self._due, self._deadline)

    def _newly_written(self) -> int:
        before = self._counts
        self._counts = {thread: bytes_written(thread) for thread in awaited()}
        return sum(max(count - before.get(thread, 0), 0) for thread, count in self._counts.items())


def _files_being_written() -> set[tuple[int, int, int]]:
    """Return the state of the open files, without logs: those are appended to, or are streams."""
    states = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # it has been closed since
            flags, status = fcntl.fcntl(descriptor, fcntl.F_GETFL), os.fstat(descriptor)
            is_log = descriptor <= STDERR or flags & os.O_APPEND
            if stat.S_ISREG(status.st_mode) and flags & os.O_ACCMODE != os.O_RDONLY and not is_log:
                states.add((status.st_ino, status.st_size, status.st_mtime_ns))
    return states


def limit_join(keep_waiting: Callable[[], bool]) -> None:
    """Interrupt Python's wait for the threads, as Ctrl-C would, so that the exit handlers run."""
    print_unraisable = sys.unraisablehook

    def check(*_: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if not awaited():
            return
        if keep_waiting():
            check_soon()
            return
        sys.unraisablehook = lambda _unraisable: None
        raise SystemExit

    def check_soon() -> None:
        # It repeats, since a signal that comes just before a wait does not interrupt it.
        signal.setitimer(signal.ITIMER_REAL, CHECK_SECONDS, CHECK_SECONDS)

    def lift_limit() -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, programs_handler or signal.SIG_DFL)
        sys.unraisablehook = print_unraisable

    programs_handler = signal.signal(signal.SIGALRM, check)
    atexit.register(lift_limit)  # the latest handler runs first
    check_soon()
