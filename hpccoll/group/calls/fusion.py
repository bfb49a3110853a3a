"""`all_reduce_many`: short arrays travel together, in buckets of one dtype."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hpccoll.arrays.adapt import describe, note_write
from hpccoll.arrays.buffer import Buffer, check_writable, find_repeats, host_buffer
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.diagnostics.fingerprints import types_digest
from hpccoll.group.calls.call import Call
from hpccoll.group.calls.elementwise import Elementwise
from hpccoll.native.layout import BUCKET_BYTES
from hpccoll.native.post_layout import detail_of_lengths
from hpccoll.planning.extent import detail_of
from hpccoll.planning.planner import meeting
from hpccoll.planning.request import Request, check_request
from hpccoll.runtime.operation import Job
from hpccoll.runtime.post import Arguments
from hpccoll.runtime.staging import Stage

DEVICE_BUCKET_BYTES = 32 * BUCKET_BYTES


def check_bucket(buffer: Buffer, op: Any, algorithm: Any, size: int) -> Request:
    request = check_request("all_reduce", buffer, op, None, algorithm, size)
    return request._replace(call="all_reduce_many")


class FusedCall(Call):
    def __init__(
        self, endpoint: Endpoint, elementwise: Elementwise, arrays: Any, op: Any, algorithm: Any
    ) -> None:
        if not isinstance(arrays, Iterable) or hasattr(arrays, "shape") or isinstance(arrays, dict):
            raise TypeError(f"arrays must be a sequence of arrays, not {type(arrays).__name__}")
        listed = arrays if isinstance(arrays, Sequence) else list(arrays)
        buffers = [describe(array, f"arrays[{index}]") for index, array in enumerate(listed)]
        for index, buffer in enumerate(buffers):
            check_writable(buffer, f"arrays[{index}]")
        if len({buffer.on_device for buffer in buffers}) > 1:
            raise TypeError("arrays must all be host arrays, or all be device arrays")
        self._repeats = find_repeats(buffers)
        self._distinct = distinct = [b for i, b in enumerate(buffers) if i not in self._repeats]
        super().__init__(buffers, lambda: listed)
        self._endpoint = endpoint
        self._elementwise = elementwise
        size = endpoint.comm.size
        self._requests = [check_bucket(buffer, op, algorithm, size) for buffer in distinct]
        self._buckets = list(fill_buckets(distinct, self._requests))
        if self._requests:
            first = self._requests[0]
            self.as_posted = Arguments(
                "all_reduce_many", [*listed], listed, first.op, None, algorithm
            )

    def job(self) -> Job:
        return self._run(Stage(self._endpoint.comm, self.buffers))

    def fingerprint(self) -> int:
        sizes = [buffer.size for buffer in self._distinct]
        kinds = [
            (each.dtype.name, types_digest(each.op, None) or each.op) for each in self._requests
        ]
        return detail_of(sizes, kinds, self._repeats)

    def _run(self, stage: Stage) -> Job:
        yield from stage.ready()
        buffers = self._distinct
        for given in filter(None, self.buffers):
            note_write(given.array)
        if not buffers:  # the call still has to be checked against the other ranks'
            nothing = host_buffer(np.empty(0, np.uint8))
            yield from self._elementwise.call(meeting("all_reduce_many"), nothing, nothing).job()
        for indices in self._buckets:
            members = [buffers[index] for index in indices]
            request, lengths = self._requests[indices[0]], [member.size for member in members]
            pairs = []
            flat = members[0]
            if len(members) > 1 or not flat.is_plain:
                flat = stage.temporary(sum(lengths), request.dtype)
                bounds = np.cumsum([0, *lengths]).tolist()
                pairs = list(zip(map(flat.part, bounds, bounds[1:]), members, strict=True))
            yield from stage.copy(pairs)
            # Ranks must agree on the bucket's lengths and on the list. `post` hashes alike.
            repeats = itertools.chain.from_iterable(self._repeats.items())
            detail = detail_of_lengths((len(buffers), *lengths, *repeats))
            call = self._elementwise.call(request, flat, flat, detail)
            yield from call.run_plain(stage, flat, flat)
            yield from stage.copy([(member, part) for part, member in pairs])
            stage.release()


def fill_buckets(buffers: list[Buffer], requests: list[Request]) -> Iterator[list[int]]:
    """Yield indices. Only dtypes and lengths count, since layouts may differ between ranks."""
    for request in dict.fromkeys(requests):
        capacity = DEVICE_BUCKET_BYTES if request.on_device else BUCKET_BYTES
        indices = [index for index, other in enumerate(requests) if other == request]
        lengths = np.array([buffers[index].size for index in indices])
        for start, stop in bucket_bounds(lengths, capacity // request.dtype.itemsize):
            yield indices[start:stop]


def bucket_bounds(lengths: Any, capacity: int) -> Iterator[tuple[int, int]]:
    """Yield each bucket's first array, and the one after its last.

    An array that is longer than `capacity` is a bucket by itself.
    """
    ends = lengths.cumsum()
    start = filled = 0
    while start < len(ends):
        stop = max(int(ends.searchsorted(filled + capacity, "right")), start + 1)
        yield start, stop
        start, filled = stop, ends.item(stop - 1)
