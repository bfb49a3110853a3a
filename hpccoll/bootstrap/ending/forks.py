"""Lets a forked child exit as Python would, but without finalizing its parent's MPI.

mpi4py finalizes MPI once the interpreter has shut down, which cannot be turned off after its
import. So the child leaves just before that step, and has to know its own status to do so.
"""

import atexit
import ctypes
import inspect
import signal
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from mpi4py import MPI

from hpccoll.bootstrap.ending import exit_status, open_files

ALL_STREAMS = 0  # the null pointer, to fflush

_exit_request: SystemExit | None = None


class _HandlerArgument:
    """Python releases it once all the exit handlers have run."""

    on_release: Callable[[], None] | None = None

    def __del__(self) -> None:
        if self.on_release is not None:
            self.on_release()


def detach_from_mpi() -> None:
    """Call it in the child."""
    if MPI.Is_finalized() or not MPI.Is_initialized():
        return
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    if any(frame.f_globals.get("__name__") == "multiprocessing.popen_fork" for frame in frames):
        return  # it will leave by os._exit
    atexit.unregister(MPI.Finalize)
    atexit.register(_leave_before_finalize, _HandlerArgument())
    # Exit handlers are not told the status, but a SystemExit must pass the outermost frame.
    outermost = frames[-1]
    outermost.f_trace, outermost.f_trace_lines = _note_exit_request, False
    sys.settrace(lambda *_: None)


def _note_exit_request(frame: FrameType, event: str, argument: Any) -> Any:
    global _exit_request
    if event == "exception" and isinstance(argument[1], SystemExit):
        _exit_request = SystemExit(argument[1].code)  # the original holds the program's frames
    elif event == "return" and exit_status.has_returned(frame):
        _exit_request = None
    return _note_exit_request


def _leave_before_finalize(argument: _HandlerArgument) -> None:
    # Python's shutdown may close a file before the compressed stream that writes to it.
    argument.on_release = open_files.close_compressed
    error = exit_status.uncaught_exception() or _exit_request
    # Python's last hooks take no argument, so the hook is `exit`, and the status is given to the
    # handlers that it runs first. The older ones, which include MPI's, are never reached.
    exit_status.call_at_c_exit("_exit", exit_status.status_of(error))
    if isinstance(error, KeyboardInterrupt):
        exit_status.call_at_c_exit("raise", signal.SIGINT)
    exit_status.call_at_c_exit("fflush", ALL_STREAMS)
    ctypes.pythonapi.Py_AtExit(ctypes.CDLL(None).exit)
