"""The handle on a call that has been started. Importing it does not start MPI."""

from __future__ import annotations

import sys
import traceback
from typing import TYPE_CHECKING, Any

from hpccoll.native import signals

if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Sequence

    from hpccoll.runtime.queues import QueuedRequest, Queues


class Work:
    """A call under way. Leave its arrays alone until it is done. Dropping it does not cancel it."""

    def __init__(self, queues: Queues, requests: Sequence[QueuedRequest]) -> None:
        self._queues = queues
        self._requests = requests  # the first holds the result

    def wait(self) -> Any:
        """Return the call's result, or raise its error. All other unfinished work advances too."""
        for request in self._requests:
            self._queues.wait(request)
        return self._requests[0].result

    def done(self) -> bool:
        """Advance unfinished work without blocking. If the call has failed, raise its error."""
        return all(self._queues.test(request) for request in self._requests)

    @signals.deferred
    def add_done_callback(self, callback: Callable[[Work], object]) -> None:
        """Call `callback(self)` once, on any thread, when the call has finished or failed.

        If it already has, that is done at once. What the callback raises is only printed.
        """
        if not callable(callback):
            raise TypeError(f"callback must be callable, not {type(callback).__name__}")

        @signals.deferred_to_end
        def call_back() -> None:
            try:
                callback(self)
            except BaseException:  # it belongs to no call of the thread that happens to be here
                sys.stderr.write(f"hpccoll: a done callback raised\n{traceback.format_exc()}")

        self._when_finished(call_back)

    def _when_finished(self, callback: Callable[[], None]) -> None:
        self._queues.when_finished(self._requests, callback)

    def _advance(self, block: bool) -> None:
        """Like `wait` or `done`, but leave the call's error to be raised by those."""
        for request in self._requests:
            self._queues.work_on(request, block)

    def __await__(self) -> Generator[None, None, Any]:
        while not self.done():
            yield  # asyncio runs its other tasks, and comes straight back
        return self.wait()


class FinishedWork(Work):
    """That of a call which was over before it had to be queued."""

    _requests = ()

    def __init__(self, queues: Queues, result: Any) -> None:
        self._queues = queues
        self._result = result

    def wait(self) -> Any:
        return self._result

    def done(self) -> bool:
        self._queues.advance_all()
        return True
