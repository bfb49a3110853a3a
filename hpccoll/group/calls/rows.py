"""Checks the collectives that deal out or join blocks of rows, and the distributed transpose."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpccoll.arrays import adapt
from hpccoll.arrays.adapt import describe, template_of
from hpccoll.arrays.buffer import (
    NOTHING,
    Buffer,
    Template,
    check_apart,
    check_counts,
    check_output,
    divide_rows,
    rows_of,
)
from hpccoll.arrays.devices import Streams
from hpccoll.arrays.dtypes import BYTE
from hpccoll.config.values import check_integer
from hpccoll.group.calls import objects
from hpccoll.group.calls.call import (
    Call,
    Context,
    Resolution,
    Stage,
    StagedCall,
    as_checked,
    for_post,
)
from hpccoll.native.cuda import new_array
from hpccoll.native.post_layout import Form
from hpccoll.planning.placement import detail_of
from hpccoll.planning.planner import check_algorithm
from hpccoll.runtime.post import AUTO, CALLS, SCATTER_OPENING, Arguments, Heard
from hpccoll.runtime.scheduler import Job, Operation
from hpccoll.schedules.collectives import COLLECTIVES


class Cut(NamedTuple):
    """An array's shape, divided along one axis into a piece for each rank."""

    shape: tuple[int, ...]
    axis: int
    lengths: Sequence[int]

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


class Rows:
    """Prepares one call. `heard` is what its exchange has brought, if `post` has made that."""

    def __init__(
        self, context: Context, given: Arguments, heard: Heard | None, streams: Streams | None
    ) -> None:
        self._context, self._given, self._heard = context, given, heard
        self._streams = streams  # at the call, if the result may be a GPU's
        self._rank, self._size = context.endpoint.host.rank, context.endpoint.host.size
        self._x: Buffer | None = None

    def prepare(self) -> Resolution:
        form = CALLS[self._given.collective].form
        if form == Form.SCATTER:
            return self._scatter()
        template = self._read_x()
        if form == Form.JOIN:
            return self._join(template)
        if form == Form.TRANSPOSE:
            return self._transpose(template)
        counts = divide_rows("counts", self._given.counts, rows_of(template), self._size)
        return self._call(template, counts, counts)

    def _read_x(self) -> Template:
        array = adapt.as_array(self._given.x)
        self._x = x = describe(array, "x")
        self._given = as_checked(self._given, self._context.check(self._given, x))
        if x.on_device:
            self._streams = self._streams or Stage(self._context.endpoint.comm, [x]).streams()
        return template_of(array, x)

    def _join(self, template: Template) -> Resolution:
        given, rows = self._given.counts, rows_of(template)
        if isinstance(given, str):
            if given != AUTO:
                raise ValueError(f"counts must be a sequence of integers or 'auto', not {given!r}")
            return self._after_exchange([rows], AUTO, lambda each: self._call(template, each, each))
        counts = [rows] * self._size if given is None else check_counts("counts", given, self._size)
        if counts[self._rank] != rows:
            raise ValueError(f"counts gives this rank {counts[self._rank]} rows, but x has {rows}")
        return self._call(template, counts, counts)

    def _transpose(self, template: Template) -> Resolution:
        """The counts are lengths along the two axes."""
        given, shape = self._given, template.shape or (1,)
        split = _check_axis("split_axis", given.split_axis, shape)
        concat = _check_axis("concat_axis", given.concat_axis, shape)
        sent = divide_rows("send_counts", given.counts, shape[split], self._size)
        offered = sent if split == concat else [shape[concat]] * self._size

        def call(received: list[int]) -> Call:
            return self._call(template, sent, received, split, concat)

        if given.recv_counts is None or self._heard:
            return self._after_exchange(offered, offered, call)
        received = check_counts("recv_counts", given.recv_counts, self._size)
        if (own := offered[self._rank]) != received[self._rank]:
            length = f"{own} rows" if concat == 0 else f"a length of {own} along concat_axis"
            raise ValueError(
                f"this rank sends itself {length}, but recv_counts expects {received[self._rank]}"
            )
        return call(received)

    def _queued_work(self) -> Job:
        """Note what is queued on the GPU now: an exchange may end under another current stream."""
        x, out = self._x, self._given.out
        target = None if out is None or (x and not x.on_device) else describe(out, "out")
        self._x = x and x._replace(stream=None)
        on_gpu = [buffer for buffer in (x, target) if buffer and buffer.on_device]
        return Stage(self._context.endpoint.comm, on_gpu).ready()

    def _after_exchange(
        self, offered: list[int], counts: Any, call: Callable[[list[int]], Call]
    ) -> Resolution:
        """The exchange is that of the same call on rows that have no elements."""
        rows = np.empty((sum(offered), 0), BYTE)
        given = Arguments(self._given.collective, rows, root=self._given.root, counts=counts)
        queued_work = self._queued_work()

        def resolve() -> Generator[Operation, None, Call]:
            yield from queued_work
            heard = self._heard or (yield from self._context.post.learn_counts(given))
            return call(heard.counts)

        return resolve()

    def _scatter(self) -> Resolution:
        """Only the root knows the array, so it first describes it to the others."""
        given, post, description = self._given, self._context.post, None
        root = check_integer("root", given.root, range(self._size))
        check_algorithm("scatter", given.algorithm)
        own = None if given.counts is None else check_counts("counts", given.counts, self._size)
        if self._rank == root:
            template = self._read_x()
            counts = divide_rows("counts", own, rows_of(template), self._size)
            description = objects.pickled(Heard(counts, template))
        queued_work, self._streams = self._queued_work(), self._streams or Streams.current()

        def resolve() -> Generator[Operation, None, Call]:
            yield from queued_work
            opening = Arguments("scatter", NOTHING, root=root)
            heard = self._heard or (yield from post.learn_counts(opening))
            if heard.template is None:
                heard = yield from objects.broadcast(post, SCATTER_OPENING, description, root)
            assert heard.template is not None
            rows = own or heard.counts  # any that differ from the root's go ahead, as a mismatch
            shape = (sum(rows), *heard.template.shape[1:])
            return self._call(heard.template._replace(shape=shape), rows, rows)

        return resolve()

    def _call(
        self,
        template: Template,
        sent: list[int],
        received: list[int],
        split: int = 0,
        concat: int = 0,
    ) -> Call:
        """`sent` and `received` are the lengths of all ranks' blocks. Only all-to-all's differ."""
        context, x, request = self._context, self._x, self._context.check(self._given, template)
        collective = COLLECTIVES[request.collective]
        given = self._given._replace(
            counts=tuple(sent),
            recv_counts=tuple(received),
            return_counts=bool(self._given.return_counts),
            split_axis=split,
            concat_axis=concat,
        )
        source = Cut(template.shape or (1,), split, sent)
        nbytes = collective.agreed_bytes(sum(source.sizes) * request.dtype.itemsize)
        chunks = context.planner.program(request, nbytes).task.output_chunks
        shape = _with_length(source.shape, split, sent[self._rank])
        shape = _with_length(shape, concat, sum(received[chunks.start : chunks.stop]))
        out, target = self._target(template._replace(shape=shape)) if chunks else (None, None)
        if x is not None and target is not None:
            before = 0 if collective.is_personalized else sum(source.sizes[: self._rank])
            check_apart(target, x, before * request.dtype.itemsize)

        kind = _TransposeOnGpu if template.on_device and (split or concat) else _BlocksCall
        call = kind(context, given, request, nbytes, (x, target))
        call.cuts = source, Cut(shape, concat, received)
        pieces = () if collective.is_personalized and split == concat else sent
        call.agreed = split, concat, _with_length(source.shape, concat, 0), pieces
        if given.return_counts:
            call.result = lambda: (out, list(received) if chunks else None)
        else:
            call.result = lambda: out
        # Off a scatter's root, only the shape is read.
        array = x.array if x else np.broadcast_to(np.empty((), request.dtype), template.shape)
        call.as_posted = as_checked(given, request)._replace(x=array, out=out)
        return call

    def _target(self, result: Template) -> tuple[Any, Buffer]:
        """Return `out` and its buffer, or else a new result."""
        if (out := self._given.out) is None:
            return new_array(result, self._streams)
        target = describe(out, "out")
        check_output(target, result, math.prod(result.shape))
        return out, target


