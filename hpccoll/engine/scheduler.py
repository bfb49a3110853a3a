"""Advances the unfinished work of all of a process's groups, from waits or from a thread.

Two ranks may wait for calls on different groups in different orders, so no wait may work on its
own call alone.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Protocol

from mpi4py import MPI

from hpccoll.engine.entry_layout import Process
from hpccoll.engine.layout import BRIEF_NANOSECONDS, PATIENCE_NANOSECONDS

NANOSECONDS = 1e9
PATIENCE_SECONDS = PATIENCE_NANOSECONDS / NANOSECONDS
BRIEF_SECONDS = BRIEF_NANOSECONDS / NANOSECONDS
AT_ONCE_SECONDS = 1e-6  # one try, where several things are under way
# Long against the wait for the GIL between turns, and short enough to hand over to a waiter.
BACKGROUND_SECONDS = 0.005
BACKGROUND_PAUSE_SECONDS = 0.001
UNMATCHED_SECONDS_AT_EXIT = 2.0

process = Process(patience=PATIENCE_NANOSECONDS)


class Busy(Protocol):
    """A group with unfinished work."""

    wants_thread: bool

    def advance(self, patience: float, is_waited_for: bool) -> None: ...

    def drop_unmatched(self) -> None: ...


_busy: dict[Busy, None] = {}
# A GPU is current per thread, so the progress thread has to be told of the program's.
prepare_thread: Callable[[], None] | None = None
_has_background_work = threading.Event()


def allows_threads() -> bool:
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


def add(group: Busy) -> None:
    _busy[group] = None
    _set_patience()


def remove(group: Busy) -> None:
    _busy.pop(group, None)
    _set_patience()


def briefly(enter: Callable[..., int], *arguments: object) -> int:
    """Call the lean entry as if other calls were waiting for their turn."""
    process.patience = BRIEF_NANOSECONDS
    try:
        return enter(*arguments)
    finally:
        _set_patience()


def _set_patience() -> None:
    process.patience = BRIEF_NANOSECONDS if _busy else PATIENCE_NANOSECONDS


def check_thread() -> None:
    if process.is_exclusive and process.threads_inside > 0:
        raise RuntimeError(
            "two threads are in hpccoll calls at once, which needs MPI_THREAD_MULTIPLE; "
            "MPI was started with a lower thread level"
        )


def run_until(is_done: Callable[[], bool], waiter: Busy | None, block: bool) -> None:
    process.threads_inside += 1
    try:
        while not (block and is_done()):
            groups = list(_busy)
            patience = PATIENCE_SECONDS if block and len(groups) == 1 else BRIEF_SECONDS
            for group in groups:
                group.advance(patience, is_waited_for=waiter in (group, None))
            if not is_done():
                os.sched_yield()
            if not block:
                return
    finally:
        process.threads_inside -= 1


def finish_all(on_turn: Callable[[], None]) -> None:
    """Peers may be waiting for calls that this process started and never waited for."""
    deadline = time.monotonic() + UNMATCHED_SECONDS_AT_EXIT

    def is_done() -> bool:
        on_turn()
        if time.monotonic() > deadline:
            for group in list(_busy):
                group.drop_unmatched()
        return not _busy

    run_until(is_done, None, block=True)


def forget_all() -> None:
    _busy.clear()


def wake_thread() -> None:
    _start_thread(os.getpid())
    _has_background_work.set()


@cache
def _start_thread(_pid: int) -> None:
    threading.Thread(target=_work_in_background, name="hpccoll-progress", daemon=True).start()


def _work_in_background() -> None:
    prepared_by = None
    while _has_background_work.wait():
        _has_background_work.clear()
        while groups := [group for group in list(_busy) if group.wants_thread]:
            if process.threads_inside > 0:  # a waiter does the work, and needs the core
                time.sleep(BACKGROUND_PAUSE_SECONDS)
                continue
            if prepare_thread is not None and prepare_thread is not prepared_by:
                prepared_by = prepare_thread
                prepared_by()
            for group in groups:
                group.advance(BACKGROUND_SECONDS / len(groups), is_waited_for=False)
