"""Ends a failed rank whose threads, exit handlers or finalizers never return."""

import faulthandler
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

CHECK_SECONDS = 0.25
BACKSTOP_SECONDS = 10.0  # that `on_expiry` may take
STDERR = 2


class Watchdog:
    """Calls `on_expiry` at `deadline`, or once this thread has written nothing for `patience`."""

    def __init__(self, patience: float, deadline: float, on_expiry: Callable[[], None]) -> None:
        self._patience = patience
        self._deadline = deadline
        self._on_expiry = on_expiry
        self._watched = threading.current_thread()
        self._is_stopped = threading.Event()
        exit_after(patience + BACKSTOP_SECONDS)  # a blocked call may hold the GIL
        self._thread = threading.Thread(target=self._watch, name="hpccoll-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._is_stopped.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def _watch(self) -> None:
        written, written_at = bytes_written(self._watched), time.monotonic()
        while not self._is_stopped.wait(CHECK_SECONDS):
            now = time.monotonic()
            if (total := bytes_written(self._watched)) != written:
                written, written_at = total, now
                exit_after(self._patience + BACKSTOP_SECONDS)
            if now > min(written_at + self._patience, self._deadline):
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
