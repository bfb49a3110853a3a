"""Checks the collectives that deal out or join blocks of rows, and the distributed transpose."""

import itertools
import math
from collections.abc import Generator, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpccoll.arrays import adapt
from hpccoll.arrays.adapt import describe, template_of
from hpccoll.arrays.buffer import (
    Buffer,
    Template,
    check_apart,
    check_counts,
    check_output,
    divide_rows,
    host_buffer,
    rows_of,
)
from hpccoll.arrays.devices import Streams
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.group.calls.call import Call, EngineCall, Resolution
from hpccoll.native.cuda import new_array
from hpccoll.native.post_layout import detail_of_lengths
from hpccoll.planning.placement import Blocks, Extent, extent_of_blocks
from hpccoll.planning.planner import AnyProgram, Memo, Planner
from hpccoll.planning.request import Request, check_integer, check_request
from hpccoll.runtime.operation import Job, Operation
from hpccoll.runtime.post import CALLS, Arguments, Exchange
from hpccoll.runtime.staging import Stage

COUNT_DTYPE = np.dtype(np.int64)


def agreed_lengths(
    split: int, concat: int, shape: Sequence[int], pieces: Sequence[int]
) -> tuple[int, ...]:
    """Ranks' shapes may differ along `concat` alone. `post` hashes the same lengths."""
    return split, concat, *shape[:concat], 0, *shape[concat + 1 :], *pieces


class Operands(NamedTuple):
    request: Request
    template: Template  # of x, or in a scatter of the root's
    x: Buffer | None
    out: Any
    return_counts: bool = False
    streams: Streams | None = None  # at the call, if the result may be a GPU's

    def target(self, shape: tuple[int, ...]) -> tuple[Any, Buffer]:
        """Return `out` and its buffer, or else a new result of that shape."""
        if self.out is None:
            return new_array(self.template._replace(shape=shape), self.streams)
        return self.out, describe(self.out, "out")


