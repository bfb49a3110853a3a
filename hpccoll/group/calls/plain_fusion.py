"""The common case of `all_reduce_many`, with no Python per array: plain NumPy arrays of one dtype.

It makes the same calls as `FusedCall`, since other ranks may be taking that path.
"""

import ctypes
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpccoll.arrays.buffer import host_buffer
from hpccoll.arrays.dtypes import REDUCIBLE, DType
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.group.calls.dispatch import Dispatcher
from hpccoll.group.calls.elementwise import Elementwise
from hpccoll.group.calls.fusion import bucket_bounds, bucket_detail, check_bucket
from hpccoll.native import signals
from hpccoll.native.entry_layout import Bucket, Move
from hpccoll.native.layout import BUCKET_BYTES
from hpccoll.native.post_layout import DECLINED
from hpccoll.planning.planner import Memo

MEASURE, PACK, UNPACK = Move.MEASURE.value, Move.PACK.value, Move.UNPACK.value


@dataclass
class _Part:
    """One bucket of a call."""

    members: slice
    flat: Any  # where they are packed, or None for an array that travels alone
    detail: int


class PlainFusion:
    def __init__(
        self, endpoint: Endpoint, elementwise: Elementwise, dispatcher: Dispatcher
    ) -> None:
        self._endpoint = endpoint
        self._elementwise = elementwise
        self._attempt = dispatcher.attempt
        self._move_bucket = endpoint.program_cache.builtin(
            "runtime.compiled.entry", "move_bucket", endpoint.program_cache.entry
        )
        shared = endpoint.host.fifos.bucket() if endpoint.host.fifos else None
        self._memory = np.empty(BUCKET_BYTES, np.uint8) if shared is None else shared
        self._bucket = Bucket(address=self._memory.ctypes.data)
        self._bucket_address = ctypes.addressof(self._bucket)
        self._parts: Memo[Hashable, list[_Part]] = Memo()
        self._last_apart: object = None
        self._is_in_use = False

    def run(self, arrays: list[Any], op: str, algorithm: Any) -> bool:
        """Return False, having done nothing, if this is not that case."""
        if self._is_in_use:  # there is one bucket, and a signal's handler may come at any moment
            return False
        try:
            self._is_in_use = True
            return self._run(arrays, op, algorithm)
        finally:
            self._is_in_use = False

    def _run(self, arrays: list[Any], op: str, algorithm: Any) -> bool:
        if not arrays or type(arrays[0]) is not np.ndarray or arrays[0].dtype not in REDUCIBLE:
            return False
        if not self._endpoint.queues.is_idle():  # an unfinished call may yet write these arrays
            return False
        self._endpoint.check_usable()  # or the bucket may be gone
        dtype = arrays[0].dtype
        measures = np.empty((2, len(arrays)), np.int64)
        lengths = measures[0]
        self._bucket.dtype, self._bucket.itemsize = id(dtype), dtype.itemsize
        if self._move(MEASURE, arrays, measures) or self._overlap(measures, dtype):
            return False

        key = (dtype, op, algorithm, lengths.tobytes())
        parts = self._parts.get(key)
        if parts is None:
            parts = self._parts[key] = self._cut(lengths, dtype)
        # An exception between two buckets would leave the ranks out of step, and none the wiser.
        reduce_parts = self._reduce_parts if len(parts) == 1 else self._reduce_several_parts
        reduce_parts(parts, arrays, op, algorithm)
        return True

    def _reduce_parts(self, parts: list[_Part], arrays: list[Any], op: str, algorithm: Any) -> None:
        for part in parts:
            members = arrays[part.members]
            flat = members[0] if part.flat is None else part.flat
            if part.flat is not None:
                self._move(PACK, members, None)
            arguments = ("all_reduce_many", flat, None, op, None, algorithm, False, part.detail)
            if self._attempt(*arguments) is DECLINED:
                self._reduce(flat, part.detail, op, algorithm)
            if part.flat is not None:
                self._move(UNPACK, members, None)

    _reduce_several_parts = signals.deferred(_reduce_parts)

    def _overlap(self, measures: Any, dtype: DType) -> bool:
        """The arrays are mostly those of the call before, and then need no sorting."""
        if (seen := (measures.tobytes(), dtype.itemsize)) == self._last_apart:
            return False
        lengths, starts = measures[:, measures[1].argsort()]
        if (starts[:-1] + lengths[:-1] * dtype.itemsize > starts[1:]).any():
            return True
        self._last_apart = seen
        return False

    def _cut(self, lengths: Any, dtype: DType) -> list[_Part]:
        parts = []
        for start, stop, elements in bucket_bounds(lengths, BUCKET_BYTES // dtype.itemsize):
            is_alone = stop - start == 1
            flat = None if is_alone else self._memory[: elements * dtype.itemsize].view(dtype)
            detail = bucket_detail(lengths[start:stop], len(lengths))
            parts.append(_Part(slice(start, stop), flat, detail))
        return parts

    def _move(self, move: int, arrays: list[Any], measures: Any) -> int:
        self._bucket.move = move
        return self._move_bucket(self._bucket_address, arrays, measures)

    @signals.deferred
    def _reduce(self, flat: Any, detail: int, op: str, algorithm: Any) -> None:
        buffer = host_buffer(flat)
        with self._endpoint.refusing_on_error():
            request = check_bucket(buffer, op, algorithm, self._endpoint.host.size)
            call = self._elementwise.call(request, buffer, buffer, detail)
        self._endpoint.run(call.job())
