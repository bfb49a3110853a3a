"""Counts this process's calls on accelerated communicators, if asked to. It does not start MPI."""

import threading
from collections import Counter

TAKEN_OVER = ""  # in place of a reason for passing a call on

is_enabled = False
_counts: Counter[tuple[str, str]] = Counter()
_lock = threading.RLock()


def enable() -> None:
    """Call it before the communicators of interest are used."""
    global is_enabled
    is_enabled = True


def count(method: str, reason: str = TAKEN_OVER) -> None:
    if is_enabled:
        with _lock:
            _counts[method, reason] += 1


def lines() -> list[str]:
    """Return a line for each method's calls taken over, and for each reason that some were not."""
    with _lock:
        counts = sorted(_counts.items())
    return [
        f"{method}: {calls} passed on to MPI ({reason})"
        if reason
        else f"{method}: {calls} taken over"
        for (method, reason), calls in counts
    ]
