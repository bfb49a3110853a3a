"""Advances the unfinished work of all of a process's groups, from waits or from a thread.

Two ranks may wait for calls on different groups in different orders, so no wait may work on its
own call alone.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol, TypeAlias

from mpi4py import MPI

from hpccoll.native import signals
from hpccoll.native.layout import (
    BRIEF_NANOSECONDS,
    ONE_TRY,
    TIME_SLICE_NANOSECONDS,
    Process,
    Status,
)
from hpccoll.native.mpi import poll
from hpccoll_kernels import notices

Steps: TypeAlias = Iterator[None]  # yields wherever it would have to wait
_FINISHED = object()
NANOSECONDS = 1e9


class Operation:
    """Something that has to be waited for, and whose failure breaks its group."""

    label: str | None = None  # None stands for the group's current collective

    @property
    def can_be_dropped(self) -> bool:
        """Whether nothing is in flight, and perhaps nothing ever will be."""
        return False

    def advance(self, time_slice: float) -> bool:
        """Work on it for about `time_slice` seconds at most, and return whether it is done."""
        raise NotImplementedError

    def progress(self) -> int:
        """Return a number that changes whenever it gets further."""
        return 0

    def awaited(self) -> set[int]:
        """Return the peers that it is waiting for."""
        return set()


class CompiledOperation(Operation):
    """Compiled code does its work."""

    status: int = Status.WAITING
    resume: Callable[[int], int] | None = None  # takes the place of `step`, for a posted request

    def step(self, time_slice: int) -> int:
        """Work for that many nanoseconds, and return a `Status`."""
        raise NotImplementedError

    def advance(self, time_slice: float) -> bool:
        self.status = (self.resume or self.step)(int(time_slice * NANOSECONDS) or ONE_TRY)
        if self.status not in (Status.DONE, Status.WAITING, Status.DECLINED):
            raise self.failure(self.status)
        return self.status != Status.WAITING

    def failure(self, status: int) -> Exception:
        raise NotImplementedError


# A call is a generator of the operations that it needs, in turn, and returns the call's result.
# An exception in it, such as counts that turn out not to fit, fails only that call.
Job: TypeAlias = Generator[Operation, None, Any]


class ResultError(Exception):
    """The call has been made, so the ranks are in step, but this rank cannot take its result."""


class Failed(Operation):
    """What is already known to have failed."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def advance(self, time_slice: float) -> bool:
        raise self._error


def only(operation: Operation) -> Job:
    yield operation


def has_finished(steps: Steps) -> bool:
    return next(steps, _FINISHED) is _FINISHED


class Stepped(Operation):
    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def advance(self, time_slice: float) -> bool:
        return poll(lambda: has_finished(self._steps), time_slice)


TIME_SLICE_SECONDS = TIME_SLICE_NANOSECONDS / NANOSECONDS
BRIEF_SECONDS = BRIEF_NANOSECONDS / NANOSECONDS
AT_ONCE_SECONDS = 1e-6  # one spin, where several things are under way
WITHOUT_SPINNING = 0.0  # one try, where many are
# Long against the wait for the GIL between turns, and short enough to hand over to a waiter.
BACKGROUND_SECONDS = 0.005
BACKGROUND_PAUSE_SECONDS = 0.001
# How often the progress thread looks for work that nobody waits for, unless it is to be prompt.
LOOK_EVERY_SECONDS = 0.02
IDLE_LOOKS = 50  # after which it ends
UNMATCHED_SECONDS_AT_EXIT = 2.0
LONGEST_SLEEP_SECONDS = 0.3  # short of the time in which a peer's question must be answered

_posting: set["Posting"] = set()  # `post` keeps it
process = Process(time_slice=TIME_SLICE_NANOSECONDS, posting_groups=id(_posting))


class Posting(Protocol):
    """A group whose `post` has unfinished requests."""

    def is_attended(self) -> bool: ...

    def take_posted(self) -> None: ...


class Busy(Protocol):
    """A group with unfinished work."""

    is_prompt: bool  # the progress thread polls it without pause

    def advance(self, time_slice: float, is_waited_for: bool) -> bool:
        """Return whether it got any further."""

    def drop_unmatched(self) -> None: ...


_busy: dict[Busy, None] = {}
# A GPU is current per thread, so the progress thread has to be told of the program's.
prepare_thread: Callable[[], None] | None = None
chaining_threads: list[int] = []  # see `chain.py`


def is_chaining() -> bool:
    return threading.get_ident() in chaining_threads


def allows_threads() -> bool:
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


def add(group: Busy) -> None:
    _busy[group] = None
    _set_time_slice()


def remove(group: Busy) -> None:
    _busy.pop(group, None)
    _set_time_slice()


def is_busy() -> bool:
    return bool(_busy or _posting)


def _take_posted() -> None:
    for group in list(_posting):
        group.take_posted()


def _set_time_slice() -> None:
    process.time_slice = BRIEF_NANOSECONDS if _busy else TIME_SLICE_NANOSECONDS


