"""The all-to-all that splits one axis and joins along another: the distributed transpose."""

import itertools
import math
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer, check_apart, check_output
from hpccoll.arrays.counts import check_counts, divide_rows
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.group.calls.call import Call, EngineCall, Resolution
from hpccoll.group.calls.rows import Operands, Rows, agreed_lengths
from hpccoll.planning.request import check_integer
from hpccoll.runtime.operation import Job, Operation
from hpccoll.runtime.results import new_array
from hpccoll.runtime.staging import Stage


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
        request, template, x, out, return_counts = operands
        assert x is not None
        own_piece = _with_length(sent.shape, sent.axis, sent.lengths[self._rank])
        received = Cut(_with_length(own_piece, concat, sum(lengths)), concat, lengths)
        if out is None:
            out = new_array(template._replace(shape=received.shape), beside=x)
        target = describe(out, "out")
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
