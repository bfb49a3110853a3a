"""Bounds the wait for a failed rank's exit handlers and finalizers."""

import faulthandler
import math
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
