"""The common case of `all_reduce_many`, with no Python per array: plain NumPy arrays of one dtype.

It makes the same calls as `FusedCall`, since other ranks may be taking that path.
"""

import ctypes
from collections.abc import Hashable
from typing import Any

import numpy as np

from hpccoll.arrays.buffer import host_buffer
from hpccoll.arrays.dtypes import REDUCIBLE
from hpccoll.engine.endpoint import Endpoint
from hpccoll.engine.layout import Bucket, Move
from hpccoll.group.call import Launcher
from hpccoll.group.dispatch import Dispatcher
from hpccoll.group.elementwise import Elementwise
from hpccoll.group.fusion import BUCKET_BYTES, bucket_bounds, bucket_detail, check_bucket
from hpccoll.group.memo import Memo


class LeanFusion:
    def __init__(
        self, endpoint: Endpoint, elementwise: Elementwise, dispatcher: Dispatcher
    ) -> None:
        self._endpoint = endpoint
        self._elementwise = elementwise
        self._launch = dispatcher.launch
        self._move_bucket = endpoint.shortcuts.builtin("move_bucket")
        self._memory = np.empty(BUCKET_BYTES, np.uint8)
        self._bucket = Bucket(address=self._memory.ctypes.data)
        self._launchers: Memo[Hashable, Launcher | None] = Memo()

    def run(self, arrays: list[Any], op: str, algorithm: Any) -> bool:
        """Return False, having done nothing, if this is not that case."""
        if not arrays or type(arrays[0]) is not np.ndarray or arrays[0].dtype not in REDUCIBLE:
            return False
        if not self._endpoint.queues.is_idle():  # an unfinished call may yet write these arrays
            return False
        dtype = arrays[0].dtype
        lengths = np.empty(len(arrays), np.int64)
        self._bucket.dtype, self._bucket.itemsize = id(dtype), dtype.itemsize
        if self._move(Move.MEASURE, arrays, lengths):
            return False

        for start, stop, elements in bucket_bounds(lengths, BUCKET_BYTES // dtype.itemsize):
            members = arrays[start:stop]
            if len(members) == 1:
                self._reduce(members[0], lengths[start:stop], len(arrays), op, algorithm)
                continue
            self._move(Move.PACK, members, None)
            flat = self._memory[: elements * dtype.itemsize].view(dtype)
            self._reduce(flat, lengths[start:stop], len(arrays), op, algorithm)
            self._move(Move.UNPACK, members, None)
        return True

    def _move(self, move: Move, arrays: list[Any], lengths: Any) -> int:
        self._bucket.move = move
        return self._move_bucket(ctypes.addressof(self._bucket), arrays, lengths)

    def _reduce(self, flat: Any, lengths: Any, array_count: int, op: str, algorithm: Any) -> None:
        key = (flat.dtype, op, algorithm, lengths.tobytes(), array_count)
        launcher = self._launchers.get(key)
        if launcher and self._launch(launcher, flat, flat):
            return
        buffer = host_buffer(flat)
        with self._endpoint.refusing_on_error():
            request = check_bucket(buffer, op, algorithm, self._endpoint.host.size)
            detail = bucket_detail(lengths, array_count)
            call = self._elementwise.call(request, buffer, buffer, detail)
        self._endpoint.run(call.job())
        self._launchers[key] = call.launcher()
