"""Calls that are made of several `Work`s, with computation in between.

They advance as single calls do: in any wait or `done()`, in the progress thread, and at exit. So
ranks may wait for them and for other calls in different orders.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, TypeAlias

from hpccoll.native import signals
from hpccoll.runtime import scheduler
from hpccoll.runtime.work import Work

Legs: TypeAlias = Generator[Work, Any, Any]  # yields each Work, and is sent that Work's result


class ChainedWork(Work):
    def __init__(self, chain: "Chain", legs: Legs) -> None:
        self._chain = chain
        self._legs: Legs | None = legs
        self._awaited: Work | None = None
        self._result: Any = None
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[], None]] = []

    def wait(self) -> Any:
        self._chain.run_through(self)
        if self._error is not None:
            raise self._error
        return self._result

    def done(self) -> bool:
        self._chain.poll()
        if self._error is not None:
            raise self._error
        return self._legs is None

    def _when_finished(self, callback: Callable[[], None]) -> None:
        with self._chain.calls_lock:
            if self._legs is not None:
                self._callbacks.append(callback)
                return
        callback()

    def _can_step(self) -> bool:
        return self._awaited is None or self._awaited._is_finished()

    @signals.deferred_to_end
    def _step(self) -> None:
        """Take the result of the present leg, and start the next."""
        assert self._legs is not None
        try:
            self._awaited = self._legs.send(None if self._awaited is None else self._awaited.wait())
        except StopIteration as end:
            self._result = end.value
            self._legs = self._awaited = None
        except Exception as error:
            self._error = error
            self._legs = self._awaited = None


class Chain:
    """Runs such calls one after another, in the order started.

    When a leg starts depends on timing, so nothing else may use a group on which later legs start.
    """

    def __init__(self, is_prompt: bool = False) -> None:
        self.is_prompt = is_prompt
        self._calls: deque[ChainedWork] = deque()
        self._turn = threading.Lock()  # not reentrant: a leg's own wait comes back to `advance`
        self.calls_lock = threading.Lock()

    @signals.deferred
    def start(self, legs: Legs) -> Work:
        call = ChainedWork(self, legs)
        with self.calls_lock:
            self._calls.append(call)
            scheduler.add(self)
        if not self.is_prompt:
            self._take_ready_steps()
        scheduler.progress_thread.attend_to(self)
        return call

    @signals.deferred
    def run_through(self, call: ChainedWork) -> None:
        while call._legs is not None:
            self._work_on_present_leg(block=True)

    @signals.deferred
    def poll(self) -> None:
        self._work_on_present_leg(block=False)

    def _work_on_present_leg(self, block: bool) -> None:
        scheduler.check_thread()
        with self._turn:
            awaited = self._calls[0]._awaited if self._calls else None
        if awaited is None:
            scheduler.run_until(lambda: True, None, block=False)
        else:
            awaited._advance(block)  # unlike the scheduler's turns, this can time out
        self._take_ready_steps()

    def advance(self, time_slice: float, is_waited_for: bool) -> bool:
        with scheduler.outside_own_wait():
            return self._take_ready_steps()

    def drop_unmatched(self) -> None:
        """Collectives are never given up."""

    def _take_ready_steps(self) -> bool:
        """Return whether there were any."""
        if not self._turn.acquire(blocking=False):
            return False
        callbacks: list[Callable[[], None]] = []
        has_stepped = False
        try:
            while self._calls and self._calls[0]._can_step():
                callbacks += self._step()
                has_stepped = True
        finally:
            self._turn.release()
        for callback in callbacks:
            callback()
        return has_stepped

    def _step(self) -> list[Callable[[], None]]:
        """Return the callbacks that are now due."""
        call = self._calls[0]
        scheduler.chaining_threads.append(threading.get_ident())
        try:
            call._step()
        finally:
            scheduler.chaining_threads.remove(threading.get_ident())
        if call._legs is not None:
            return []
        with self.calls_lock:
            self._calls.popleft()
            if not self._calls:
                scheduler.remove(self)
        return call._callbacks
