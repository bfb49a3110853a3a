"""Tells the user, and the job's other ranks, why a rank is slow to start."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterator

from hpccoll_kernels.node_locks import NodeLock
from hpccoll_kernels.os_errors import ignoring_os_errors

SLOW_SECONDS = 2.0
SLOW_COMPILATION = "compiling with Numba, which takes some seconds"
POLL_SECONDS = 0.02
STDERR = 2
_COMPILING = "compiling"

_said: set[str] = set()


def say_once(topic: str, message: str) -> None:
    """Write a line, unless a rank of this job on this node has written one on `topic`."""
    if topic in _said:
        return
    _said.add(topic)
    lock = NodeLock.of_job(topic)
    atexit.register(lock.release)
    if lock.try_to_take():
        with ignoring_os_errors():  # a closed stderr must not fail the call
            os.write(STDERR, os.fsencode(f"hpccoll: {message}\n"))


def say_compilation_is_slow() -> None:
    say_once("slow compilation", SLOW_COMPILATION)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Let the ranks that wait for this one know that they may sleep."""
    lock = NodeLock.of_job(_COMPILING)
    try:
        lock.try_to_take()
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def compiling_in_this_thread() -> Iterator[None]:
    timer = threading.Timer(SLOW_SECONDS, say_compilation_is_slow)
    timer.daemon = True
    try:
        timer.start()
        with compiling():
            yield
    finally:
        timer.cancel()
        if timer.is_alive():  # a program may fork next
            timer.join()


def sleep_while_a_rank_compiles(seconds: float) -> None:
    """Sleep for up to `seconds`, if a rank of this job on this node is compiling."""
    lock, deadline = NodeLock.of_job(_COMPILING), time.monotonic() + seconds
    while lock.is_held() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