def check_thread() -> None:
    if process.is_exclusive and process.threads_inside > 0:
        raise RuntimeError(
            "two threads are in hpccoll calls at once, which needs MPI_THREAD_MULTIPLE; "
            "MPI was started with a lower thread level"
        )


@contextlib.contextmanager
def outside_own_wait() -> Iterator[None]:
    """Let a wait make calls. Below MPI_THREAD_MULTIPLE, they would seem another thread's."""
    own_waits = process.threads_inside if process.is_exclusive else 0
    process.threads_inside -= own_waits
    try:
        yield
    finally:
        process.threads_inside += own_waits


def run_until(is_done: Callable[[], bool], waiter: Busy | None, block: bool) -> None:
    """If it blocks, it returns early when a signal's handler is due."""
    awake_since = time.monotonic()
    process.threads_inside += 1
    try:
        # Posted requests are spared a brief wait, or one that had come here would draw in all.
        spares_posted = block
        while not (block and is_done()):
            if not spares_posted:
                _take_posted()
            spares_posted, groups = False, list(_busy)
            is_alone = len(groups) == 1 and not _posting
            time_slice = TIME_SLICE_SECONDS if block and is_alone else BRIEF_SECONDS
            for group in groups:
                group.advance(time_slice, is_waited_for=waiter in (group, None))
            if not is_done():
                os.sched_yield()
            if not block or signals.are_due():
                return
            if time.monotonic() - awake_since >= TIME_SLICE_SECONDS and not is_done():
                notices.sleep_while_a_rank_compiles(LONGEST_SLEEP_SECONDS)
                awake_since = time.monotonic()
    finally:
        process.threads_inside -= 1


@signals.deferred
def finish_all(on_turn: Callable[[], None]) -> None:
    """Peers may be waiting for calls that this process started and never waited for."""
    deadline = time.monotonic() + UNMATCHED_SECONDS_AT_EXIT

    def is_done() -> bool:
        on_turn()
        if time.monotonic() > deadline:
            for group in list(_busy):
                group.drop_unmatched()
        return not is_busy()

    while not is_done():
        run_until(is_done, None, block=True)
        if signals.are_due():
            signals.run_handlers()


def forget_all() -> None:
    _busy.clear()
    _posting.clear()


class ProgressThread:
    """Finishes work that nobody waits for. It exists only while there has lately been some.

    Unless a group wants it prompt, it is never woken, so a call that is soon waited for costs
    nothing more. It then polls only while the work gets further.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._is_stopped = False
        self._lock = threading.RLock()
        self._wake_up = threading.Event()
        self._prepared_by: Callable[[], None] | None = None

    def attend_to(self, group: Busy) -> None:
        """Call it after `add`, for work that may be left unattended."""
        with self._lock:
            if (
                self._thread is None
                and is_busy()
                and not (process.is_exclusive or self._is_stopped)
            ):
                self._start()
        if group.is_prompt:
            self._wake_up.set()

    def stop(self) -> None:
        """No thread may be inside MPI when that is finalized."""
        with self._lock:
            thread, self._is_stopped = self._thread, True
        self._wake_up.set()
        if thread is not None and thread.ident != threading.get_ident():
            thread.join()

    def _start(self) -> None:
        self._prepared_by = None
        thread = threading.Thread(target=self._run, name="hpccoll-progress", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python is exiting, which finishes the work too
            thread.start()
            self._thread, process.has_progress_thread = thread, True

    def _run(self) -> None:
        idle_looks = 0
        while not self._is_stopped:
            # A node's ranks look at the same moments, so none spins until another's thread comes.
            self._wake_up.wait(LOOK_EVERY_SECONDS - time.monotonic() % LOOK_EVERY_SECONDS)
            self._wake_up.clear()
            with self._lock:
                # `post` takes no lock, so it must know first that the thread may end.
                process.has_progress_thread = idle_looks < IDLE_LOOKS
                idle_looks = 0 if is_busy() else idle_looks + 1
                if idle_looks > IDLE_LOOKS:
                    self._thread = None
                    return
            self._work()

    def _work(self) -> None:
        # After any progress it outlasts a peer's pause, so that the two come to work together.
        eager_until = 0.0
        while not self._is_stopped:
            for group in list(_posting):
                if not group.is_attended() and process.threads_inside == 0:
                    group.take_posted()
            if not (groups := list(_busy)):
                return
            is_prompt = any(group.is_prompt for group in groups)
            if process.threads_inside > 0:  # a waiter does the work, and needs the core
                if not is_prompt:
                    return
                time.sleep(BACKGROUND_PAUSE_SECONDS)
                continue
            is_eager = is_prompt or time.monotonic() < eager_until
            if self._advance(groups, BACKGROUND_SECONDS if is_eager else BRIEF_SECONDS):
                eager_until = time.monotonic() + 2 * LOOK_EVERY_SECONDS
            elif not is_eager:
                return

    def _advance(self, groups: list[Busy], seconds: float) -> bool:
        if prepare_thread is not None and prepare_thread is not self._prepared_by:
            self._prepared_by = prepare_thread
            prepare_thread()
        outcomes = [group.advance(seconds / len(groups), is_waited_for=False) for group in groups]
        return any(outcomes)


progress_thread = ProgressThread()
