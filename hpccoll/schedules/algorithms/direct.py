"""Algorithms in which all data goes straight to the rank that reduces it or wants it.

No partial result travels, and every reduction is in rank order. They take the fewest steps
possible, but some rank talks to all the others at once, so they suit small groups. For large ones,
`pairwise` and `windowed` spread the messages of an all-to-all over several rounds.
"""

from collections.abc import Iterable, Iterator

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

WINDOW = 30  # peers at a time: enough to hide a round's latency, and fewer than any large group has


def reduce(position: Position) -> Iterator[Round]:
    """Every rank sends its message to the root, which combines them all.

    Steps: 1. Bytes: (p - 1)n.
    Source: Open MPI's basic linear reduce.
    """
    if position.rank == position.root:
        yield [Reduce(_all_ranks(position), WHOLE)]
    else:
        yield [Send(position.root, WHOLE)]


def reduce_complexity(size: int, arity: int) -> Complexity:
    return Complexity(rounds=1, traffic=size - 1, reduced=size - 1)


def scatter_gather(position: Position) -> Iterator[Round]:
    """Rank j reduces chunk j of p, then sends the result to the root, so all share the work.

    Steps: 2. Bytes: 2n(p - 1)/p.
    Source: MPICH's reduce-scatter and gather reduce, with both halves made direct.
    """
    yield _reduce_own_chunk(position)
    if position.rank == position.root:
        yield _receive_their_chunks(position)
    else:
        yield [Send(position.root, chunk(position.rank))]


def broadcast(position: Position) -> Iterator[Round]:
    """The root sends its message to every other rank.

    Steps: 1. Bytes: (p - 1)n.
    Source: Open MPI's basic linear broadcast.
    """
    if position.rank == position.root:
        yield [Send(peer, WHOLE) for peer in _peers(position)]
    else:
        yield [Receive(position.root, WHOLE)]


def broadcast_complexity(size: int, arity: int) -> Complexity:
    return reduce_complexity(size, arity)._replace(reduced=0)


def centralized(position: Position) -> Iterator[Round]:
    """Reduce directly to rank 0, which then broadcasts directly.

    Steps: 2. Bytes: (p - 1)n.
    Source: Open MPI's basic linear all-reduce.
    """
    rooted_at_zero = position._replace(root=0)
    yield from reduce(rooted_at_zero)
    yield from broadcast(rooted_at_zero)


def centralized_complexity(size: int, arity: int) -> Complexity:
    return reduce_complexity(size, arity)._replace(rounds=2)


def one_shot(position: Position) -> Iterator[Round]:
    """Every rank sends its message to all the others, and reduces the whole for itself.

    Steps: 1. Bytes: (p - 1)n.
    Source: TensorRT-LLM's one-shot all-reduce.
    """
    sends = [Send(peer, WHOLE) for peer in _peers(position)]
    yield [*sends, Reduce(_all_ranks(position), WHOLE)]


def one_shot_complexity(size: int, arity: int) -> Complexity:
    return reduce_complexity(size, arity)  # every rank is a root


def two_shot(position: Position) -> Iterator[Round]:
    """Rank j reduces chunk j of p for everyone, then sends the result to everyone.

    Steps: 2. Bytes: 2n(p - 1)/p.
    Source: TensorRT-LLM's two-shot all-reduce.
    """
    yield _reduce_own_chunk(position)
    yield [*_send_own_chunk(position), *_receive_their_chunks(position)]


def two_shot_complexity(size: int, arity: int) -> Complexity:
    return Complexity(rounds=2, traffic=2 * others_share(size), reduced=others_share(size))


def reduce_scatter(position: Position) -> Iterator[Round]:
    """Every rank sends block j to rank j, which combines them all.

    Steps: 1. Bytes: n(p - 1)/p.
    Source: the first half of the two-shot all-reduce.
    """
    yield _reduce_own_chunk(position)


def reduce_scatter_complexity(size: int, arity: int) -> Complexity:
    return blocks_complexity(size, arity)._replace(reduced=others_share(size))


