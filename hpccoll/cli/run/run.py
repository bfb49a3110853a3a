"""Runs the program, with MPI.COMM_WORLD replaced as soon as there is one."""

import atexit
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

import hpccoll
from hpccoll.bootstrap import launchers
from hpccoll.cli.run.ending import MPI_MODULE, Ending
from hpccoll.cli.run.import_hook import around_import


def run(start: Callable[[], None], *, with_report: bool) -> None:
    """Whatever the program raises goes on to the interpreter, which picks the exit status."""
    ending = Ending(with_report)

    def take_over(mpi: Any) -> None:
        mpi.COMM_WORLD = hpccoll.accelerate(mpi.COMM_WORLD)
        ending.watch(mpi)

    atexit.register(ending.finish)  # first, so that it runs after the program's own handlers
    around_import(MPI_MODULE, launchers.check_before_start, take_over)
    try:
        start()
    except BaseException as error:
        ending.note(error)
        _hide_our_frames()
        raise


def _hide_our_frames() -> None:
    """Have the traceback begin in the program, whichever hook the program chose to print it."""
    print_exception = sys.excepthook

    def trim(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        sys.excepthook = print_exception
        trace = _after_our_frames(trace)
        print_exception(kind, error.with_traceback(trace), trace)

    sys.excepthook = trim


def _after_our_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and not _is_ours(trace):  # the console script, or runpy
        trace = trace.tb_next
    while trace is not None and _is_ours(trace):
        trace = trace.tb_next
    return trace


def _is_ours(trace: TracebackType) -> bool:
    return str(trace.tb_frame.f_globals.get("__name__")).startswith("hpccoll.cli")
