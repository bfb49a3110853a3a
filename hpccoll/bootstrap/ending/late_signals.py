"""Runs the program's signal handlers in a rank's wait at its exit, which they must not end.

A scheduler signals the ranks that have left already too, while others still write checkpoints.
"""

import contextlib
import signal
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from hpccoll.bootstrap.ending import exit_status
from hpccoll.native import signals

handlers: dict[int, signals.Handler] = {}  # the program's
requested_status = 0  # by a handler's `sys.exit`

_missed: list[int] = []


@contextlib.contextmanager
def contained(is_ending_job: bool) -> Iterator[None]:
    """Print what handlers raise. Only Ctrl-C gets through."""
    if not signals.is_main_thread():
        yield
        return
    _wrap_handlers(known={})
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is _run_handler:
                # Python's shutdown would put back the default, which kills the rank and the job.
                is_ignored = is_ending_job and number != signal.SIGINT
                signal.signal(number, signal.SIG_IGN if is_ignored else handler)
        handlers.clear()


def has_handlers() -> bool:
    return any(handler is not signal.default_int_handler for handler in handlers.values())


def resend_missed() -> None:
    """Call it after `handlers` has been empty for a moment."""
    while _missed:
        signal.raise_signal(_missed.pop())


def _installed() -> dict[int, object]:
    return {number: signal.getsignal(number) for number in signals.SIGNALS}


def _wrap_handlers(known: dict[int, object]) -> None:
    for number, handler in _installed().items():
        if callable(handler) and handler is not known.get(number) and handler is not _run_handler:
            handlers[number] = handler
            signal.signal(number, _run_handler)


def _run_handler(number: int, frame: FrameType | None) -> None:
    global requested_status
    if number not in handlers:
        _missed.append(number)
        return
    before = _installed()
    try:
        handlers[number](number, frame)
    except SystemExit as request:
        requested_status = requested_status or exit_status.status_of(request)
    except BaseException as error:
        if number == signal.SIGINT and isinstance(error, KeyboardInterrupt):
            raise
        with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr may be closed
            heading = f"hpccoll: a handler of signal {number} raised, and the exit goes on\n"
            sys.stderr.write(heading + traceback.format_exc())
    _wrap_handlers(known=before)  # it may have installed another
