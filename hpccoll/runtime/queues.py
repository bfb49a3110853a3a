"""The scheduler's share of a group's unfinished calls: jobs, and what `post` has handed over.

Collectives form one queue, and run in the order started. Each peer, tag and direction of
point-to-point traffic forms another. The heads of all queues advance side by side, a few in each
turn, so that no call costs more for the number of others that are unfinished.
"""

import contextlib
import itertools
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

from hpccoll.diagnostics.watchdog import LOOK_EVERY_SECONDS, WaitTimer, Watchdog, warn
from hpccoll.errors import CollectiveTimeout, GroupBrokenError
from hpccoll.native import signals
from hpccoll.native.layout import Entry
from hpccoll.native.post_layout import COLLECTIVE_QUEUE
from hpccoll.runtime import scheduler
from hpccoll.runtime.scheduler import Job, Operation, ResultError
from hpccoll.runtime.work import PostedWork

COLLECTIVES = COLLECTIVE_QUEUE
BLOCKED_STREAMS = "blocked streams"  # the queue of the calls that only the GPU has yet to finish
QUEUES_PER_TURN = 8  # beside that of the call which is waited for
FEW_REQUESTS = 32  # the scheduler takes these over in less time than the pause in `is_attended`


class QueuedRequest:
    def __init__(self, job: Job | None, result: Any = None) -> None:
        self.job = job
        self.queue: Hashable = COLLECTIVES
        self.step: tuple[Operation, WaitTimer] | None = None  # the operation under way
        self.result = result
        self.error: BaseException | None = None
        self.callbacks: list[Callable[[], None]] = []

    def is_finished(self) -> bool:
        return self.job is None

    def finish(self, result: Any = None, error: BaseException | None = None) -> None:
        self.result, self.error = result, error
        self.job = self.step = None

    def take_callbacks(self) -> list[Callable[[], None]]:
        """They refer to this request, and such a cycle would keep the call's arrays alive."""
        callbacks, self.callbacks = self.callbacks, []
        return callbacks


class PostedQueue(Protocol):
    """See `compiled/post.py`."""

    def wait(self, work: PostedWork, blocks: bool, /) -> bool: ...

    def hand_over(self) -> list[tuple[PostedWork, Job, int]]: ...


