"""The lengths of one call: of its message, or of the block that belongs to each rank."""

import ctypes
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from hpccoll.diagnostics import fingerprints
from hpccoll.native.layout import Cutting, Place
from hpccoll.planning.placement import Span, Task

DETAIL_BYTES = 7  # so that it fits a signed word


def detail_of(*facts: object) -> int:
    """Hash numbers and names, the same way on every rank."""
    content = b"".join(fact if isinstance(fact, bytes) else repr(fact).encode() for fact in facts)
    return int.from_bytes(hashlib.blake2b(content, digest_size=DETAIL_BYTES).digest()) | 1


class Blocks:
    """Where each rank's block starts, in the program's units. Only all-to-all has two sets."""

    def __init__(self, input_lengths: Sequence[int], output_lengths: Sequence[int]) -> None:
        self.input_bounds = _bounds(input_lengths)
        self.output_bounds = _bounds(output_lengths)
        self.longest = max(*input_lengths, *output_lengths)
        self.total: int = self.output_bounds[-1]

    def origins(self, task: Task) -> tuple[int, int]:
        """Return the bounds at which this rank's input and output start."""
        return (
            self.input_bounds[task.input_chunks.start],
            self.output_bounds[task.output_chunks.start],
        )

    def limits(self, span: Span) -> tuple[int, int]:
        bounds = self.input_bounds if span.place is Place.INPUT else self.output_bounds
        return bounds[span.chunks.start], bounds[span.chunks.stop]


def _bounds(lengths: Sequence[int]) -> Any:
    return (ctypes.c_int64 * (len(lengths) + 1))(*itertools.accumulate(lengths, initial=0))


class Extent(NamedTuple):
    units: int  # that the segments must cover
    blocks: Blocks | None = None
    detail: int = 0  # a hash of what the ranks must agree on, beyond the signature and the bytes

    def agreed_bytes(self, task: Task) -> int:
        if task.cutting is Cutting.RAGGED:
            return 0
        return (self.units if self.blocks is None else self.blocks.total) * task.dtype.itemsize

    def sign(self, call_signature: int) -> int:
        return fingerprints.with_counts(call_signature, self.detail)


def extent_of_blocks(task: Task, blocks: Blocks, detail: int) -> Extent:
    return Extent(
        blocks.total if task.cutting is Cutting.WINDOW else blocks.longest, blocks, detail
    )