class _BlocksCall(StagedCall):
    is_elementwise = False
    cuts: tuple[Cut, Cut]  # of `x` and of `out`

    def _arguments_on(self, x: Buffer | None, out: Buffer | None) -> Arguments:
        if x is None:  # off a scatter's root
            assert out is not None
            x = out._replace(address=0)
        x = for_post(x, self._dtype, self.cuts[0].shape)
        return self._given._replace(x=x, out=out and for_post(out, self._dtype))


class _TransposeOnGpu(_BlocksCall):
    """`post` cannot pack there, so it gets the pieces end to end."""

    def run_plain(self, stage: Stage, x: Buffer | None, out: Buffer | None) -> Job:
        assert x is not None
        assert out is not None
        (sent, received), self.detail = self.cuts, detail_of(self.agreed)
        packed, landed = x, out
        if not sent.is_contiguous:
            packed = stage.temporary(x.size, x.dtype)
            yield from stage.copy([(flat, piece) for piece, flat in sent.pieces(x, packed)])
        if not received.is_contiguous:
            landed = stage.temporary(out.size, out.dtype)
        yield from super().run_plain(stage, packed, landed)
        if not received.is_contiguous:
            yield from stage.copy(list(received.pieces(out, landed)))

    def _arguments_on(self, x: Buffer | None, out: Buffer | None) -> Arguments:
        x, out = (each and for_post(each, self._dtype) for each in (x, out))
        sent, received = (cut.sizes for cut in self.cuts)
        return self._given._replace(
            x=x, out=out, counts=sent, recv_counts=received, split_axis=0, concat_axis=0
        )


def _check_axis(name: str, axis: Any, shape: tuple[int, ...]) -> int:
    try:
        return check_integer(name, axis, range(-len(shape), len(shape))) % len(shape)
    except ValueError:
        raise ValueError(f"{name} is {axis}, which is out of range for x's shape {shape}") from None


def _with_length(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])
