"""Bounds the wait for a failed rank's threads, exit handlers and finalizers."""

import atexit
import contextlib
import faulthandler
import fcntl
import math
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

CHECK_SECONDS = 0.25
BACKSTOP_SECONDS = 10.0  # that `on_expiry` may take
STDERR = 2


class ExitTimer:
    """Calls `on_expiry` after `limit`, or once this thread has written nothing for `time_slice`."""

    def __init__(self, time_slice: float, limit: float, on_expiry: Callable[[], None]) -> None:
        self._time_slice = time_slice
        self._limit = limit
        self._on_expiry = on_expiry
        self._watched = threading.current_thread()
        self._is_stopped = threading.Event()
        self.restart()
        self._thread = threading.Thread(target=self._watchdog, name="hpccoll-watchdog", daemon=True)
        self._thread.start()

    def restart(self) -> None:
        self._deadline = time.monotonic() + self._limit
        self._renew()

    def stop(self) -> None:
        self._is_stopped.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def _renew(self) -> None:
        self._due = time.monotonic() + self._time_slice
        exit_after(self._time_slice + BACKSTOP_SECONDS)  # a blocked call may hold the GIL

    def _watchdog(self) -> None:
        written = bytes_written(self._watched)
        while not self._is_stopped.wait(CHECK_SECONDS):
            if (total := bytes_written(self._watched)) != written:
                written = total
                self._renew()
            if time.monotonic() > min(self._due, self._deadline):
                self._on_expiry()


def bytes_written(thread: threading.Thread) -> int:
    try:
        lines = Path(f"/proc/self/task/{thread.native_id}/io").read_text().splitlines()
    except (FileNotFoundError, PermissionError, ProcessLookupError):  # as when it has ended
        return 0
    counters = dict(line.split(": ") for line in lines)
    return int(counters["wchar"])


def print_stacks() -> None:
    faulthandler.dump_traceback(file=STDERR)


def exit_after(seconds: float) -> None:
    """Print the stacks and exit then. That needs no GIL, and works while Python shuts down."""
    if math.isfinite(seconds):
        faulthandler.dump_traceback_later(seconds, exit=True, file=STDERR)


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
