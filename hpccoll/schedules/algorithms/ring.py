"""Rings and chains: each rank hears from the rank before it and talks to the rank after it.

They move the fewest bytes possible, and take the most steps.
"""

from collections.abc import Iterator

from hpccoll.schedules.steps import (
    WHOLE,
    Complexity,
    Position,
    Receive,
    Reduce,
    Round,
    Send,
    chunk,
    copy,
    others_share,
)


def all_reduce(position: Position) -> Iterator[Round]:
    """Reduce-scatter p chunks around the ring, then all-gather them around it.

    Steps: 2(p - 1). Bytes: 2n(p - 1)/p.
    Source: Patarasuk and Yuan, "Bandwidth optimal all-reduce algorithms for clusters of
    workstations" (2009).
    """
    yield from _reduce_around(position, first_sent=position.rank)
    yield from _pass_around(position, first_sent=position.rank + 1)


def all_reduce_complexity(size: int, arity: int) -> Complexity:
    share = others_share(size)
    return Complexity(rounds=2 * (size - 1), traffic=2 * share, reduced=share)


def reduce_scatter(position: Position) -> Iterator[Round]:
    """Pass each block's running total around the ring, so that it ends at the block's owner.

    Steps: p - 1. Bytes: n(p - 1)/p.
    Source: the first half of the ring all-reduce.
    """
    return _reduce_around(position, first_sent=position.rank - 1)


def reduce_scatter_complexity(size: int, arity: int) -> Complexity:
    return Complexity(rounds=size - 1, traffic=others_share(size), reduced=others_share(size))


def all_gather(position: Position) -> Iterator[Round]:
    """Pass each block around the ring, starting from its owner.

    Steps: p - 1. Bytes: n(p - 1)/p.
    Source: the second half of the ring all-reduce.
    """
    rounds = _pass_around(position, first_sent=position.rank)
    send, receive = next(rounds)
    yield [send, copy(position, send.chunks), receive]
    yield from rounds


def all_gather_complexity(size: int, arity: int) -> Complexity:
    return reduce_scatter_complexity(size, arity)._replace(reduced=0)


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
    return Complexity(rounds=size - 1, traffic=1, reduced=1)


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


def _reduce_around(position: Position, first_sent: int) -> Iterator[Round]:
    left, right = _neighbours(position)
    for outgoing, incoming in _lap(first_sent, position.size):
        yield [Send(right, outgoing), Reduce((left, position.rank), incoming)]


def _pass_around(position: Position, first_sent: int) -> Iterator[Round]:
    left, right = _neighbours(position)
    for outgoing, incoming in _lap(first_sent, position.size):
        yield [Send(right, outgoing), Receive(left, incoming)]


def _lap(first_sent: int, size: int) -> Iterator[tuple[range, range]]:
    """Each round's outgoing and incoming chunk. What arrives in one round leaves in the next."""
    for turn in range(size - 1):
        outgoing = first_sent - turn
        yield chunk(outgoing % size), chunk((outgoing - 1) % size)


def _neighbours(position: Position) -> tuple[int, int]:
    return (position.rank - 1) % position.size, (position.rank + 1) % position.size
