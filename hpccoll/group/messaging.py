"""Checks point-to-point calls. They take no number, since only two ranks make them."""

from collections.abc import Hashable
from typing import Any

from hpccoll.arrays import scalars
from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import check_writable
from hpccoll.arrays.kinds import template_of
from hpccoll.engine.endpoint import Endpoint
from hpccoll.engine.operation import Job
from hpccoll.engine.point_to_point import Channel
from hpccoll.group.request import check_integer

TAGS = range(32768)

Queued = tuple[Job, Hashable]


class Messaging:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._ranks = range(endpoint.host.size)

    def send(self, x: Any, dest: Any, tag: Any, async_op: bool) -> Any:
        return self._submit(async_op, self._sending(x, dest, tag))

    def recv(self, x: Any, source: Any, tag: Any, async_op: bool) -> Any:
        return self._submit(async_op, self._receiving(x, "x", source, tag))

    def sendrecv(self, x: Any, dest: Any, out: Any, source: Any, tag: Any, async_op: bool) -> Any:
        receiving = self._receiving(out, "out", source, tag)
        if dest is not None and source is not None and out is not None:
            sent, target = describe(scalars.as_array(x), "x"), describe(out, "out")
            if sent.on_device == target.on_device and sent.shares_memory(target):
                raise ValueError(
                    "out overlaps x, so what arrives could overwrite what is being sent"
                )
        sending = self._sending(x, dest, tag)
        return self._submit(async_op, receiving, sending)

    def _submit(self, async_op: bool, *jobs: Queued) -> Any:
        work = self._endpoint.start(*jobs)
        return work if async_op else work.wait()

    def _sending(self, x: Any, dest: Any, tag: Any) -> Queued:
        self._endpoint.check_usable()
        tag = check_integer("tag", tag, TAGS)
        if dest is None:
            return _skipped(None)
        dest = check_integer("dest", dest, self._ranks)
        array = scalars.as_array(x)
        buffer = describe(array, "x")
        channel = Channel(self._endpoint, dest, tag)
        return channel.send(buffer, template_of(array, buffer)), ("send", dest, tag)

    def _receiving(self, x: Any, name: str, source: Any, tag: Any) -> Queued:
        self._endpoint.check_usable()
        tag = check_integer("tag", tag, TAGS)
        if source is None:
            return _skipped(x)
        source = check_integer("source", source, self._ranks)
        target = None if x is None else describe(x, name)
        if target is not None:
            check_writable(target, name)
        return Channel(self._endpoint, source, tag).receive(x, target), ("recv", source, tag)


def _skipped(result: Any) -> Queued:
    def job() -> Job:
        yield from ()
        return result

    return job(), "skipped"
