"""Waiting in Python, the way the compiled engine waits."""

import os
import time
from collections.abc import Callable
from functools import cache

from mpi4py import MPI


def poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """Try `is_done` for up to `seconds`, giving the core to any rank that needs it meanwhile."""
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        os.sched_yield()
    return True


@cache
def endless_request() -> MPI.Grequest:
    """Compiled waits ask after it, which makes MPI progress."""
    return MPI.Grequest.Start()


def free_endless_request() -> None:
    if endless_request.cache_info().currsize and endless_request():
        endless_request().Complete()
        endless_request().Wait()
