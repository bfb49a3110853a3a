"""Waiting in Python, the way the compiled engine waits."""

import os
import time
from collections.abc import Callable

from hpccoll.engine.layout import PATIENCE_NANOSECONDS

PATIENCE_SECONDS = PATIENCE_NANOSECONDS / 1e9


def poll(is_done: Callable[[], bool], seconds: float = PATIENCE_SECONDS) -> bool:
    """Try `is_done` for up to `seconds`, giving the core to any rank that needs it meanwhile."""
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        os.sched_yield()
    return True
