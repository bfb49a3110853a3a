"""An all-to-all in which each rank has one message going out and one coming in at a time."""

from collections.abc import Iterator

from hpccoll.schedules.complexity import Complexity, others_share
from hpccoll.schedules.steps import Position, Receive, Round, Send, chunk, copy


def all_to_all(position: Position) -> Iterator[Round]:
    """Send to the ranks 1, 2, 3, ... places ahead, and receive from those as far behind.

    Steps: p - 1. Bytes: n(p - 1)/p.
    Source: Thakur, Rabenseifner and Gropp, "Optimization of collective communication operations in
    MPICH" (2005).
    """
    rank, size = position.rank, position.size
    for distance in range(1, size):
        ahead, behind = (rank + distance) % size, (rank - distance) % size
        own_block = [copy(position, chunk(rank))] if distance == 1 else []
        yield [Send(ahead, chunk(ahead)), *own_block, Receive(behind, chunk(behind))]


def all_to_all_complexity(size: int, arity: int) -> Complexity:
    return Complexity(rounds=size - 1, traffic=others_share(size))
