"""Checks the collectives whose result has the shape of their input, singly or in buckets."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hpccoll.arrays import adapt, dtypes
from hpccoll.arrays.adapt import describe, note_write
from hpccoll.arrays.buffer import (
    NOTHING,
    Buffer,
    Template,
    check_apart,
    check_output,
    check_writable,
    find_repeats,
    host_buffer,
)
from hpccoll.diagnostics.fingerprints import types_digest
from hpccoll.group.calls import numbers
from hpccoll.group.calls.call import Call, Context, Stage, StagedCall, as_checked
from hpccoll.native.layout import BUCKET_BYTES
from hpccoll.planning.placement import detail_of
from hpccoll.planning.planner import Request, check_algorithm
from hpccoll.runtime.post import BUCKET, CALLS, MEETINGS, Arguments
from hpccoll.runtime.scheduler import Job

DEVICE_BUCKET_BYTES = 32 * BUCKET_BYTES


def check(context: Context, given: Arguments, like: Buffer | Template) -> Request:
    """Like `Context.check`, but the elements may be the records in which numbers travel."""
    kind = numbers.kind_of_record(like.dtype)
    if kind is None:
        return context.check(given, like)
    return numbers.check(context, given, kind)._replace(dtype=like.dtype)


def prepare(context: Context, given: Arguments) -> Call:
    if numbers.is_pair(given.x, given.op):
        return _on_pair(context, given)
    if numbers.is_number(given.x):
        return numbers.NumberCall(context, given)
    return _on_array(context, given)


def _on_pair(context: Context, given: Arguments) -> Call:
    if given.out is not None:
        raise TypeError("a (value, index) tuple gives a tuple, so out must be None")
    record = numbers.encode_pair(given.x)
    call = _on_array(context, given._replace(x=record, out=record.copy()))
    result_of, call.as_posted = call.result, None
    call.result = lambda: None if (result := result_of()) is None else numbers.decode_pair(result)
    return call


def _on_array(context: Context, given: Arguments) -> Call:
    """`x` may also be one of NumPy's narrower scalars."""
    x, out, rank = given.x, given.out, context.endpoint.host.rank
    array = adapt.as_array(x)
    source = describe(array, "x")
    request = check(context, given, source)
    is_meeting = given.collective in MEETINGS
    has_result = (request.collective != "reduce" or rank == request.root) and not is_meeting
    is_sole_source = request.collective == "broadcast" and rank == request.root
    # A scalar's result has a box of its own, so that a plan starts from `x` in every run.
    box = array.copy() if array is not x and out is None else None
    target = None
    if has_result and not is_sole_source:
        target = _check_target(source, out if box is None else box)

    def result() -> Any:
        if not has_result or out is not None:
            return out if has_result else None
        return x if box is None else box[()]

    is_first = request.collective == "exclusive_scan" and rank == 0
    kind = _FirstOfScan if is_first and source.on_device else StagedCall
    is_read = request.collective != "broadcast" or is_sole_source
    call = kind(context, given, request, source.nbytes, (source if is_read else None, target))
    call.result = result
    call.as_posted = as_checked(given, request) if array is x else None
    return call


def _check_target(source: Buffer, out: Any) -> Buffer:
    if out is None:
        check_writable(source, "x")
        return source
    target = describe(out, "out")
    check_output(target, source, source.size)
    check_apart(target, source)
    return target


class _FirstOfScan(StagedCall):
    """Rank 0 of an exclusive scan gets the op's identity, which `post` cannot write on a GPU."""

    def run_plain(self, stage: Stage, x: Buffer | None, out: Buffer | None) -> Job:
        assert out is not None
        yield from super().run_plain(stage, x, out)
        identities = np.full(out.size, dtypes.identity(self._given.op, self._dtype))
        yield from stage.copy([(out, host_buffer(identities))])


