"""torch's `Work` and `Future`, on top of hpccoll's `Work`.

hpccoll's progress thread completes a future that nobody attends to, but takes its time. So a thread
that is about to block on one finishes the call itself: in `wait`, or as a backward pass ends.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from hpccoll.errors import CollectiveTimeout

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from hpccoll.runtime.work import Work

NO_GRAPH_TASK = -1


class _ThreadState(threading.local):
    is_in_callback = False


_thread = _ThreadState()


class CallbackOrder:
    """A future's callback may make collectives, as PowerSGD's do, and runs whenever the call ends.

    For all ranks to make them in the same order, a group's next collective waits for the callback.

    Attributes:
        pending: The group's futures that were given a callback, oldest first.
    """

    def __init__(self) -> None:
        self.pending: list[TorchFuture] = []

    def run_pending(self) -> None:
        while self.pending and not _thread.is_in_callback:
            self.pending.pop(0).complete()


class TorchWork(dist.Work):  # type: ignore[misc]
    """Calls under way, and the tensors that they fill."""

    def __init__(
        self,
        calls: Sequence[Work],
        outputs: list[torch.Tensor],
        order: CallbackOrder | None,
        unpack: Callable[[], None] | None = None,
        source: int | None = None,
    ) -> None:
        """`unpack` fills `outputs` from the calls' result. Messages have no `order`."""
        super().__init__()
        self.calls = calls
        self.outputs = outputs
        self.order = order
        self._is_on_gpu = bool(outputs) and outputs[0].is_cuda
        self._source = source
        self._future: weakref.ref[TorchFuture] | None = None  # a cycle would keep the tensors
        self._unpack = unpack
        if unpack is not None:
            self._unpacking = threading.Lock()
            if self._is_on_gpu:  # a later wait, on another stream, would not cover the copies
                self.wait()
                torch.cuda.current_stream(outputs[0].device).synchronize()
            else:
                calls[-1].add_done_callback(self._on_done)

    @property
    def has_to_unpack(self) -> bool:
        return self._unpack is not None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the calls. With CUDA tensors, it is the current stream that waits."""
        if timeout:  # to torch, zero is none
            self._poll_for(timeout.total_seconds())
        for call in self.calls:
            if self._is_on_gpu:
                call.block_current_stream()
            else:
                call.wait()
        self._fill_outputs()
        if self._future is not None and (future := self._future()) is not None:
            future.complete()
        return True

    synchronize = block_current_stream = wait

    def finish(self) -> None:
        """Wait until the outputs are valid on any stream."""
        for call in self.calls:
            call.wait()
        self._fill_outputs()

    def is_completed(self) -> bool:
        """A call that has failed is completed too."""
        try:
            return self._test()
        except Exception:
            return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            self._test()
        except Exception as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def source_rank(self) -> int:
        if self._source is None:
            raise ValueError("only a receive has a source rank")
        return self._source

    _source_rank = source_rank

    def get_future(self) -> TorchFuture:
        future = None if self._future is None else self._future()
        if future is None:
            future = TorchFuture(self)
            self._future = weakref.ref(future)
        return future

    def _on_done(self, _call: Work) -> None:
        with contextlib.suppress(Exception):  # `wait` raises it again
            self.finish()

    def _test(self) -> bool:
        is_done = all(call.done() for call in self.calls)
        if is_done:
            self._fill_outputs()
        return is_done

    def _poll_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._test():
            if time.monotonic() > deadline:
                raise CollectiveTimeout(f"the call is still unfinished after {seconds:g} s")
            os.sched_yield()

    def _fill_outputs(self) -> None:
        if self._unpack is not None:
            with self._unpacking:
                if self._unpack is not None:  # another thread may have been first
                    self._unpack()
                    self._unpack = None


class TorchFuture(torch.futures.Future):  # type: ignore[misc]
    def __init__(self, work: TorchWork) -> None:
        super().__init__(devices=list({each.device for each in work.outputs if each.is_cuda}))
        self._work = work
        self._completing = threading.Lock()  # held while the callbacks run, too
        is_in_backward = torch._C._current_graph_task_id() != NO_GRAPH_TASK
        is_ending_backward = is_in_backward and torch._C._current_autograd_node() is None
        if _thread.is_in_callback or is_ending_backward or not work.calls:
            # There is nothing left to overlap with, and this may be the progress thread itself.
            self.wait()
            return
        if is_in_backward:
            # This runs before DDP's own callback, which would block on the future in C++.
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)
        work.calls[-1].add_done_callback(lambda _: self.complete(blocking=False))

    def wait(self) -> Any:
        self.complete()
        return super().wait()

    def then(self, callback: Callable[[Any], Any]) -> Any:
        self._keep_in_order()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._keep_in_order()
        super().add_done_callback(callback)

    def complete(self, blocking: bool = True) -> None:
        """Finish the call, and run the callbacks. Not `blocking`, it yields to whoever is at it."""
        is_own_callback = _thread.is_in_callback and self.done()
        if is_own_callback or not self._completing.acquire(blocking):
            return
        try:
            if not self.done():
                self._set_outcome()
        finally:
            self._completing.release()

    def _set_outcome(self) -> None:
        was_in_callback = _thread.is_in_callback
        try:
            self._work.finish()
        except Exception as error:
            _thread.is_in_callback = True
            self.set_exception(error)
        else:
            _thread.is_in_callback = True
            self.set_result(self._work.outputs)
        finally:
            _thread.is_in_callback = was_in_callback

    def _keep_in_order(self) -> None:
        if self._work.order is not None and not _thread.is_in_callback:
            self._work.order.pending.append(self)
