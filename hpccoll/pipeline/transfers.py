"""Moves parcels between stages.

A lone array is one message. Anything else is a manifest, followed by one message per array.
"""

from __future__ import annotations

import io
import itertools
import pickle
from typing import TYPE_CHECKING, Any

import numpy as np

from hpccoll.arrays.libraries import is_tensor
from hpccoll.pipeline.orders import Pass, Shape
from hpccoll.pipeline.values import Parcel, is_array, members, private_copy, rebuild, transform

if TYPE_CHECKING:
    from hpccoll.group.process_group import ProcessGroup
    from hpccoll.runtime.work import Work

MANIFEST = np.dtype([("hpccoll pipeline manifest", np.uint8)])  # which no activation has

# Messages with one tag move one at a time, so those that can be under way together get their own.
TAG_COUNT = 32768
TAGS_PER_PARCEL = 8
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
                "a stage returned a tensor that needs a gradient inside a list, a dict or another "
                "object; it must return a tensor or a tuple"
            )
        return NotImplemented


class _Arrival:
    def __init__(self, group: ProcessGroup, source: int, tag: int) -> None:
        self._group = group
        self._source = source
        self._tag = tag
        self._opening = group.recv(None, source, tag=tag, async_op=True)
        self._parcel: Parcel | None = None  # with a `_Array` for each of `_arrays`
        self._arrays: list[Work] = []

    def advance(self) -> None:
        if self._parcel is None and self._opening.done():
            self._open()

    def wait(self) -> Parcel:
        parcel = self._parcel or self._open()
        if not self._arrays:
            return parcel
        arrived = (work.wait() for work in self._arrays)
        filled = [next(arrived) if item is _Array else item for item in members(parcel.value)]
        return Parcel(rebuild(parcel.value, iter(filled)), parcel.constants)

    def _open(self) -> Parcel:
        opening = self._opening.wait()
        if not (isinstance(opening, np.ndarray) and opening.dtype == MANIFEST):
            self._parcel = Parcel(opening)
            return self._parcel
        self._parcel = Parcel(*pickle.loads(opening.tobytes()))
        count = sum(member is _Array for member in members(self._parcel.value))
        self._arrays = [
            self._group.recv(None, self._source, tag=tag, async_op=True)
            for tag in _array_tags(self._tag, count)
        ]
        return self._parcel


class Transfers:
    """One call's sends and receives. Each is known by the pass that it follows or precedes."""

    def __init__(self, group: ProcessGroup, shape: Shape) -> None:
        self._group = group
        self._shape = shape
        self._arrivals: dict[Pass, _Arrival] = {}
        self._departures: dict[Pass, list[Work]] = {}
        self._kept: dict[Pass, Parcel] = {}  # between the chunks of a pipeline of one rank

    def post(self, work: Pass) -> None:
        producer = self._shape.producer(work)
        if producer and self._shape.ranks > 1:
            source = self._shape.rank_of(producer)
            self._arrivals[work] = _Arrival(self._group, source, self._tag(work))

    def take(self, work: Pass) -> Parcel:
        if self._shape.ranks == 1:
            return self._kept.pop(work)
        parcel = self._arrivals.pop(work).wait()
        if not _is_lone_array(parcel):  # so the next may have a manifest too, and arrays to post
            for arrival in self._arrivals.values():
                arrival.advance()
        return parcel

    def send(self, work: Pass, parcel: Parcel) -> None:
        consumer = self._shape.consumer(work)
        if consumer is None:
            return
        parcel = parcel._replace(value=private_copy(parcel.value))
        if self._shape.ranks == 1:
            self._kept[consumer] = parcel
            return
        dest = self._shape.rank_of(consumer)
        started = [
            self._group.send(array, dest, tag=tag, async_op=True)
            for tag, array in _messages(parcel, self._tag(consumer))
        ]
        # Polling delays the next pass, and inside a node the receiver seldom needs help.
        if self._group.num_nodes > 1 or len(self._departures) >= SENDS_LEFT_UNPOLLED:
            self._drop_finished_sends()
        self._departures[work] = started

    def settle(self, work: Pass) -> None:
        for send in self._departures.pop(work, ()):
            send.wait()

    def _drop_finished_sends(self) -> None:
        """Free their arrays. This also keeps the sends moving on a rank that never has to wait."""
        for work in list(self._departures):
            if not all(send.done() for send in self._departures[work]):
                return
            del self._departures[work]

    def _tag(self, consumer: Pass) -> int:
        """Parcels share a tag only within a lane, where both ends take microbatches in order."""
        lanes = DIRECTIONS * self._shape.chunks
        lane = DIRECTIONS * self._shape.chunk_of(consumer) + consumer.is_backward
        window = min(MICROBATCHES_UNDER_WAY, TAG_COUNT // (TAGS_PER_PARCEL * lanes)) or 1
        return ((consumer.microbatch % window) * lanes + lane) * TAGS_PER_PARCEL


def _is_lone_array(parcel: Parcel) -> bool:
    return is_array(parcel.value) and not parcel.constants


def _messages(parcel: Parcel, tag: int) -> list[tuple[int, Any]]:
    if _is_lone_array(parcel):
        return [(tag, parcel.value)]
    outline = transform(lambda member: _Array if is_array(member) else member, parcel.value)
    manifest = np.frombuffer(_ManifestPickler.dumps((outline, parcel.constants)), MANIFEST)
    arrays = [member for member in members(parcel.value) if is_array(member)]
    return [(tag, manifest), *zip(_array_tags(tag, len(arrays)), arrays, strict=True)]


def _array_tags(manifest_tag: int, count: int) -> list[int]:
    tags = range(manifest_tag + 1, manifest_tag + TAGS_PER_PARCEL)
    return list(itertools.islice(itertools.cycle(tags), count))
