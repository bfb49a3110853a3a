"""Scans: each rank gets the reduction of the ranks up to it, with the operands in rank order.

A result is rounded when it is written to the output. So a rank that still has to pass its result on
keeps it in scratch, and copies it to the output while it sends it for the last time.
"""

from collections.abc import Iterator

from hpccoll.schedules.steps import (
    WHOLE,
    Complexity,
    Position,
    Reduce,
    Round,
    Rounds,
    Send,
    ceil_log2,
    copy,
    renumber,
    take_over,
)

MOST_HALVINGS = 5  # each costs a round, and a further one would save a 32nd of the message a level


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


def halving(position: Position) -> Iterator[Round]:
    """Like `doubling`, but the first h levels each pass on half the chunks and keep the others.

    The kept chunks are finished first. Then those levels run backwards, and each rank finishes the
    half that it passed on. So every chunk has a tree of its own, and no rank is high in all.

    Steps: ceil(log2(p)) + h. Bytes: about 2n.
    Source: Brent and Kung, "A regular layout for parallel adders" (1982), for one chunk.
    """
    rank, size = position.rank, position.size

    def shift(distance: int, sent: range, reduced: range) -> Round:
        steps: Round = [Send(rank + distance, sent)] if rank + distance < size else []
        return [*steps, Reduce((rank - distance, rank), reduced)] if rank >= distance else steps

    held = message = range(halving_chunk_count(size))
    rounds = []
    splits = []
    for level in range(ceil_log2(size)):
        distance = 1 << level
        given = held
        if len(held) > 1:
            lower, upper = held[: len(held) // 2], held[len(held) // 2 :]
            held, given = (upper, lower) if rank & distance else (lower, upper)
            splits.append((distance, held, given))
        rounds.append(shift(distance, sent=given, reduced=held))
    rounds += [shift(distance, kept, given) for distance, kept, given in reversed(splits)]

    if rank == 0 and rounds:
        rounds[-1].append(copy(position, message))
    elif splits and rank + 1 < size:
        _, first_kept, _ = splits[0]
        rounds[-1].append(copy(position, first_kept))
    yield from rounds


def halving_chunk_count(size: int) -> int:
    return 1 << _halvings(size)


def halving_complexity(size: int, arity: int) -> Complexity:
    levels, halvings, chunks = ceil_log2(size), _halvings(size), halving_chunk_count(size)
    share = (2 * (chunks - 1) + levels - halvings) / chunks
    return Complexity(rounds=levels + halvings, traffic=share, reduced=share)


def _halvings(size: int) -> int:
    # Halving at the top level would only cut one message in two.
    return min(max(ceil_log2(size) - 1, 0), MOST_HALVINGS)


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


def exclusive_halving(position: Position) -> Iterator[Round]:
    """Move every contribution one rank up, then run `halving` on all ranks but the first.

    Steps: 1 + ceil(log2(p - 1)) + h. Bytes: about 3n.
    """
    return _shift_then(halving, position, range(exclusive_halving_chunk_count(position.size)))


def exclusive_halving_chunk_count(size: int) -> int:
    return halving_chunk_count(max(size - 1, 1))


def exclusive_halving_complexity(size: int, arity: int) -> Complexity:
    rounds, traffic, reduced = halving_complexity(size - 1, arity)
    return Complexity(rounds + 1, traffic + 1, reduced + 1)


def shift_up(position: Position, message: range) -> Round:
    """Every rank but the first takes over the value of the rank before it."""
    rank = position.rank
    steps: Round = [Send(rank + 1, message)] if rank + 1 < position.size else []
    return [*steps, take_over(rank - 1, message)] if rank > 0 else steps


def _shift_then(scan: Rounds, position: Position, message: range = WHOLE) -> Iterator[Round]:
    # A rank holds one value per chunk, so it cannot keep one prefix while it passes on the next.
    rank, size = position.rank, position.size
    yield shift_up(position, message)
    if rank > 0:
        rounds = scan(Position(rank - 1, size - 1))
        yield from renumber(rounds, range(1, size), message, len(message))
