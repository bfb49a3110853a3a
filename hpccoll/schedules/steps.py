"""The vocabulary that algorithms are written in.

A message is cut into *chunks*, numbered from 0. Each rank holds one value per chunk, at first its
own contribution, if it has one. A schedule is one rank's list of *rounds*, and a round is a list of
steps that are under way together:

- Every send carries the value that its chunks had when the round began.
- The round's incoming messages are taken once all of them have been sent.
- The round ends when those are taken, and its own messages have been taken by their receivers.

Between two ranks, messages match in the order in which the steps are listed.
"""

from collections.abc import Callable, Iterable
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
