"""Checks point-to-point calls. They take no number, since only two ranks make them."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from hpccoll.arrays import scalars
from hpccoll.arrays.adapt import describe, note_write
from hpccoll.arrays.buffer import check_writable
from hpccoll.arrays.kinds import template_of
from hpccoll.arrays.libraries import is_tensor
from hpccoll.engine import signals
from hpccoll.engine.endpoint import Endpoint
from hpccoll.engine.host_call import failure
from hpccoll.engine.layout import Status
from hpccoll.engine.message_layout import LAST_TAG, Trait
from hpccoll.engine.operation import Failed, Job, only
from hpccoll.engine.point_to_point import Advance, Channel
from hpccoll.engine.queues import Ticket
from hpccoll.engine.shortcuts import decline
from hpccoll.engine.staging import Stage
from hpccoll.engine.work import Work
from hpccoll.group.dispatch import numpy_view
from hpccoll.group.request import check_integer

TAGS = range(LAST_TAG + 1)
TORCH = Trait.TORCH.value
ONLY_START = True

Queued = tuple[Job, Hashable]


class Messaging:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._ranks = range(endpoint.host.size)
        self.exchange: Callable[..., int] = decline  # the lean entry, once it has been loaded

    @signals.deferred
    def start(self, x: Any, dest: Any, out: Any, source: Any, tag: Any, name: str) -> Work:
        """Start a send and a receive, either of which may be skipped. `name` is that of `out`."""
        is_plain_send = out is None and source is None and type(dest) is type(tag) is int
        if is_plain_send and (work := self._start_lean_send(x, dest, tag)):
            return work
        return self._endpoint.start(*self._jobs(x, dest, out, source, tag, name, stays=False))

    def _start_lean_send(self, x: Any, dest: int, tag: int) -> Work | None:
        """After a stage's pass the caches are cold, and every line of Python is dear."""
        endpoint, queue = self._endpoint, ("send", dest, tag)
        self._load_lean_entry()
        if endpoint.queues.has(queue) or not endpoint.queues.turn.acquire(blocking=False):
            return None
        try:
            sent = _as_ndarray(x, "x")
            status = self.exchange(sent, dest, None, None, tag, _traits_of(x), ONLY_START)
            if status == Status.DONE:
                return Work(endpoint.queues, [Ticket(None)])
            if status == Status.DECLINED:
                return None
            rest = Advance(endpoint, endpoint.post_office.counter.outgoing, keeping=sent)
            job = only(rest if status == Status.WAITING else Failed(failure(endpoint.host, status)))
            return endpoint.start((job, queue))
        finally:
            endpoint.queues.turn.release()

    def _load_lean_entry(self) -> None:
        if self.exchange is decline:
            self.exchange = signals.deferred(self._endpoint.post_office.open_counter)()

    def complete(
        self, status: int, x: Any, dest: Any, out: Any, source: Any, tag: Any, name: str
    ) -> Any:
        """Take over a blocking call from the lean entry, and return what it received."""
        if status == Status.DECLINED:
            status = self._retry_on_views(x, dest, out, source, tag, name)
        if status == Status.DECLINED:
            return self._run(x, dest, out, source, tag, name)
        if status != Status.DONE:
            self._finish(status, dest, out, source, tag)
        return out

    @signals.deferred
    def _run(self, x: Any, dest: Any, out: Any, source: Any, tag: Any, name: str) -> Any:
        return self._endpoint.run_together(*self._jobs(x, dest, out, source, tag, name, stays=True))

    def _retry_on_views(self, x: Any, dest: Any, out: Any, source: Any, tag: Any, name: str) -> int:
        self._load_lean_entry()
        sent = None if dest is None else _as_ndarray(x, "x")
        is_scalar = isinstance(out, scalars.SCALAR_TYPES)  # whose view would be a copy
        target = None if source is None or is_scalar else _as_ndarray(out, name)
        if target is not None and target is not out:
            note_write(out)
        return self.exchange(sent, dest, target, source, tag, _traits_of(x))

    @signals.deferred
    def _finish(self, status: int, dest: Any, out: Any, source: Any, tag: int) -> None:
        endpoint = self._endpoint
        counter = endpoint.post_office.counter
        jobs: list[Queued] = []
        if source is not None:
            channel, stage = Channel(endpoint, source, tag), Stage(endpoint.comm, [])
            job = channel.go_on_receiving(counter.incoming, out, describe(out, "out"), stage)
            jobs.append((job, ("recv", source, tag)))
        if dest is not None:
            jobs.append((only(Advance(endpoint, counter.outgoing)), ("send", dest, tag)))
        endpoint.finish_exchange(status, *jobs)

    def _jobs(
        self, x: Any, dest: Any, out: Any, source: Any, tag: Any, name: str, stays: bool
    ) -> list[Queued]:
        """The first gives the result."""
        self._endpoint.check_usable()
        tag = check_integer("tag", tag, TAGS)
        jobs = [] if source is None else [self._receiving(out, name, source, tag, stays)]
        if source is None and (dest is None or out is not None):
            jobs.append(_skipped(out))
        if dest is not None:
            jobs.append(self._sending(x, dest, tag, stays))
        if dest is not None and source is not None and out is not None:
            sent, target = describe(scalars.as_array(x), "x"), describe(out, "out")
            if sent.on_device == target.on_device and sent.shares_memory(target):
                raise ValueError(
                    "out overlaps x, so what arrives could overwrite what is being sent"
                )
        return jobs

    def _sending(self, x: Any, dest: Any, tag: int, stays: bool) -> Queued:
        dest = check_integer("dest", dest, self._ranks)
        array = scalars.as_array(x)
        buffer = describe(array, "x")
        channel = Channel(self._endpoint, dest, tag)
        return channel.send(buffer, template_of(array, buffer), stays), ("send", dest, tag)

    def _receiving(self, x: Any, name: str, source: Any, tag: int, stays: bool) -> Queued:
        source = check_integer("source", source, self._ranks)
        target = None if x is None else describe(x, name)
        if target is not None:
            check_writable(target, name)
        return Channel(self._endpoint, source, tag).receive(x, target, stays), ("recv", source, tag)


def _traits_of(x: Any) -> int:
    return TORCH if type(x) is not np.ndarray and is_tensor(x) else 0


def _as_ndarray(x: Any, name: str) -> Any:
    return x if x is None or type(x) is np.ndarray else numpy_view(x, name)


def _skipped(result: Any) -> Queued:
    def job() -> Job:
        yield from ()
        return result

    return job(), "skipped"
