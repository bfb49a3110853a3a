"""Checks the collectives whose result has the shape of their input, singly or in buckets."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hpccoll.arrays import adapt, dtypes
from hpccoll.arrays.adapt import describe, note_write
from hpccoll.arrays.buffer import (
    Buffer,
    check_apart,
    check_output,
    check_writable,
    find_repeats,
    host_buffer,
)
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.diagnostics.fingerprints import types_digest
from hpccoll.group.calls.call import Call, EngineCall
from hpccoll.native.layout import BUCKET_BYTES
from hpccoll.native.post_layout import detail_of_lengths
from hpccoll.planning.device_program import DeviceTask
from hpccoll.planning.placement import Extent, detail_of
from hpccoll.planning.planner import Planner, meeting
from hpccoll.planning.request import Request, check_request
from hpccoll.runtime.operation import Job
from hpccoll.runtime.post import Arguments
from hpccoll.runtime.program_cache import Key
from hpccoll.runtime.staging import Stage


class Elementwise:
    def __init__(self, endpoint: Endpoint, planner: Planner) -> None:
        self._endpoint = endpoint
        self._planner = planner
        self._rank = endpoint.comm.rank
        self._size = endpoint.comm.size

    def prepare(
        self, collective: str, x: Any, out: Any, op: Any, root: Any, algorithm: Any
    ) -> Call:
        """`x` is an array, or a NumPy scalar that `Numbers` does not take."""
        array = adapt.as_array(x)
        source = describe(array, "x")
        request = check_request(collective, source, op, root, algorithm, self._size)
        is_root = self._rank == request.root
        has_result = collective != "reduce" or is_root
        # A scalar's result has a box of its own, so that a plan starts from `x` in every run.
        box = array.copy() if array is not x and out is None else None
        target = None
        if is_written(collective, is_root):
            target = _check_target(source, out if box is None else box)

        def result() -> Any:
            if not has_result or out is not None:
                return out if has_result else None
            return x if box is None else box[()]

        call = self.call(request, source, target)
        call.result = result
        planned: Call = call
        if collective == "exclusive_scan" and self._rank == 0 and target is not None:
            identity = dtypes.identity(request.op or "", request.dtype)
            planned = _FirstOfScan(self._endpoint, call, target, identity)
        if array is x:
            planned.as_posted = Arguments(
                collective, x, out, request.op, request.root, request.algorithm
            )
        return planned

    def on_record(self, request: Request, record: Any, op: Any, algorithm: Any) -> Call:
        """Work in place on an array of hpccoll's own. `op` and `algorithm` are as given."""
        buffer = host_buffer(record)
        call = self.call(request, buffer, buffer)
        key = Key(request.collective, op, algorithm, record.dtype)
        call.on_start = lambda: self.cache(key, request, buffer.size)
        return call

    def call(self, request: Request, x: Buffer, out: Buffer | None, detail: int = 0) -> EngineCall:
        program = self._planner.program(request, x.nbytes)
        task = program.task
        extent = Extent(x.nbytes // task.dtype.itemsize, detail=detail)
        source, target = x if task.input_chunks else None, out if task.output_chunks else None
        return EngineCall(self._endpoint, program, extent, source, target)

    def cache(self, key: Key, request: Request, count: int, identity: Any = None) -> None:
        """File the program for `count` elements, and for all counts like it. No call is running."""
        program = self._planner.program(request, count * request.dtype.itemsize)
        if isinstance(program, DeviceTask):
            program = self._endpoint.gpu.program_for(program)
        self._endpoint.host.reserve(program)
        units = request.dtype.itemsize // program.task.dtype.itemsize
        counts = self._planner.counts_like(request, count)
        self._endpoint.program_cache.add(key, request.root, counts, units, program, None, identity)


def is_written(collective: str, is_root: bool) -> bool:
    return not is_root if collective == "broadcast" else is_root or collective != "reduce"


def _check_target(source: Buffer, out: Any) -> Buffer:
    if out is None:
        check_writable(source, "x")
        return source
    target = describe(out, "out")
    check_output(target, source, source.size)
    check_apart(target, source)
    return target


class _FirstOfScan(Call):
    """Rank 0 of an exclusive scan only sends, and its result is the op's identity."""

    def __init__(self, endpoint: Endpoint, scan: EngineCall, target: Buffer, identity: Any) -> None:
        super().__init__([scan.buffers[0], target], scan.result)
        self._endpoint = endpoint
        self._scan = scan
        self._identity = identity

    @property
    def targets(self) -> Sequence[Buffer | None]:
        return self.buffers[1:]

    def job(self) -> Job:
        stage = Stage(self._endpoint.comm, self.buffers)

        def body(source: Buffer | None, target: Buffer | None) -> Job:
            assert target is not None
            yield from self._scan.run_plain(stage, source, None)
            if target.on_device:
                identities = host_buffer(np.full(target.size, self._identity))
                yield from stage.copy([(target, identities)])
            else:
                target.owner[...] = self._identity

        x, out = self.buffers
        return stage.run(x, out, body, is_elementwise=True)

    def fingerprint(self) -> int:
        return self._scan.fingerprint()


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
