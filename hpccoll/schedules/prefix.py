"""Scans: each rank gets the reduction of the ranks up to it, with the operands in rank order.

A result is rounded when it is written to the output. So a rank that still has to pass its result on
keeps it in scratch, and copies it to the output while it sends it for the last time.
"""

from collections.abc import Iterator

from hpccoll.schedules.complexity import Complexity, ceil_log2
from hpccoll.schedules.composition import renumber
from hpccoll.schedules.steps import WHOLE, Position, Reduce, Round, Rounds, Send, copy, take_over


def chain(position: Position) -> Iterator[Round]:
    """Pass a running total from rank 0 up to the last rank.

    Steps: p - 1. Bytes: n.
    Source: Open MPI's linear scan.
    """
    rank = position.rank
    if rank > 0:
        yield [Reduce((rank - 1, rank), WHOLE)]
    if rank + 1 < position.size:
        yield [Send(rank + 1, WHOLE), copy(position, WHOLE)]


def doubling(position: Position) -> Iterator[Round]:
    """Send the running total 1, 2, 4, ... ranks up, and put the one from as far down before it.

    Steps: ceil(log2(p)). Bytes: n ceil(log2(p)).
    Source: Hillis and Steele, "Data parallel algorithms" (1986).
    """
    rank, size = position.rank, position.size
    for level in range(ceil_log2(size)):
        distance = 1 << level
        sends = rank + distance < size
        steps: Round = [Send(rank + distance, WHOLE)] if sends else []
        if rank >= distance:
            steps.append(Reduce((rank - distance, rank), WHOLE))
        elif sends and rank + 2 * distance >= size:
            steps.append(copy(position, WHOLE))
        yield steps


def doubling_complexity(size: int, arity: int) -> Complexity:
    levels = ceil_log2(size)
    return Complexity(rounds=levels, traffic=levels, reduced=levels)


def exclusive_chain(position: Position) -> Iterator[Round]:
    """Move every contribution one rank up, then run `chain` on all ranks but the first.

    Steps: p - 1. Bytes: 2n.
    """
    return _shift_then(chain, position)


def exclusive_chain_complexity(size: int, arity: int) -> Complexity:
    messages = min(size - 1, 2)  # the shifted contribution, and the running total
    return Complexity(rounds=size - 1, traffic=messages, reduced=messages)


def exclusive_doubling(position: Position) -> Iterator[Round]:
    """Move every contribution one rank up, then run `doubling` on all ranks but the first.

    Steps: 1 + ceil(log2(p - 1)). Bytes: n for each step.
    """
    return _shift_then(doubling, position)


def exclusive_doubling_complexity(size: int, arity: int) -> Complexity:
    rounds = 1 + ceil_log2(size - 1)
    return Complexity(rounds=rounds, traffic=rounds, reduced=rounds)


def _shift_then(scan: Rounds, position: Position) -> Iterator[Round]:
    # A rank holds one value per chunk, so it cannot keep one prefix while it passes on the next.
    rank, size = position.rank, position.size
    shift: Round = [Send(rank + 1, WHOLE)] if rank + 1 < size else []
    if rank == 0:
        yield shift
        return
    yield [*shift, take_over(rank - 1, WHOLE)]
    yield from renumber(scan(Position(rank - 1, size - 1)), range(1, size), WHOLE, len(WHOLE))
