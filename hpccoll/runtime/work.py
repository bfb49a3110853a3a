"""The handle on a call that has been started. Importing it does not start MPI."""

from __future__ import annotations

import sys
import traceback
from typing import TYPE_CHECKING, Any

from hpccoll.native import signals

if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Sequence

    from hpccoll.runtime.gpu import GroupGpu
    from hpccoll.runtime.queues import QueuedRequest, Queues


class Work:
    """A call under way. Leave its arrays alone until it is done. Dropping it does not cancel it."""

    __slots__ = ("__weakref__", "_queues", "_requests")

    def __init__(self, queues: Queues, requests: Sequence[QueuedRequest]) -> None:
        self._queues = queues
        self._requests: Sequence[QueuedRequest] = requests  # the first holds the result

    def wait(self) -> Any:
        """Return the call's result, or raise its error. All other unfinished work advances too."""
        for request in self._requests:
            self._queues.wait(request)
        return self._requests[0].result

    def done(self) -> bool:
        """Advance unfinished work without blocking. If the call has failed, raise its error."""
        return all(self._queues.test(request) for request in self._requests)

    def block_current_stream(self) -> Any:
        """Return the result once the call is queued on the GPU, and have the current stream wait.

        Where the call needs the host to the end, this is `wait`.
        """
        return self.wait()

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

    def _is_finished(self) -> bool:
        return all(request.is_finished() for request in self._requests)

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


class PostedWork(Work):
    """`post` makes it, and fills its slots. It has no requests until they are handed over."""

    __slots__ = ("_is_posted", "_on_gpu", "_request", "_result")
    _is_posted: bool  # some of its requests are in `post`'s own queue
    _request: int | None  # the address of one, until their hand-over begins
    _result: Any
    _on_gpu: tuple[GroupGpu, Any] | None  # with `x`, once it has been handed over

    def wait(self) -> Any:
        if self._is_posted and not self._queues.posted.wait(self, True):
            self._hand_over()
        for request in self._requests:
            self._queues.wait(request)
        return self._result

    @signals.deferred
    def block_current_stream(self) -> Any:
        self._hand_over()
        has_callbacks = any(request.callbacks for request in self._requests)
        if self._on_gpu is None or has_callbacks:
            return self.wait()
        gpu, x = self._on_gpu
        gpu.state.undrained_work = id(self)
        try:
            self._queues.wait(self._requests[0])  # any others only watch a stream
        finally:
            gpu.state.undrained_work = 0
        self._requests = (*self._requests, self._queues.watch_stream(gpu.block(x)))
        return self._result

    def done(self) -> bool:
        if self._is_posted and self._queues.posted.wait(self, False):
            return not self._is_posted and super().done()
        self._hand_over()
        if not self._requests:
            self._queues.advance_all()
        return super().done()

    def _is_finished(self) -> bool:
        return not self._is_posted and super()._is_finished()

    def _when_finished(self, callback: Callable[[], None]) -> None:
        self._hand_over()
        super()._when_finished(callback)

    def _advance(self, block: bool) -> None:
        if self._is_posted and not self._queues.posted.wait(self, block):
            self._hand_over()
        super()._advance(block)

    def _hand_over(self) -> None:
        while self._is_posted:  # another thread may be polling it, for a time slice at most
            if self._queues.is_polled_by_this_thread():
                raise RuntimeError("a signal's handler cannot wait on the group that it interrupts")
            self._queues.take_posted()