def all_gather(position: Position) -> Iterator[Round]:
    """Every rank sends its block to all the others.

    Steps: 1. Bytes: n(p - 1)/p.
    Source: the second half of the two-shot all-reduce.
    """
    yield [*_send_own_chunk(position), _keep_own_chunk(position), *_receive_their_chunks(position)]


def gather(position: Position) -> Iterator[Round]:
    """Every rank sends its block to the root.

    Steps: 1. Bytes: n(p - 1)/p.
    Source: Open MPI's basic linear gather.
    """
    if position.rank == position.root:
        yield [_keep_own_chunk(position), *_receive_their_chunks(position)]
    else:
        yield [Send(position.root, chunk(position.rank))]


def scatter(position: Position) -> Iterator[Round]:
    """The root sends block j to rank j.

    Steps: 1. Bytes: n(p - 1)/p.
    Source: Open MPI's basic linear scatter.
    """
    if position.rank == position.root:
        yield [*_send_their_chunks(position), _keep_own_chunk(position)]
    else:
        yield [Receive(position.root, chunk(position.rank))]


def all_to_all(position: Position) -> Iterator[Round]:
    """Every rank sends block j of its input to rank j, to all of them at once.

    Steps: 1. Bytes: n(p - 1)/p.
    Source: Open MPI's basic linear all-to-all.
    """
    sends = _send_their_chunks(position)
    yield [*sends, _keep_own_chunk(position), *_receive_their_chunks(position)]


def to_root(position: Position) -> Iterator[Round]:
    """The part of `all_to_all` that ends at the root: a gather of blocks that it alone knows."""
    if position.rank == position.root:
        yield [_keep_own_chunk(position), *_receive_their_chunks(position)]
    else:
        yield [Send(position.root, chunk(position.root))]


def from_root(position: Position) -> Iterator[Round]:
    """The part of `all_to_all` that starts at the root."""
    if position.rank == position.root:
        yield [*_send_their_chunks(position), _keep_own_chunk(position)]
    else:
        yield [Receive(position.root, chunk(position.root))]


def neighbours(position: Position, peers: Iterable[int]) -> Round:
    """The part of `all_to_all` between neighbours. Each pair swaps messages, even empty ones."""
    ahead = sorted(peers, key=lambda peer: (peer - position.rank) % position.size)
    sends = [Send(peer, chunk(peer)) for peer in ahead]
    return [*sends, *(Receive(*send) for send in sends)]


def blocks_complexity(size: int, arity: int) -> Complexity:
    """Of the four algorithms that only move blocks."""
    return Complexity(rounds=1, traffic=others_share(size))


def pairwise(position: Position) -> Iterator[Round]:
    """Send to the ranks 1, 2, 3, ... places ahead, and receive from those as far behind.

    Steps: p - 1. Bytes: n(p - 1)/p.
    Source: Thakur, Rabenseifner and Gropp, "Optimization of collective communication operations in
    MPICH" (2005).
    """
    return _exchange(position, window=1)


def pairwise_complexity(size: int, arity: int) -> Complexity:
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
        own_block = [_keep_own_chunk(position)] if start == 0 else []
        yield [*sends[start : start + window], *own_block, *receives[start : start + window]]


def _reduce_own_chunk(position: Position) -> Round:
    return [*_send_their_chunks(position), Reduce(_all_ranks(position), chunk(position.rank))]


def _keep_own_chunk(position: Position) -> Reduce:
    return copy(position, chunk(position.rank))


def _send_own_chunk(position: Position) -> Round:
    return [Send(peer, chunk(position.rank)) for peer in _peers(position)]


def _send_their_chunks(position: Position) -> Round:
    return [Send(peer, chunk(peer)) for peer in _peers(position)]


def _receive_their_chunks(position: Position) -> Round:
    return [Receive(peer, chunk(peer)) for peer in _peers(position)]


def _all_ranks(position: Position) -> tuple[int, ...]:
    return tuple(range(position.size))


def _peers(position: Position) -> list[int]:
    """The other ranks, from the next one up, so that no rank is first in everyone's list."""
    return [*range(position.rank + 1, position.size), *range(position.rank)]
