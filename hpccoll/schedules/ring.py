"""Rings and chains: each rank hears from the rank before it and talks to the rank after it.

They move the fewest bytes possible, and take the most steps.
"""

from collections.abc import Iterator

from hpccoll.schedules.complexity import Complexity
from hpccoll.schedules.steps import WHOLE, Position, Receive, Reduce, Round, Send, chunk


def all_reduce(position: Position) -> Iterator[Round]:
    """Reduce-scatter p chunks around the ring, then all-gather them around it.

    Steps: 2(p - 1). Bytes: 2n(p - 1)/p.
    Source: Patarasuk and Yuan, "Bandwidth optimal all-reduce algorithms for clusters of
    workstations" (2009).
    """
    rank, size = position.rank, position.size
    left, right = _neighbours(position)

    # What arrives in one round leaves in the next.
    outgoing = chunk(rank)
    for _ in range(size - 1):
        incoming = chunk((outgoing.start - 1) % size)
        yield [Send(right, outgoing), Reduce((left, rank), incoming)]
        outgoing = incoming
    for _ in range(size - 1):
        incoming = chunk((outgoing.start - 1) % size)
        yield [Send(right, outgoing), Receive(left, incoming)]
        outgoing = incoming


def all_reduce_complexity(size: int, arity: int) -> Complexity:
    others_share = (size - 1) / size
    return Complexity(rounds=2 * (size - 1), traffic=2 * others_share, reduced=others_share)


def reduce(position: Position) -> Iterator[Round]:
    """Pass a running total along the chain that starts after the root and ends at it.

    Steps: p - 1. Bytes: n.
    Source: Open MPI's pipeline reduce.
    """
    left, right = _neighbours(position)
    if left != position.root:
        yield [Reduce((left, position.rank), WHOLE)]
    if position.rank != position.root:
        yield [Send(right, WHOLE)]


def reduce_complexity(size: int, arity: int) -> Complexity:
    return Complexity(rounds=size - 1, traffic=1, reduced=1, stages=size - 1)


def broadcast(position: Position) -> Iterator[Round]:
    """Pass the message along the chain that starts at the root.

    Steps: p - 1. Bytes: n.
    Source: Open MPI's pipeline broadcast.
    """
    left, right = _neighbours(position)
    if position.rank != position.root:
        yield [Receive(left, WHOLE)]
    if right != position.root:
        yield [Send(right, WHOLE)]


def broadcast_complexity(size: int, arity: int) -> Complexity:
    return reduce_complexity(size, arity)._replace(reduced=0)


def _neighbours(position: Position) -> tuple[int, int]:
    return (position.rank - 1) % position.size, (position.rank + 1) % position.size
