"""How this process's program has ended, as far as Python shows it, and the status that follows."""

import ctypes
import dis
import signal
import sys
from types import FrameType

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
