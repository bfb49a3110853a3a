"""All-to-alls in which each rank has a bounded number of messages going out and coming in."""

from collections.abc import Iterator

from hpccoll.schedules.steps import (
    Complexity,
    Position,
    Receive,
    Round,
    Send,
    chunk,
    copy,
    others_share,
)

WINDOW = 30  # peers at a time: enough to hide a round's latency, and fewer than any large group has


def all_to_all(position: Position) -> Iterator[Round]:
    """Send to the ranks 1, 2, 3, ... places ahead, and receive from those as far behind.

    Steps: p - 1. Bytes: n(p - 1)/p.
    Source: Thakur, Rabenseifner and Gropp, "Optimization of collective communication operations in
    MPICH" (2005).
    """
    return _exchange(position, window=1)


def all_to_all_complexity(size: int, arity: int) -> Complexity:
    return Complexity(rounds=size - 1, traffic=others_share(size))


def windowed(position: Position) -> Iterator[Round]:
    """The pairwise exchange, with w = `WINDOW` distances in each round.

    Steps: ceil((p - 1)/w). Bytes: n(p - 1)/p.
    Source: MPICH's scattered all-to-all.
    """
    return _exchange(position, WINDOW)


def windowed_complexity(size: int, arity: int) -> Complexity:
    return Complexity(rounds=-(-(size - 1) // WINDOW), traffic=others_share(size))


def _exchange(position: Position, window: int) -> Iterator[Round]:
    rank, size = position.rank, position.size
    ahead = [*range(rank + 1, size), *range(rank)]
    sends = [Send(peer, chunk(peer)) for peer in ahead]
    receives = [Receive(peer, chunks) for peer, chunks in reversed(sends)]
    for start in range(0, size - 1, window):
        own_block = [copy(position, chunk(rank))] if start == 0 else []
        yield [*sends[start : start + window], *own_block, *receives[start : start + window]]
