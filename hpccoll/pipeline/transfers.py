"""Moves payloads between stages.

A lone array is one message. Anything else is a manifest, followed by one message per array.
"""

from __future__ import annotations

import io
import itertools
import pickle
from typing import TYPE_CHECKING, Any

import numpy as np

from hpccoll.arrays.libraries import is_tensor
from hpccoll.pipeline.schedule import Pass, Shape
from hpccoll.pipeline.values import Path, Payload, is_array, members, private_copy, replaced

if TYPE_CHECKING:
    from hpccoll.group.process_group import ProcessGroup
    from hpccoll.runtime.work import Work

MANIFEST = np.dtype([("hpccoll pipeline manifest", np.uint8)])  # which no activation has

# Messages with one tag move one at a time, so those that can be under way together get their own.
TAG_COUNT = 32768
TAGS_PER_PAYLOAD = 8
MICROBATCHES_UNDER_WAY = 32
DIRECTIONS = 2

SENDS_LEFT_UNPOLLED = 8


class _Array:
    """Stands in a manifest for an array that follows it."""


class _ManifestPickler(pickle.Pickler):
    @classmethod
    def dumps(cls, outline: object) -> bytes:
        content = io.BytesIO()
        cls(content).dump(outline)
        return content.getvalue()

    def reducer_override(self, thing: Any) -> Any:
        if is_tensor(thing) and thing.requires_grad:  # whose gradient would be lost in silence
            raise TypeError(
                "a stage returned a tensor that needs a gradient inside an object that is not a "
                "tuple, a list, a mapping or a dataclass"
            )
        return NotImplemented


class _Receive:
    def __init__(self, group: ProcessGroup, source: int, tag: int) -> None:
        self._group = group
        self._source = source
        self._tag = tag
        self._first_message = group.recv(None, source, tag=tag, async_op=True)
        self._payload: Payload | None = None  # with a `_Array` for each of `_arrays`
        self._arrays: dict[Path, Work] = {}

    def advance(self) -> None:
        if self._payload is None and self._first_message.done():
            self._read_first_message()

    def wait(self) -> Payload:
        payload = self._payload or self._read_first_message()
        if not self._arrays:
            return payload
        arrived = {path: work.wait() for path, work in self._arrays.items()}
        return payload._replace(value=replaced(payload.value, arrived))

    def _read_first_message(self) -> Payload:
        message = self._first_message.wait()
        if not (isinstance(message, np.ndarray) and message.dtype == MANIFEST):
            self._payload = Payload(message)
            return self._payload
        outline, constants, paths = pickle.loads(message.tobytes())
        self._payload = Payload(outline, constants)
        self._arrays = {
            path: self._group.recv(None, self._source, tag=tag, async_op=True)
            for path, tag in zip(paths, _array_tags(self._tag, len(paths)), strict=True)
        }
        return self._payload


class Transfers:
    """One call's sends and receives. Each is known by the pass that it follows or precedes."""

    def __init__(self, group: ProcessGroup, shape: Shape) -> None:
        self._group = group
        self._shape = shape
        self._receives: dict[Pass, _Receive] = {}
        self._sends: dict[Pass, list[Work]] = {}
        self._kept: dict[Pass, Payload] = {}  # between the chunks of a pipeline of one rank

    def post(self, work: Pass) -> None:
        producer = self._shape.producer(work)
        if producer and self._shape.ranks > 1:
            source = self._shape.rank_of(producer)
            self._receives[work] = _Receive(self._group, source, self._tag(work))

    def take(self, work: Pass) -> Payload:
        if self._shape.ranks == 1:
            return self._kept.pop(work)
        payload = self._receives.pop(work).wait()
        if not _is_lone_array(payload):  # so the next may have a manifest too, and arrays to post
            for receive in self._receives.values():
                receive.advance()
        return payload

    def send(self, work: Pass, payload: Payload) -> None:
        consumer = self._shape.consumer(work)
        if consumer is None:
            return
        payload = payload._replace(value=private_copy(payload.value))
        if self._shape.ranks == 1:
            self._kept[consumer] = payload
            return
        dest = self._shape.rank_of(consumer)
        started = [
            self._group.send(array, dest, tag=tag, async_op=True)
            for tag, array in _messages(payload, self._tag(consumer))
        ]
        # Polling delays the next pass, and inside a node the receiver seldom needs help.
        if self._group.num_nodes > 1 or len(self._sends) >= SENDS_LEFT_UNPOLLED:
            self._drop_finished_sends()
        self._sends[work] = started

    def wait_for_send(self, work: Pass) -> None:
        for send in self._sends.pop(work, ()):
            send.wait()

    def _drop_finished_sends(self) -> None:
        """Free their arrays. This also keeps the sends moving on a rank that never has to wait."""
        for work in list(self._sends):
            if not all(send.done() for send in self._sends[work]):
                return
            del self._sends[work]

    def _tag(self, consumer: Pass) -> int:
        """Tags repeat only within a channel, where both ends take microbatches in order."""
        channels = DIRECTIONS * self._shape.chunks
        channel = DIRECTIONS * self._shape.chunk_of(consumer) + consumer.is_backward
        window = min(MICROBATCHES_UNDER_WAY, TAG_COUNT // (TAGS_PER_PAYLOAD * channels)) or 1
        return ((consumer.microbatch % window) * channels + channel) * TAGS_PER_PAYLOAD


def _is_lone_array(payload: Payload) -> bool:
    return is_array(payload.value) and not payload.constants


def _messages(payload: Payload, tag: int) -> list[tuple[int, Any]]:
    if _is_lone_array(payload):
        return [(tag, payload.value)]
    arrays = {path: each for path, each in members(payload.value).items() if is_array(each)}
    outline = replaced(payload.value, dict.fromkeys(arrays, _Array))
    content = _ManifestPickler.dumps((outline, payload.constants, list(arrays)))
    manifest = np.frombuffer(content, MANIFEST)
    return [(tag, manifest), *zip(_array_tags(tag, len(arrays)), arrays.values(), strict=True)]


def _array_tags(manifest_tag: int, count: int) -> list[int]:
    tags = range(manifest_tag + 1, manifest_tag + TAGS_PER_PAYLOAD)
    return list(itertools.islice(itertools.cycle(tags), count))