class Rows:
    def __init__(self, endpoint: Endpoint, planner: Planner) -> None:
        self._endpoint = endpoint
        self._planner = planner
        self._rank = endpoint.comm.rank
        self._size = endpoint.comm.size
        self._extents: Memo[Hashable, Extent] = Memo()

    def operands(
        self, collective: str, x: Any, out: Any, op: Any, root: Any, algorithm: Any
    ) -> Operands:
        array = adapt.as_array(x)
        source = describe(array, "x")
        request = check_request(collective, source, op, root, algorithm, self._size)
        streams = Stage(self._endpoint.comm, [source]).streams() if source.on_device else None
        return Operands(request, template_of(array, source), source, out, streams=streams)

    def join(self, operands: Operands, counts: Any) -> Resolution:
        """Prepare an all-gather or a gather."""
        rows = rows_of(operands.template)
        if isinstance(counts, str):
            if counts != "auto":
                raise ValueError(f"counts must be a sequence of integers or 'auto', not {counts!r}")
            return self._join_after_exchange(*self.before_exchange(operands), rows)
        counts = (
            [rows] * self._size if counts is None else check_counts("counts", counts, self._size)
        )
        if counts[self._rank] != rows:
            raise ValueError(f"counts gives this rank {counts[self._rank]} rows, but x has {rows}")
        return self.call(operands, counts, counts)

    def all_to_all(self, operands: Operands, send_counts: Any, recv_counts: Any) -> Resolution:
        sent = divide_rows("send_counts", send_counts, rows_of(operands.template), self._size)
        if recv_counts is None:
            return self._all_to_all_after_exchange(*self.before_exchange(operands), sent)
        received = check_counts("recv_counts", recv_counts, self._size)
        if sent[self._rank] != received[self._rank]:
            raise ValueError(
                f"this rank sends itself {sent[self._rank]} rows, "
                f"but recv_counts expects {received[self._rank]}"
            )
        return self.call(operands, sent, received)

    def split(self, operands: Operands, counts: Any) -> Call:
        """Prepare a reduce-scatter."""
        counts = divide_rows("counts", counts, rows_of(operands.template), self._size)
        return self.call(operands, counts, counts)

    def lay_out_exchange(self, exchange: Exchange) -> tuple[AnyProgram, Extent]:
        """It gives each rank one count from each."""
        ones = [1] * self._size
        return self.lay_out(Request(exchange.call, exchange.schedule, COUNT_DTYPE), (), ones, ones)

    def before_exchange(self, operands: Operands) -> tuple[Operands, Job]:
        """Note what is queued on the GPU now: the exchange may end under another current stream."""
        x = operands.x
        if x is None or not x.on_device:
            return operands, self.queued_work(None, None)
        return operands._replace(x=x._replace(stream=None)), self.queued_work(x, operands.out)

    def queued_work(self, x: Buffer | None, out: Any) -> Job:
        target = None if out is None else describe(out, "out")
        on_gpu = [buffer for buffer in (x, target) if buffer and buffer.on_device]
        return Stage(self._endpoint.comm, on_gpu).ready()

    def exchange(
        self, operands: Operands, counts: list[int]
    ) -> Generator[Operation, None, list[int]]:
        ours, theirs = np.array(counts, COUNT_DTYPE), np.empty(self._size, COUNT_DTYPE)
        exchange = CALLS[operands.request.call].exchange
        assert exchange is not None
        buffers = host_buffer(ours), host_buffer(theirs)
        yield from EngineCall(self._endpoint, *self.lay_out_exchange(exchange), *buffers).job()
        return list(theirs.tolist())

    def _join_after_exchange(
        self, operands: Operands, queued_work: Job, rows: int
    ) -> Generator[Operation, None, Call]:
        yield from queued_work
        counts = yield from self.exchange(operands, [rows])
        return self.call(operands, counts, counts)

    def _all_to_all_after_exchange(
        self, operands: Operands, queued_work: Job, sent: list[int]
    ) -> Generator[Operation, None, Call]:
        yield from queued_work
        received = yield from self.exchange(operands, sent)
        return self.call(operands, sent, received)

    def lay_out(
        self,
        request: Request,
        row_shape: tuple[int, ...],
        sent: Sequence[int],
        received: Sequence[int],
        agreed: tuple[int, ...] | None = None,
    ) -> tuple[AnyProgram, Extent]:
        """`agreed` are the axes and lengths that the ranks must agree on, if not those of rows."""
        row_bytes = math.prod(row_shape) * request.dtype.itemsize
        is_ragged = request.collective == "all_to_all"
        program = self._planner.program(request, 0 if is_ragged else sum(sent) * row_bytes)
        key = (program, row_shape, tuple(sent), tuple(received), agreed)
        extent = self._extents.get(key)
        if extent is None:
            row_units = row_bytes // program.task.dtype.itemsize
            blocks = Blocks([n * row_units for n in sent], [n * row_units for n in received])
            of_rows = agreed_lengths(0, 0, (0, *row_shape), () if is_ragged else sent)
            detail = detail_of_lengths(agreed or of_rows)
            extent = self._extents[key] = extent_of_blocks(program.task, blocks, detail)
        return program, extent

    def call(self, operands: Operands, sent: Sequence[int], received: Sequence[int]) -> EngineCall:
        """`sent` and `received` are the rows of every rank's block. Only all-to-all's differ."""
        request, template, x, _, return_counts, _ = operands
        row_shape = template.shape[1:]
        program, extent = self.lay_out(request, row_shape, sent, received)
        task = program.task
        posted = self.as_posted(operands, sent, received)
        if not task.output_chunks:
            no_result = (None, None) if return_counts else None
            call = EngineCall(self._endpoint, program, extent, x, None, lambda: no_result)
            call.as_posted = posted
            return call

        rows = sum(received[task.output_chunks.start : task.output_chunks.stop])
        out, target = operands.target((rows, *row_shape))
        check_output(target, template, rows * math.prod(row_shape))
        if x is not None:
            own_row = 0 if request.collective == "all_to_all" else sum(sent[: self._rank])
            check_apart(target, x, own_row * math.prod(row_shape) * request.dtype.itemsize)

        def result() -> Any:
            return (out, list(received)) if return_counts else out

        call = EngineCall(self._endpoint, program, extent, x, target, result)
        call.as_posted = posted._replace(out=out)
        return call

    def as_posted(
        self, operands: Operands, sent: Sequence[int], received: Sequence[int]
    ) -> Arguments:
        request, template, x, _, return_counts, _ = operands
        if x is None:  # off a scatter's root, where only the shape is read
            array = np.broadcast_to(np.empty((), template.dtype), template.shape)
        else:
            array = x.array
        given = (request.call, array, None, request.op, request.root, request.algorithm)
        return Arguments(*given, False, tuple(sent), tuple(received), bool(return_counts))


