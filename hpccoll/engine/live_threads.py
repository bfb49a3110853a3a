"""The threads of a rank whose main thread has failed. Python would wait for them for ever."""

import atexit
import signal
import sys
import threading
import time
from typing import NoReturn

from hpccoll.engine.watchdog import bytes_written

# A thread that writes less than this is taken for a logger, which may never end.
PROGRESS_BYTES = 2**20
REPEAT_SECONDS = 0.5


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

    def __init__(self, patience: float) -> None:
        others = set(threading.enumerate()) - {threading.current_thread()}
        self._threads = [thread for thread in others if not thread.daemon]
        self._patience = patience
        self._written = self._total()
        self._written_at = time.monotonic()

    def are_at_work(self) -> bool:
        """Return whether one is alive, unless they have written little for `patience` seconds."""
        if not any(thread.is_alive() for thread in self._threads):
            return False
        if abs((total := self._total()) - self._written) >= PROGRESS_BYTES:
            self._written, self._written_at = total, time.monotonic()
        return time.monotonic() - self._written_at < self._patience

    def _total(self) -> int:
        return sum(bytes_written(thread) for thread in self._threads)
