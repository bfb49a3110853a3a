"""The vocabulary that algorithms are written in: steps, costs and composition.

A message is cut into *chunks*, numbered from 0. Each rank holds one value per chunk, at first its
own contribution, if it has one. A schedule is one rank's list of *rounds*, and a round is a list of
steps that are under way together:

- Every send carries the value that its chunks had when the round began.
- The round's incoming messages are taken once all of them have been sent.
- The round ends when those are taken, and its own messages have been taken by their receivers.

Between two ranks, messages match in the order in which the steps are listed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple, TypeAlias


class Cut(Enum):
    """What an algorithm's chunks stand for, and so how the engine divides a long message."""

    EVEN = "even"
    """The engine cuts each segment of the message into equal chunks."""

    PIECES = "pieces"
    """Chunk j is rank j's block. Each step names one chunk, so all blocks can advance together."""

    WINDOW = "window"
    """Chunk j is rank j's block. Steps may name ranges, so a window slides over all the blocks."""


class Send(NamedTuple):
    """Send the value of `chunks` to `peer`."""

    peer: int
    chunks: range


class Receive(NamedTuple):
    """Replace the value of `chunks` with the finished result that `peer` sends."""

    peer: int
    chunks: range


class Reduce(NamedTuple):
    """Replace the value of `chunks` with the values of `ranks`, combined from left to right.

    This rank, if listed, stands for its own value. Every other rank's value arrives as a message.
    With one rank there is nothing to combine: see `copy` and `take_over`.
    """

    ranks: tuple[int, ...]
    chunks: range


class Position(NamedTuple):
    """All that an algorithm knows about the rank that it is planning for."""

    rank: int
    size: int
    root: int = 0
    arity: int = 2


class Schedule(NamedTuple):
    """One rank's part in an algorithm. No round is empty."""

    chunk_count: int
    rounds: list["Round"]


class Pairs(NamedTuple):
    """An all-to-all's blocks from each of `sources` to each of `targets`, source by source."""

    sources: Sequence[int]
    targets: Sequence[int]


class Hop(NamedTuple):
    """A round in which each message is a *bundle* of blocks. A rank may be its own peer."""

    sent: dict[int, list[Pairs]]
    received: dict[int, list[Pairs]]


Step: TypeAlias = Send | Receive | Reduce
Round: TypeAlias = list[Step]
Rounds: TypeAlias = Callable[[Position], Iterable[Round]]

WHOLE = range(1)  # the only chunk of an algorithm that does not divide the message


def chunk(index: int) -> range:
    return range(index, index + 1)


def copy(position: Position, chunks: range) -> Reduce:
    """Move this rank's own value: to the output if this is its last write, or else to scratch."""
    return Reduce((position.rank,), chunks)


def take_over(peer: int, chunks: range) -> Reduce:
    """Replace the value of `chunks` with the unfinished one that `peer` sends."""
    return Reduce((peer,), chunks)


def sources(step: Receive | Reduce, rank: int) -> list[int]:
    """The ranks whose messages `rank` takes in `step`."""
    if isinstance(step, Receive):
        return [step.peer]
    return [source for source in step.ranks if source != rank]


class Complexity(NamedTuple):
    """The cost of a whole collective. Amounts of data are multiples of the message's size.

    Where ranks hold blocks, the message is all the blocks joined, and they are taken to be equal.
    In an all-to-all it is one rank's input.

    The algorithms' docstrings write p for the number of ranks, k for the arity and n for the
    message's size. Their "steps" are `rounds`, and their "bytes" are `traffic` times n.
    """

    rounds: int
    """Rounds on the critical path."""

    traffic: float
    """The most that any rank sends, or that any rank receives."""

    reduced: float = 0
    """The most that any rank receives into its reductions."""


def others_share(size: int) -> float:
    """The part of a message that is not one rank's own block."""
    return (size - 1) / size


def ceil_log2(size: int) -> int:
    return (size - 1).bit_length()


def renumber(
    rounds: Iterable[Round], ranks: Sequence[int], chunks: range, chunk_count: int
) -> Iterator[Round]:
    """Let `ranks[i]` play rank i, and spread the rounds' `chunk_count` chunks over `chunks`."""
    for steps in rounds:
        yield [_played_by(ranks, step, spread(step.chunks, chunk_count, chunks)) for step in steps]


def regroup(
    rounds: Iterable[Round], ranks: Sequence[int], bounds: Sequence[int]
) -> Iterator[Round]:
    """Let `ranks[i]` play rank i, with the chunks from `bounds[i]` to `bounds[i + 1]` as its block.

    Steps that are left with no chunks are dropped, at both ends of their messages.
    """
    for steps in rounds:
        covered = [range(bounds[step.chunks.start], bounds[step.chunks.stop]) for step in steps]
        pairs = zip(steps, covered, strict=True)
        yield [_played_by(ranks, step, chunks) for step, chunks in pairs if chunks]


def _played_by(ranks: Sequence[int], step: Step, chunks: range) -> Step:
    if isinstance(step, Reduce):
        return Reduce(tuple(ranks[rank] for rank in step.ranks), chunks)
    return type(step)(ranks[step.peer], chunks)


def spread(parts: range, part_count: int, over: range) -> range:
    """What `parts` covers when `over` is cut in `part_count` parts, as evenly as possible."""
    return over[parts.start * len(over) // part_count : parts.stop * len(over) // part_count]


def unfinished(rounds: Iterable[Round]) -> Iterator[Round]:
    """The same rounds, for when what they call a result has yet to be rounded."""
    for steps in rounds:
        yield [take_over(*step) if isinstance(step, Receive) else step for step in steps]


def without_copies(rounds: Iterable[Round], rank: int) -> Iterator[Round]:
    """The same rounds of `rank`, for when other steps put its own value where it belongs."""
    for steps in rounds:
        yield [step for step in steps if not (isinstance(step, Reduce) and step.ranks == (rank,))]
