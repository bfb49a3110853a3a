"""What one rank's end means for the job, under `init` and `hpccoll run`.

Launchers kill a job when one process fails, so a rank that leaves waits for all the others first.
Only a crash aborts the job: an uncaught exception that did not come of another rank's leaving.
"""

import atexit
import contextlib
import math
import os
import socket
import sys
import threading
import time
from typing import NoReturn

from mpi4py import MPI

from hpccoll.config import CollectiveConfig
from hpccoll.engine import exit_status, live_threads, open_files
from hpccoll.engine.exit_barrier import ExitBarrier, Tag
from hpccoll.engine.watchdog import Watchdog, exit_after, print_stacks
from hpccoll.errors import HpccollError

# What a rank with an uncaught exception allows for:
THREAD_SECONDS = 5.0  # its other threads to finish
COLLECTIVE_SECONDS = 10.0  # a wait in hpccoll, so that one exit handler does not block the rest
STALL_SECONDS = 30.0  # exit handlers that write nothing, which may be blocked in MPI
LAST_WORDS_SECONDS = 1.0  # other ranks to fail too, and the launcher to forward the output

OUTPUT_SECONDS = 0.1  # an abort can overtake the output that the launcher has yet to forward
POLL_SECONDS = 0.01

config = CollectiveConfig()
barrier: ExitBarrier | None = None
failure: BaseException | None = None  # that ended the program; `init` never sees a SystemExit
is_aborting = False

_owner: int | None = None  # a library must not decide how its host program ends
_watchdog: Watchdog | None = None
_writers: live_threads.Writers | None = None
_main_module: object = None


def take_charge() -> None:
    global _owner
    if _owner is None:
        _owner = os.getpid()
        check_before_joining_threads()
        if runner := sys.modules.get("mpi4py.run"):  # `python -m mpi4py`, which would abort at once
            vars(runner).update(set_abort_status=_note_abort_status)


def _note_abort_status(status: object) -> None:
    note(status if isinstance(status, BaseException) else SystemExit(status))


def connect() -> None:
    """Collective."""
    global barrier
    barrier = barrier or ExitBarrier()


def is_in_charge() -> bool:
    """A forked child speaks neither for the rank nor for the job."""
    if _owner != os.getpid() or not MPI.Is_initialized() or MPI.Is_finalized():
        return False
    return MPI.COMM_WORLD.size > 1


def note(error: BaseException) -> None:
    """Take note that the program has ended with `error`."""
    global failure
    if isinstance(error, SystemExit):
        error = SystemExit(error.code)  # the original keeps the program's locals, and so its files
    if exit_status.status_of(error):
        failure = error
        check_before_joining_threads()


def check_before_joining_threads() -> None:
    """The latest of these hooks runs first, and those of executors wait for their workers."""
    with contextlib.suppress(RuntimeError):  # the threads have been joined already
        threading._register_atexit(_check_for_failure)  # type: ignore[attr-defined]


def timeout() -> float:
    return math.inf if config.timeout is None else config.timeout


def is_crash(error: BaseException | None) -> bool:
    return not (error is None or isinstance(error, SystemExit) or _comes_of_a_departure(error))


def describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"exited with status {exit_status.status_of(error)}"
    return f"failed on {socket.gethostname()} with {type(error).__name__}"


def say(what: str) -> None:
    """In one write, since launchers interleave the ranks'. The program may have closed stderr."""
    with contextlib.suppress(AttributeError, BrokenPipeError, ValueError):
        sys.stderr.write(f"hpccoll: rank {MPI.COMM_WORLD.rank} {what}\n")
        sys.stderr.flush()


def has_threads_at_work() -> bool:
    return _writers is not None and _writers.are_at_work()


def stop_watchdog() -> None:
    if _watchdog is not None:
        _watchdog.stop()


def _check_for_failure() -> None:
    """The program has ended. Python will join its threads, and then run the exit handlers."""
    global failure, is_aborting, _watchdog, _writers
    if _watchdog is not None or not is_in_charge():
        return
    failure = exit_status.uncaught_exception() or failure
    if failure is None:
        return
    if not is_crash(failure):
        _watchdog = Watchdog(timeout(), math.inf, _abort_stalled_exit)
    else:
        is_aborting = True
        deadline = time.monotonic() + max(timeout(), STALL_SECONDS)
        _watchdog = Watchdog(STALL_SECONDS, deadline, _abort_stalled_exit)
        say(f"{describe(failure)}, so the job is ending")
        atexit.unregister(MPI.Finalize)  # it would never return, and so keep older handlers waiting
        if barrier is not None:
            barrier.tell_all(Tag.CRASHED)
    if not isinstance(failure, SystemExit):
        open_files.flush()
        _writers = live_threads.Writers(STALL_SECONDS)
        live_threads.limit_join(THREAD_SECONDS)


def _comes_of_a_departure(error: BaseException | None) -> bool:
    """The program may have raised an exception of its own in answer to ours."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, HpccollError) and error._is_departure:
            return True
        if isinstance(error, BaseExceptionGroup):
            return any(map(_comes_of_a_departure, error.exceptions))
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def _abort_stalled_exit() -> NoReturn:
    say("is stuck in a thread or an exit handler, so the job is ending")
    print_stacks()
    abort(exit_status.status_of(failure))


def finish_crash() -> None:
    """Ranks often fail together, and the first abort would cut the others' exit handlers short."""
    open_files.complete(finalizers_will_run=True)
    stop_watchdog()
    if barrier is None:
        time.sleep(LAST_WORDS_SECONDS)
        return
    barrier.tell_all(Tag.CLEANED_UP)
    started = time.monotonic()
    while barrier.is_another_cleaning_up() or time.monotonic() - started < LAST_WORDS_SECONDS:
        time.sleep(POLL_SECONDS)


def abort(status: int) -> NoReturn:
    try:
        open_files.complete(finalizers_will_run=False)
        time.sleep(OUTPUT_SECONDS)
    finally:
        MPI.COMM_WORLD.Abort(status)
        os._exit(status)


def abort_after_shutdown(status: int) -> None:
    """Let Python run the program's finalizers first, since they close other kinds of file."""
    global _main_module
    MPI._set_abort_status(status)
    if threading.active_count() > 1:
        # Threads keep the program's globals alive. Python clears those only if their module lives.
        _main_module = sys.modules.get("__main__")
    exit_after(STALL_SECONDS)
    open_files.complete(finalizers_will_run=True)
    time.sleep(OUTPUT_SECONDS)
