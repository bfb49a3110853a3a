"""`all_reduce_many`: short arrays travel together, in buckets of one dtype."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer, check_writable, host_buffer
from hpccoll.arrays.dtypes import REDUCIBLE
from hpccoll.engine.endpoint import Endpoint
from hpccoll.engine.extent import detail_of
from hpccoll.engine.layout import Bucket
from hpccoll.engine.operation import Job
from hpccoll.engine.staging import Stage
from hpccoll.group.call import Call, Launcher
from hpccoll.group.elementwise import Elementwise
from hpccoll.group.planner import meeting
from hpccoll.group.request import Request, check_request

BUCKET_BYTES = 1024 * 1024  # stays in the cache between packing, reducing and unpacking
DEVICE_BUCKET_BYTES = 32 * BUCKET_BYTES
MOST_LEAN_ARRAYS = 16_384
MOST_LAUNCHERS = 64


def _detail(lengths: Any, bucket_count: int) -> int:
    return detail_of(np.asarray(lengths, np.int64).tobytes(), bucket_count)


def _check_request(buffer: Buffer, op: Any, algorithm: Any, size: int) -> Request:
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
        super().__init__(buffers, lambda: listed)
        self._endpoint = endpoint
        self._elementwise = elementwise
        size = endpoint.comm.size
        self._requests = [_check_request(buffer, op, algorithm, size) for buffer in buffers]
        self._buckets = list(_fill_buckets(buffers, self._requests))

    def job(self) -> Job:
        return self._run(Stage(self._endpoint.comm, self.buffers))

    def fingerprint(self) -> int:
        sizes = [buffer.size for buffer in self.buffers if buffer]
        return detail_of(sizes, [(request.dtype.name, request.op) for request in self._requests])

    def _run(self, stage: Stage) -> Job:
        yield from stage.ready()
        buffers = [buffer for buffer in self.buffers if buffer]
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
            call = self._elementwise.call(request, flat, flat, _detail(lengths, len(self._buckets)))
            yield from call.run_plain(stage, flat, flat)
            yield from stage.copy([(member, part) for part, member in pairs])
            stage.release()


def _fill_buckets(buffers: list[Buffer], requests: list[Request]) -> Iterator[list[int]]:
    """Yield indices. Only dtypes and lengths count, since layouts may differ between ranks."""
    for request in dict.fromkeys(requests):
        capacity = DEVICE_BUCKET_BYTES if request.on_device else BUCKET_BYTES
        bucket: list[int] = []
        filled = 0
        for index, buffer in enumerate(buffers):
            if requests[index] != request:
                continue
            if bucket and filled + buffer.nbytes > capacity:
                yield bucket
                bucket, filled = [], 0
            bucket.append(index)
            filled += buffer.nbytes
        yield bucket


class LeanFusion:
    """The common case, with no Python per array: plain NumPy arrays that fill one bucket."""

    def __init__(
        self, endpoint: Endpoint, elementwise: Elementwise, launch: Callable[..., bool]
    ) -> None:
        self._endpoint = endpoint
        self._elementwise = elementwise
        self._launch = launch
        self._move = endpoint.shortcuts.builtin("move_bucket")
        self._memory = np.empty(BUCKET_BYTES, np.uint8)
        self._lengths = np.empty(MOST_LEAN_ARRAYS, np.int64)
        self._bucket = Bucket(
            address=self._memory.ctypes.data,
            capacity=BUCKET_BYTES,
            lengths=self._lengths.ctypes.data,
            most_arrays=MOST_LEAN_ARRAYS,
        )
        self._launchers: dict[tuple[object, ...], tuple[Launcher | None, Any]] = {}

    def run(self, arrays: list[Any], op: str, algorithm: Any) -> bool:
        """Return False, having done nothing, if this is not that case."""
        if not arrays or type(arrays[0]) is not np.ndarray or arrays[0].dtype not in REDUCIBLE:
            return False
        if not self._endpoint.queues.is_idle():  # an unfinished call may yet write these arrays
            return False
        dtype = arrays[0].dtype
        bucket, address = self._bucket, ctypes.addressof(self._bucket)
        bucket.dtype, bucket.itemsize, bucket.is_unpacking = id(dtype), dtype.itemsize, False
        if self._move(address, arrays):
            return False
        lengths = self._lengths[: len(arrays)]
        key = (dtype, op, algorithm, lengths.tobytes())
        launcher, flat = self._launchers.get(key, (None, None))
        if not (launcher and self._launch(launcher, flat, flat)):
            flat = self._memory[: bucket.elements * dtype.itemsize].view(dtype)
            buffer = host_buffer(flat)
            with self._endpoint.refusing_on_error():
                request = _check_request(buffer, op, algorithm, self._endpoint.comm.size)
                call = self._elementwise.call(request, buffer, buffer, _detail(lengths, 1))
            self._endpoint.run(call.job())
            if len(self._launchers) >= MOST_LAUNCHERS:
                self._launchers.clear()
            self._launchers[key] = (call.launcher(), flat)
        bucket.is_unpacking = True
        self._move(address, arrays)
        return True
