"""Ends a process that is stuck in a call that has no timeout, as MPI's have none."""

import contextlib
import faulthandler
import os
import select
import signal
import threading
from collections.abc import Callable, Iterator

TURN_SECONDS = 3.0
STDERR = 2  # by descriptor, since a caller may have replaced sys.stderr


@contextlib.contextmanager
def deadline(seconds: float, rank: int, last_words: Callable[[], None]) -> Iterator[None]:
    def expire() -> None:
        try:
            last_words()
        finally:
            os._exit(1)

    seconds += _delay_of(rank)
    timer = threading.Timer(seconds, expire)
    timer.start()
    # This one needs no interpreter lock, which the stuck call may be holding.
    faulthandler.dump_traceback_later(seconds + TURN_SECONDS, exit=True, file=STDERR)
    try:
        yield
    finally:
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def watch_start_up(
    seconds: float, rank: int, if_stuck: Callable[[], None], if_dead: Callable[[], None]
) -> Iterator[None]:
    """MPI_Init holds the interpreter lock and may abort, so a child watches over it."""
    parent = os.getpid()
    read_end, write_end = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.close(write_end)
            has_died, _, _ = select.select([read_end], [], [], seconds + _delay_of(rank))
            if not has_died:
                if_stuck()
                os.kill(parent, signal.SIGKILL)
            elif rank == 0:
                if_dead()
        finally:
            os._exit(0)
    os.close(read_end)
    try:
        yield
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(write_end)  # only now: its closing tells the child that this process has died


def _delay_of(rank: int) -> float:
    """The first exit ends the job, so low ranks go first, and few speak even if rank 0 cannot."""
    return TURN_SECONDS * rank.bit_length()
