"""What one rank's end means for the job, under `init` and `hpccoll run`.

Launchers kill a job when one process fails, so a rank that leaves waits for all the others first.
Only a crash aborts the job: an uncaught exception that did not come of another rank's leaving.
"""

import atexit
import contextlib
import faulthandler
import math
import os
import socket
import sys
import threading
import time
from enum import IntEnum
from typing import NoReturn

from mpi4py import MPI

from hpccoll.bootstrap.ending import finalizers, program_end, stalls
from hpccoll.bootstrap.ending.stalls import ExitTimer, exit_after, print_stacks
from hpccoll.config import CollectiveConfig
from hpccoll.diagnostics import exit_state
from hpccoll.errors import HpccollError


class Tag(IntEnum):
    ARRIVED = 0
    CRASHED = 1
    CLEANED_UP = 2


class ExitBarrier:
    """Making one is collective. Its messages are empty: the tag says it all."""

    def __init__(self) -> None:
        # Unlike `Dup`, `Split` does not call the copy callbacks of the program's attributes.
        self._comm = MPI.Intracomm(MPI.COMM_WORLD).Split()
        self.predecessor = (self._comm.rank - 1) % self._comm.size
        self._requests: list[MPI.Request] = []
        self._from_predecessor: MPI.Request | None = None
        self._cleaning_up: set[int] = set()

    def have_all_arrived(self) -> bool:
        """The first call is this rank's arrival."""
        if self._from_predecessor is None:
            comm = self._comm
            arrival = comm.Irecv(bytearray(), self.predecessor, Tag.ARRIVED)
            self._send(Tag.ARRIVED, (comm.rank + 1) % comm.size)
            self._requests += [arrival, comm.Ibarrier()]
            self._from_predecessor = arrival
        return MPI.Request.Testall(self._requests)

    def has_predecessor_arrived(self) -> bool:
        return self._from_predecessor is not None and self._from_predecessor.Get_status()

    def tell_all(self, tag: Tag) -> None:
        for peer in range(self._comm.size):
            if peer != self._comm.rank:
                self._send(tag, peer)

    def is_another_cleaning_up(self) -> bool:
        """Return whether a rank that has crashed has yet to finish its exit handlers."""
        status = MPI.Status()
        while message := self._comm.Improbe(MPI.ANY_SOURCE, MPI.ANY_TAG, status):
            message.Recv(bytearray())
            if status.tag == Tag.CRASHED:
                self._cleaning_up.add(status.source)
            elif status.tag == Tag.CLEANED_UP:
                self._cleaning_up.discard(status.source)
        return bool(self._cleaning_up)

    def _send(self, tag: Tag, peer: int) -> None:
        self._requests.append(self._comm.Isend(b"", peer, tag))


# What a rank with an uncaught exception allows for:
THREAD_SECONDS = 5.0  # its other threads to finish, or to write something
COLLECTIVE_SECONDS = 10.0  # a wait in hpccoll, so that one exit handler does not block the rest
STALL_SECONDS = 30.0  # a thread or an exit handler between two writes; it may be blocked in MPI
LAST_WORDS_SECONDS = 1.0  # other ranks to fail too, and the launcher to forward the output

OUTPUT_SECONDS = 0.1  # an abort can overtake the output that the launcher has yet to forward
POLL_SECONDS = 0.01

config = CollectiveConfig()
barrier: ExitBarrier | None = None
failure: BaseException | None = None  # that ended the program; `init` never sees a SystemExit
is_aborting = False

_owner: int | None = None  # a library must not decide how its host program ends
_exit_timer: ExitTimer | None = None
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
    if program_end.status_of(error):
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
        return f"exited with status {program_end.status_of(error)}"
    return f"failed on {socket.gethostname()} with {type(error).__name__}"


def say(what: str) -> None:
    """In one write, since launchers interleave the ranks'. The program may have closed stderr."""
    with contextlib.suppress(AttributeError, BrokenPipeError, ValueError):
        sys.stderr.write(f"hpccoll: rank {MPI.COMM_WORLD.rank} {what}\n")
        sys.stderr.flush()


def run_finalizers(error: BaseException | None) -> None:
    """One may block, which must not keep alive a job that has failed."""
    is_limited = error is not None and is_in_charge()
    if is_limited:
        exit_after(timeout())
    finalizers.run(error)
    if is_limited:
        faulthandler.cancel_dump_traceback_later()


def stop_exit_timer() -> None:
    if _exit_timer is not None:
        _exit_timer.stop()


def _check_for_failure() -> None:
    """The program has ended. Python will join its threads, and then run the exit handlers."""
    global failure, is_aborting, _exit_timer
    if _exit_timer is not None or not is_in_charge():
        return
    failure = program_end.uncaught_exception() or failure
    if failure is None:
        return
    if not is_crash(failure):
        _exit_timer = ExitTimer(timeout(), math.inf, _abort_stalled_exit)
    else:
        is_aborting, exit_state.longest_wait = True, COLLECTIVE_SECONDS
        _exit_timer = ExitTimer(STALL_SECONDS, _cleanup_limit(), _abort_stalled_exit)
        say(f"{describe(failure)}, so the job is ending")
        atexit.unregister(MPI.Finalize)  # it would never return, and so keep older handlers waiting
        if barrier is not None:
            barrier.tell_all(Tag.CRASHED)
    if not isinstance(failure, SystemExit):
        finalizers.flush()
        _limit_wait_for_threads(_exit_timer)


def _cleanup_limit() -> float:
    return max(timeout(), STALL_SECONDS)


def _limit_wait_for_threads(timer: ExitTimer) -> None:
    first_slice = THREAD_SECONDS if is_aborting else STALL_SECONDS
    writers = stalls.Writers(first_slice, STALL_SECONDS, _cleanup_limit())

    def keep_waiting() -> bool:
        timer.restart()  # the exit handlers' time has yet to begin
        if writers.are_at_work():
            return True
        for thread in stalls.awaited():
            say(f"stops waiting for its thread {thread.name!r}, which has not finished")
        return False

    stalls.limit_join(keep_waiting)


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
    abort(program_end.status_of(failure))


def finish_crash() -> None:
    """Ranks often fail together, and the first abort would cut the others' exit handlers short."""
    finalizers.run(failure)
    stop_exit_timer()
    if barrier is None:
        time.sleep(LAST_WORDS_SECONDS)
        return
    barrier.tell_all(Tag.CLEANED_UP)
    started = time.monotonic()
    while barrier.is_another_cleaning_up() or time.monotonic() - started < LAST_WORDS_SECONDS:
        time.sleep(POLL_SECONDS)


def abort(status: int) -> NoReturn:
    try:
        finalizers.complete(finalizers_will_run=False)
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
    finalizers.complete(finalizers_will_run=True)
    time.sleep(OUTPUT_SECONDS)
