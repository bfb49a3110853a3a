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
from typing import NamedTuple, TypeAlias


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

    This rank stands for its own value. Every other rank's value arrives as a message.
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
