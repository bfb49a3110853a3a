"""Ends a command without a word when its output's reader has left, as `head` does."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Iterator

STDOUT = 1
KILLED_BY_SIGPIPE = 128 + signal.SIGPIPE  # as a shell reports it of other tools


@contextlib.contextmanager
def ending_quietly() -> Iterator[None]:
    try:
        with _flushing():
            yield
    except BrokenPipeError:
        if not _has_lost_its_reader(STDOUT):  # a program under `run` may have pipes of its own
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT)  # for the interpreter's last flush
        raise SystemExit(KILLED_BY_SIGPIPE) from None


@contextlib.contextmanager
def _flushing() -> Iterator[None]:
    """A short output is still in the buffer. After a crash, the traceback matters more."""
    try:
        yield
    except SystemExit:
        _flush()
        raise
    _flush()


def _flush() -> None:
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except (AttributeError, OSError, ValueError):
        pass  # these are the interpreter's to report, or to overlook


def _has_lost_its_reader(descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))
