"""Waiting in Python, the way the compiled engine waits."""

import os
import time
from collections.abc import Callable


def poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """Try `is_done` for up to `seconds`, giving the core to any rank that needs it meanwhile."""
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        os.sched_yield()
    return True
