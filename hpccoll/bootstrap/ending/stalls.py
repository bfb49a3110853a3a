"""Bounds the wait for a failed rank's threads, exit handlers and finalizers."""

import atexit
import faulthandler
import math
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

CHECK_SECONDS = 0.25
BACKSTOP_SECONDS = 10.0  # that `on_expiry` may take
STDERR = 2

# A thread that writes less than this is taken for a logger, which may never end.
PROGRESS_BYTES = 2**20
REPEAT_SECONDS = 0.5


class ExitTimer:
    """Calls `on_expiry` at `deadline`, or once this thread has written nothing for `time_slice`."""

    def __init__(self, time_slice: float, deadline: float, on_expiry: Callable[[], None]) -> None:
        self._time_slice = time_slice
        self._deadline = deadline
        self._on_expiry = on_expiry
        self._watched = threading.current_thread()
        self._is_stopped = threading.Event()
        exit_after(time_slice + BACKSTOP_SECONDS)  # a blocked call may hold the GIL
        self._thread = threading.Thread(target=self._watchdog, name="hpccoll-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._is_stopped.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def _watchdog(self) -> None:
        written, written_at = bytes_written(self._watched), time.monotonic()
        while not self._is_stopped.wait(CHECK_SECONDS):
            now = time.monotonic()
            if (total := bytes_written(self._watched)) != written:
                written, written_at = total, now
                exit_after(self._time_slice + BACKSTOP_SECONDS)
            if now > min(written_at + self._time_slice, self._deadline):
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


def limit_join(seconds: float) -> None:
    """Interrupt Python's wait for the threads, as Ctrl-C would, so that the exit handlers run."""
    print_unraisable = sys.unraisablehook

    def interrupt(*_: object) -> NoReturn:
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.unraisablehook = lambda _unraisable: None
        raise SystemExit

    def lift_limit() -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, programs_handler or signal.SIG_DFL)
        sys.unraisablehook = print_unraisable

    programs_handler = signal.signal(signal.SIGALRM, interrupt)
    atexit.register(lift_limit)  # the latest handler runs first
    # It repeats, since a signal that comes just before a wait does not interrupt it.
    signal.setitimer(signal.ITIMER_REAL, seconds, REPEAT_SECONDS)


class Writers:
    """The threads that Python would have waited for, one of which may be writing a checkpoint."""

    def __init__(self, time_slice: float) -> None:
        others = set(threading.enumerate()) - {threading.current_thread()}
        self._threads = [thread for thread in others if not thread.daemon]
        self._time_slice = time_slice
        self._written = self._total()
        self._written_at = time.monotonic()

    def are_at_work(self) -> bool:
        """Return whether one is alive, unless they have written little for `time_slice` seconds."""
        if not any(thread.is_alive() for thread in self._threads):
            return False
        if abs((total := self._total()) - self._written) >= PROGRESS_BYTES:
            self._written, self._written_at = total, time.monotonic()
        return time.monotonic() - self._written_at < self._time_slice

    def _total(self) -> int:
        return sum(bytes_written(thread) for thread in self._threads)