class FusedCall(Call):
    """An `all_reduce_many`. `post` cuts the buckets of host arrays, one dtype at a time."""

    def __init__(self, context: Context, given: Arguments) -> None:
        arrays = given.x
        if not isinstance(arrays, Iterable) or hasattr(arrays, "shape") or isinstance(arrays, dict):
            raise TypeError(f"arrays must be a sequence of arrays, not {type(arrays).__name__}")
        listed = arrays if isinstance(arrays, Sequence) else list(arrays)
        buffers = [describe(array, f"arrays[{index}]") for index, array in enumerate(listed)]
        for index, buffer in enumerate(buffers):
            check_writable(buffer, f"arrays[{index}]")
        if len({buffer.on_device for buffer in buffers}) > 1:
            raise TypeError("arrays must all be host arrays, or all be device arrays")
        if not buffers:  # otherwise these are checked with each array
            dtypes.check_op(given.op)
            check_algorithm(CALLS[given.collective].schedule, given.algorithm)
        super().__init__(buffers, lambda: listed)
        self._context, self._given = context, given
        self._repeats = find_repeats(buffers)
        distinct = [each for index, each in enumerate(buffers) if index not in self._repeats]
        self._members = group_by_request(context, given, distinct)
        # Other ranks may have posted the list as it is, unless it has repeats or several dtypes.
        self._detail = self.fingerprint() if self._repeats or len(self._members) > 1 else 0
        if buffers:
            first = as_checked(given, next(iter(self._members)))
            self.as_posted = first._replace(x=[*listed], out=listed)

    def job(self) -> Job:
        return self._run(Stage(self._context.endpoint.comm, self.buffers))

    def fingerprint(self) -> int:
        kinds = [
            (each.dtype.name, types_digest(each.op, None) or each.op) for each in self._members
        ]
        lengths = [[member.size for member in members] for members in self._members.values()]
        return detail_of(kinds, lengths, self._repeats)

    def _run(self, stage: Stage) -> Job:
        yield from stage.ready()
        for buffer in filter(None, self.buffers):
            note_write(buffer.array)
        if not self.buffers:  # the call still has to be checked against the other ranks'
            yield from self._context.post.job(Arguments(BUCKET, NOTHING, op="sum"))
        for request, members in self._members.items():
            if not request.on_device:
                yield from self._reduce_on_host(stage, request, members)
                continue
            for bucket in fill_buckets(members, request):
                yield from self._reduce_on_gpu(stage, request, bucket)

    def _reduce_on_host(self, stage: Stage, request: Request, members: list[Buffer]) -> Job:
        """`post` packs any strides, a bucket at a time, but converts no elements."""
        posted = [
            each if dtypes.travels_as_is(each.dtype) else stage.temporary(each.size, each.dtype)
            for each in members
        ]
        pairs = [pair for pair in zip(posted, members, strict=True) if pair[0] is not pair[1]]
        yield from stage.copy(pairs)
        arrays = [each._replace(dtype=request.dtype) for each in posted]
        given = as_checked(self._given, request)._replace(x=arrays)
        yield from self._context.post.job(given, self._detail)
        yield from stage.copy([(member, copy) for copy, member in pairs])

    def _reduce_on_gpu(self, stage: Stage, request: Request, members: list[Buffer]) -> Job:
        lengths, flat, pairs = [member.size for member in members], members[0], []
        if len(members) > 1 or not flat.is_plain:
            flat = stage.temporary(sum(lengths), request.dtype)
            bounds = np.cumsum([0, *lengths]).tolist()
            pairs = list(zip(map(flat.part, bounds, bounds[1:]), members, strict=True))
        yield from stage.copy(pairs)
        given = self._given._replace(collective=BUCKET)
        call = StagedCall(self._context, given, request, flat.nbytes, (flat, flat))
        call.detail = detail_of(len(self.buffers), lengths, self._repeats)
        yield from call.run_plain(stage, flat, flat)
        yield from stage.copy([(member, part) for part, member in pairs])
        stage.release()


def group_by_request(
    context: Context, given: Arguments, buffers: list[Buffer]
) -> dict[Request, list[Buffer]]:
    """Check each array of a call. Only those with the same request can share a bucket."""
    members: dict[Request, list[Buffer]] = {}
    for buffer in buffers:
        members.setdefault(context.check(given, buffer), []).append(buffer)
    return members


def fill_buckets(members: list[Buffer], request: Request) -> Iterator[list[Buffer]]:
    """Only dtypes and lengths count, since layouts may differ between ranks."""
    capacity = DEVICE_BUCKET_BYTES if request.on_device else BUCKET_BYTES
    bucket: list[Buffer] = []
    nbytes = 0
    for member in members:
        if bucket and nbytes + member.nbytes > capacity:
            yield bucket
            bucket, nbytes = [], 0
        bucket.append(member)
        nbytes += member.nbytes
    yield bucket
