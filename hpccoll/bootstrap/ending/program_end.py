"""How the program has ended, what its signal handlers do after that, and the status that follows.

A scheduler signals the ranks that have left already too, while others still write checkpoints. So
handlers still run in a rank's wait at its exit, which they must not end.
"""

import contextlib
import ctypes
import dis
import signal
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from hpccoll.native import signals

FAILURE = 1
INTERRUPTED = 128 + signal.SIGINT  # as a shell reports it
STATUSES = 256
# The outermost function of a script or a command, and that of `python -m`.
ENTRY_POINTS = ("<module>", "_run_module_as_main")


def uncaught_exception() -> BaseException | None:
    """Return the exception that ended the program. Call it once the program has ended.

    Consoles and pytest also set `last_value`, but their tracebacks stop short of the entry point.
    """
    trace = getattr(sys, "last_traceback", None)
    if trace is None or sys.flags.inspect or hasattr(sys, "ps1"):  # a prompt has handled it
        return None
    frame = trace.tb_frame
    is_outermost = frame.f_back is None and frame.f_code.co_name in ENTRY_POINTS
    return getattr(sys, "last_value", None) if is_outermost and not has_returned(frame) else None


def has_returned(frame: FrameType) -> bool:
    """Return whether a frame that has finished did so without an exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def status_of(error: BaseException | None) -> int:
    """Return the status of a program that ends with `error`."""
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return error.code % STATUSES
        return 0 if error.code is None else FAILURE
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    return 0 if error is None else FAILURE


def force_failure(status: int) -> None:
    """Change the status only after Python and MPI have finished, so that no output is lost."""
    libc = ctypes.CDLL(None)
    # glibc lets a handler call exit() again, and goes on with the remaining handlers.
    call_at_c_exit("exit" if hasattr(libc, "gnu_get_libc_version") else "_exit", status)


def call_at_c_exit(function: str, argument: int) -> None:
    """Have C's `exit` call a function of libc. The latest is called first."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc[function], ctypes.c_void_p(argument), None)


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
        requested_status = requested_status or status_of(request)
    except BaseException as error:
        if number == signal.SIGINT and isinstance(error, KeyboardInterrupt):
            raise
        with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr may be closed
            heading = f"hpccoll: a handler of signal {number} raised, and the exit goes on\n"
            sys.stderr.write(heading + traceback.format_exc())
    _wrap_handlers(known=before)  # it may have installed another