class Cut(NamedTuple):
    """An array's shape, divided along one axis into a piece for each rank."""

    shape: tuple[int, ...]
    axis: int
    lengths: list[int]

    @property
    def sizes(self) -> list[int]:
        others = math.prod(_with_length(self.shape, self.axis, 1))
        return [length * others for length in self.lengths]

    @property
    def is_contiguous(self) -> bool:
        """Whether the pieces already lie end to end."""
        return math.prod(self.shape[: self.axis]) == 1

    def pieces(self, array: Buffer, flat: Buffer) -> Iterator[tuple[Buffer, Buffer]]:
        """Yield each piece of a plain `array`, with its place in `flat`."""
        array = array.reshaped(self.shape)
        along_axis = itertools.pairwise(itertools.accumulate(self.lengths, initial=0))
        in_flat = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        for bounds, (start, stop) in zip(along_axis, in_flat, strict=True):
            if stop > start:
                yield array.part(*bounds, axis=self.axis), flat.part(start, stop)


class Transposes:
    def __init__(self, endpoint: Endpoint, rows: Rows) -> None:
        self._endpoint = endpoint
        self._rows = rows
        self._rank = endpoint.host.rank
        self._size = endpoint.host.size

    def prepare(
        self, operands: Operands, split: Any, concat: Any, send_counts: Any, recv_counts: Any
    ) -> Resolution:
        """The counts are lengths along the two axes."""
        shape = operands.template.shape or (1,)
        split = _check_axis("split_axis", split, shape)
        concat = _check_axis("concat_axis", concat, shape)
        if split == concat == 0:
            return self._rows.all_to_all(operands, send_counts, recv_counts)
        sent = Cut(shape, split, divide_rows("send_counts", send_counts, shape[split], self._size))
        offered = sent.lengths if split == concat else [shape[concat]] * self._size
        if recv_counts is not None:
            received = check_counts("recv_counts", recv_counts, self._size)
            if received[self._rank] != offered[self._rank]:
                raise ValueError(
                    f"this rank's own piece has length {offered[self._rank]} along concat_axis, "
                    f"but recv_counts expects {received[self._rank]}"
                )
            return self._call(operands, sent, concat, received)
        operands, queued_work = self._rows.before_exchange(operands)

        def after_exchange() -> Generator[Operation, None, Call]:
            yield from queued_work
            received = yield from self._rows.exchange(operands, offered)
            return self._call(operands, sent, concat, received)

        return after_exchange()

    def _call(self, operands: Operands, sent: Cut, concat: int, lengths: list[int]) -> Call:
        request, template, x, _, return_counts, _ = operands
        assert x is not None
        own_piece = _with_length(sent.shape, sent.axis, sent.lengths[self._rank])
        received = Cut(_with_length(own_piece, concat, sum(lengths)), concat, lengths)
        out, target = operands.target(received.shape)
        check_output(target, template, math.prod(received.shape))
        check_apart(target, x)

        pieces = () if sent.axis == concat else sent.lengths
        agreed = agreed_lengths(sent.axis, concat, sent.shape, pieces)
        program, extent = self._rows.lay_out(request, (), sent.sizes, received.sizes, agreed)
        call = _Transpose(self._endpoint, program, extent, x, target)
        posted = self._rows.as_posted(operands, sent.lengths, lengths)
        call.as_posted = posted._replace(out=out, split_axis=sent.axis, concat_axis=concat)
        call.cuts = sent, received
        call.result = lambda: (out, list(lengths)) if return_counts else out
        return call


class _Transpose(EngineCall):
    cuts: tuple[Cut, Cut]

    def run_plain(self, stage: Stage, x: Buffer | None, out: Buffer | None) -> Job:
        assert x is not None
        assert out is not None
        sent, received = self.cuts
        packed, landed = x, out
        if not sent.is_contiguous:
            packed = stage.temporary(x.size, x.dtype)
            yield from stage.copy([(flat, piece) for piece, flat in sent.pieces(x, packed)])
        if not received.is_contiguous:
            landed = stage.temporary(out.size, out.dtype)
        yield from super().run_plain(stage, packed, landed)
        if not received.is_contiguous:
            yield from stage.copy(list(received.pieces(out, landed)))


def _check_axis(name: str, axis: Any, shape: tuple[int, ...]) -> int:
    try:
        return check_integer(name, axis, range(-len(shape), len(shape))) % len(shape)
    except ValueError:
        raise ValueError(f"{name} is {axis}, which is out of range for x's shape {shape}") from None


def _with_length(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])