class Queues:
    posted: PostedQueue

    def __init__(
        self,
        watchdog: Watchdog,
        entry: Entry,
        is_prompt: bool,
        queue_with_arrival: Callable[[], Hashable],
        on_refusal: Callable[[], None],
        on_failure: Callable[[BaseException, list[Any]], None],
    ) -> None:
        """`on_failure` also gets the unfinished jobs, whose memory must never be freed."""
        self.is_prompt = is_prompt
        self.has_reported_failure = False
        self._failure: BaseException | None = None
        self.waiting_thread: int | None = None
        self.is_interrupted = False  # a signal's handler is running in the middle of a wait
        self.when_idle: Callable[[], None] | None = None
        self._steps = 0  # grows whenever any call gets further
        self._on_the_clock: Hashable = None  # the queue whose wait can time out; None is all
        self._awaited: QueuedRequest | None = None
        self._collectives_callbacks = 0  # how many callbacks the unfinished collectives have
        self._next_idle_look = 0.0
        self._due_callbacks: list[Callable[[], None]] = []
        self._watchdog = watchdog
        self._entry = entry
        self._queue_with_arrival = queue_with_arrival
        self._on_refusal = on_refusal
        self._on_failure = on_failure
        self.table: OrderedDict[Hashable, deque[QueuedRequest]] = (
            OrderedDict()
        )  # next in turn first
        self._queues_lock = threading.RLock()  # held only for moments
        self.turn = threading.RLock()  # held by the thread that is advancing

    def is_idle(self) -> bool:
        """A call that `post` is in the middle of does not count: its group is in use."""
        has_posted = self._entry.posted_count and not self._entry.polling_thread
        return not (has_posted or self.table or self._entry.is_handing_over)

    def has_messages(self) -> bool:
        return len(self.table) > (COLLECTIVES in self.table) + (BLOCKED_STREAMS in self.table)

    def is_attended(self) -> bool:
        """Pause, to see if the program is working through many requests. It does that faster."""
        if self._entry.posted_count <= FEW_REQUESTS:
            return False
        visits = self._entry.visits
        time.sleep(scheduler.BACKGROUND_PAUSE_SECONDS)
        return self._entry.visits != visits

    def take_posted(self) -> None:
        """Take over the requests that `post` has left unfinished, unless it is polling them."""
        if self._entry.posted_count or self._entry.is_handing_over:
            self._take_posted()

    @signals.deferred
    def _take_posted(self) -> None:
        with self._queues_lock, self._keeping_post_out():
            self._entry.is_handing_over = True
            handed_over = self.posted.hand_over()
            for work, job, queue in handed_over:
                work._requests = (*work._requests, self._append(job, queue))
            for work, _, _ in handed_over:
                work._is_posted = False
            self._entry.is_handing_over = False

    @contextlib.contextmanager
    def _keeping_post_out(self) -> Iterator[None]:
        """It may go on queueing requests, but does not start to poll them."""
        with self._queues_lock:
            self._entry.schedulers_inside += 1
        try:
            yield
        finally:
            with self._queues_lock:
                self._entry.schedulers_inside -= 1

    def is_polled_by_this_thread(self) -> bool:
        return self._entry.polling_thread == threading.get_ident()

    def add(self, job: Job, queue: Hashable = COLLECTIVES) -> QueuedRequest:
        self.take_posted()
        return self._append(job, queue)

    def _append(self, job: Job, queue: Hashable) -> QueuedRequest:
        request = QueuedRequest(job)
        request.queue = queue
        with self._queues_lock:
            if self._failure is not None:  # the progress thread got there first
                request.finish(error=broken_by(self._failure))
                return request
            self.table.setdefault(queue, deque()).append(request)
            self._entry.is_queueing = COLLECTIVES in self.table
            scheduler.add(self)
        return request

    def get_going(self, requests: Sequence[QueuedRequest]) -> None:
        """Post what can be posted, for a caller that will not wait yet."""
        if not self.is_prompt:
            self._advance([request.queue for request in requests], scheduler.AT_ONCE_SECONDS, False)
        scheduler.progress_thread.attend_to(self)

    def watch_stream(self, job: Job) -> QueuedRequest:
        """The program may wait for the GPU and never come back, so this wait speaks for itself."""

        def report() -> None:
            if isinstance(request.error, CollectiveTimeout) and self.waiting_thread is None:
                warn(f"a CUDA stream may wait for ever, since {request.error}")

        request = self.add(job, BLOCKED_STREAMS)
        self.when_finished([request], report)
        self.get_going([request])
        return request

    def when_finished(
        self, requests: Sequence[QueuedRequest], callback: Callable[[], None]
    ) -> None:
        with self._queues_lock:
            for request in requests:
                if not request.is_finished():
                    request.callbacks.append(lambda: self.when_finished(requests, callback))
                    self._collectives_callbacks += request.queue == COLLECTIVES
                    return
        callback()

    def wait(self, request: QueuedRequest) -> Any:
        self.work_on(request, block=True)
        self._report(request)
        return request.result

    def test(self, request: QueuedRequest) -> bool:
        self.work_on(request, block=False)
        is_finished = request.is_finished()
        self._report(request)
        return is_finished

    def work_on(self, request: QueuedRequest, block: bool) -> None:
        if not (block and request.is_finished()):
            # Polling a standing receive is not waiting for it.
            on_the_clock = request.queue if block else COLLECTIVES
            self._run_until(request.is_finished, block, on_the_clock, request)

    def _report(self, request: QueuedRequest) -> None:
        if request.error is not None:
            raise self.to_report(request.error)

    def to_report(self, error: BaseException) -> BaseException:
        """What broke the group goes first, since its own `Work` may never be waited for."""
        if self._failure is None or self.has_reported_failure:
            return error
        self.has_reported_failure = True
        return self._failure

    def advance_all(self) -> None:
        """Give all groups' unfinished work a turn."""
        if scheduler.is_busy():
            self._run_until(lambda: True, block=False, on_the_clock=COLLECTIVES)

    def wait_for_all(self) -> None:
        self._run_until(self.is_idle, block=True, on_the_clock=None)

    @signals.deferred
    def _run_until(
        self,
        is_done: Callable[[], bool],
        block: bool,
        on_the_clock: Hashable,
        awaited: QueuedRequest | None = None,
    ) -> None:
        scheduler.check_thread()
        outer_wait = self.waiting_thread, self._on_the_clock, self._awaited
        self._awaited = awaited
        self.waiting_thread, self._on_the_clock = threading.get_ident(), on_the_clock
        self._entry.is_waited_for = True
        try:
            scheduler.run_until(is_done, self, block)
            while block and not is_done():
                self._run_signal_handlers()
                scheduler.run_until(is_done, self, block)
        except BaseException as error:
            if not is_done():  # an interrupt leaves the call half made
                self.fail(error, is_reported=True)
            raise
        finally:
            self.waiting_thread, self._on_the_clock, self._awaited = outer_wait
            self._entry.is_waited_for = self.waiting_thread is not None

    def _run_signal_handlers(self) -> None:
        was_interrupted, self.is_interrupted = self.is_interrupted, True
        try:
            signals.run_handlers()
        finally:
            self.is_interrupted = was_interrupted

    def advance(self, time_slice: float, is_waited_for: bool) -> bool:
        names = self._next_in_turn()
        share = time_slice if len(names) == 1 else scheduler.AT_ONCE_SECONDS
        if self._takes_several_turns():
            share = scheduler.WITHOUT_SPINNING
        return self._advance(names, share, is_waited_for)

    def _next_in_turn(self) -> list[Hashable]:
        awaited = self._awaited
        with self._queues_lock:
            names = list(itertools.islice(self.table, QUEUES_PER_TURN))
            for name in names:
                self.table.move_to_end(name)
            # Peers may need the collectives to go on, however many messages are unfinished.
            urgent: list[Hashable] = [awaited.queue, COLLECTIVES] if awaited else [COLLECTIVES]
            if self._takes_several_turns():  # a message should not wait for all of them
                urgent.append(self._queue_with_arrival())
            return [name for name in dict.fromkeys(urgent + names) if name in self.table]

    def _takes_several_turns(self) -> bool:
        return len(self.table) > QUEUES_PER_TURN

    def _advance(self, names: list[Hashable], time_slice: float, is_waited_for: bool) -> bool:
        if not self.turn.acquire(timeout=scheduler.BACKGROUND_PAUSE_SECONDS):
            return False
        steps = self._steps
        try:
            with self._keeping_post_out():
                if not self._entry.polling_thread:
                    self._advance_queues(names, time_slice, is_waited_for)
        except Exception as error:
            self._fail(error, is_reported=False)
        finally:
            self.turn.release()
        self._run_callbacks()
        if self.when_idle is not None and self.is_idle():
            when_idle, self.when_idle = self.when_idle, None
            when_idle()
        return self._steps != steps

    def _advance_queues(
        self, names: list[Hashable], time_slice: float, is_waited_for: bool
    ) -> None:
        awaited = self._awaited if is_waited_for else None
        was_finished = awaited is None or awaited.is_finished()
        for name in names:
            queue = self.table.get(name)
            while queue and self._advance_request(queue[0], name, time_slice, is_waited_for):
                if self._remove_head(name, queue) or is_waited_for:
                    break  # the waiter may want this very call, and not the next
            if awaited is not None and awaited.is_finished() and not was_finished:
                break

    def _run_callbacks(self) -> None:
        while self._due_callbacks:
            with self._queues_lock:
                callbacks, self._due_callbacks = self._due_callbacks, []
            with scheduler.outside_own_wait():
                for callback in callbacks:
                    callback()

    def _advance_request(
        self, request: QueuedRequest, name: Hashable, time_slice: float, is_waited_for: bool
    ) -> bool:
        while not request.is_finished():
            step = request.step  # a finalizer may finish the request at any moment
            if step is None:
                following = self._next_operation(request, name)
                request.step = None if following is None else (following, WaitTimer(following))
                # Only a collective's peers are sure to come, and so are worth polling for.
                self._steps += name == COLLECTIVES
                continue
            operation, timer = step
            progress = operation.progress()
            if operation.advance(time_slice):
                request.step = None
                self._steps += self._takes_several_turns()  # so that no pause comes between them
            elif not request.is_finished():
                if operation.progress() != progress:
                    self._steps += 1
                    self._keep_in_turn(name)
                is_awaited = is_waited_for and self._on_the_clock in (name, None)
                self._keep_watch(timer, is_awaited or self._is_awaited_elsewhere(name))
                return False
        return True

    def _keep_in_turn(self, name: Hashable) -> None:
        with self._queues_lock:
            if name in self.table:
                self.table.move_to_end(name, last=False)

    def _is_awaited_elsewhere(self, name: Hashable) -> bool:
        """A program that waits for a callback or a stream may never wait for the collective."""
        return name == BLOCKED_STREAMS or (name == COLLECTIVES and self._collectives_callbacks > 0)

    def _keep_watch(self, timer: WaitTimer, is_on_the_clock: bool) -> None:
        if not timer.is_due(is_on_the_clock):
            return
        if not is_on_the_clock and timer.operation.label is not None:
            # Such a look only reads the group's news, so one serves all its messages.
            if time.monotonic() < self._next_idle_look:
                return
            self._next_idle_look = time.monotonic() + LOOK_EVERY_SECONDS
        self._watchdog.look(timer)

    def _next_operation(self, request: QueuedRequest, name: Hashable) -> Operation | None:
        assert request.job is not None
        try:
            return next(request.job)
        except StopIteration as end:
            request.finish(end.value)
        except Exception as error:
            if name != COLLECTIVES:
                raise  # half a message may have been taken
            if not isinstance(error, ResultError):
                self._on_refusal()
            request.finish(error=error)
        return None

    def _remove_head(self, name: Hashable, queue: deque[QueuedRequest]) -> bool:
        """Return whether the queue is now gone."""
        with self._queues_lock:
            if self._failure is not None:
                return True
            callbacks = queue.popleft().take_callbacks()
            self._due_callbacks += callbacks
            if name == COLLECTIVES:
                self._collectives_callbacks -= len(callbacks)
            if queue:
                return False
            del self.table[name]
            self._entry.is_queueing = COLLECTIVES in self.table
            if not self.table:
                scheduler.remove(self)
            return True

    @signals.deferred
    def drop_unmatched(self) -> None:
        """Give up the receives that no message has come for."""
        with self.turn:
            for name, queue in list(self.table.items()):
                while queue and (step := queue[0].step) and step[0].can_be_dropped:
                    queue[0].finish()
                    if not self._remove_head(name, queue):
                        self._advance([name], scheduler.WITHOUT_SPINNING, False)
        self._run_callbacks()

    @signals.deferred
    def fail(self, error: BaseException, is_reported: bool) -> None:
        """Break the group. The calls under way get `error`, and those behind them its echo."""
        self._fail(error, is_reported)
        self._run_callbacks()

    def _fail(self, error: BaseException, is_reported: bool) -> None:
        with self.turn, self._queues_lock:
            self._entry.is_broken = True
            self.take_posted()
            self._failure = self._failure or error
            self.has_reported_failure |= is_reported
            queues = self.table.copy()
            self.table.clear()
            scheduler.remove(self)
            requests = [request for queue in queues.values() for request in queue]
            remains = [(request.job, request.step) for request in requests]
            heads = {queue[0] for queue in queues.values() if isinstance(error, Exception)}
            for request in requests:
                if not request.is_finished():
                    request.finish(error=error if request in heads else broken_by(error))
                self._due_callbacks += request.take_callbacks()
            self._on_failure(error, remains)


def broken_by(cause: BaseException) -> GroupBrokenError:
    error = GroupBrokenError(f"the group broke earlier, with {cause!r}")
    error.__cause__ = cause
    return error
