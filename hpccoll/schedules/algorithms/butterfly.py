"""All-reduces that exchange along each dimension of a hypercube in turn.

A hypercube has q *corners*, q being the largest power of two that is at most p. The p - q extra
ranks are *folded* in: among the first 2(p - q) ranks, each even one hands its contribution to the
odd one after it, sits out, and is handed the result. That adds 2 steps and n bytes.

Source: Thakur, Rabenseifner and Gropp, "Optimization of collective communication operations in
MPICH" (2005).
"""

from collections.abc import Iterator

from hpccoll.schedules.steps import (
    WHOLE,
    Complexity,
    Position,
    Receive,
    Reduce,
    Round,
    Rounds,
    Send,
    others_share,
)


def recursive_doubling(position: Position) -> Iterator[Round]:
    """Exchange the whole running total with partners at distances 1, 2, 4, ...

    Steps: log2(q). Bytes: n log2(q).
    """
    return _fold_around(_exchange_wholes, position, WHOLE)


def recursive_doubling_complexity(size: int, arity: int) -> Complexity:
    dimensions = _dimensions(size)
    return _add_folding(Complexity(rounds=dimensions, traffic=dimensions, reduced=dimensions), size)


def rabenseifner(position: Position) -> Iterator[Round]:
    """Reduce-scatter q chunks by recursive halving, then all-gather them by recursive doubling.

    Steps: 2 log2(q). Bytes: 2n(q - 1)/q.
    """
    return _fold_around(_halve_then_double, position, range(corner_count(position.size)))


def rabenseifner_complexity(size: int, arity: int) -> Complexity:
    share = others_share(corner_count(size))
    in_cube = Complexity(2 * _dimensions(size), traffic=2 * share, reduced=share)
    return _add_folding(in_cube, size)


def corner_count(size: int) -> int:
    return 1 << _dimensions(size)


def _exchange_wholes(position: Position) -> Iterator[Round]:
    for partner in _partners(position):
        yield [Send(partner, WHOLE), Reduce(_lower_first(position.rank, partner), WHOLE)]


def _halve_then_double(position: Position) -> Iterator[Round]:
    rank = position.rank
    held = range(corner_count(position.size))
    splits = []
    for partner in _partners(position):
        middle = len(held) // 2
        lower, upper = held[:middle], held[middle:]
        kept, given = (lower, upper) if rank < partner else (upper, lower)
        yield [Send(partner, given), Reduce(_lower_first(rank, partner), kept)]
        splits.append((partner, kept, given))
        held = kept

    for partner, kept, given in reversed(splits):
        yield [Send(partner, kept), Receive(partner, given)]


def _fold_around(in_cube: Rounds, position: Position, message: range) -> Iterator[Round]:
    """Run `in_cube` on the ranks that are corners, with the extra ranks folded in and out."""
    rank = position.rank
    if rank >= 2 * _extra_count(position.size):
        yield from in_cube(position)
    elif rank % 2 == 0:
        yield [Send(rank + 1, message)]
        yield [Receive(rank + 1, message)]
    else:
        yield [Reduce((rank - 1, rank), message)]
        yield from in_cube(position)
        yield [Send(rank - 1, message)]


def _add_folding(in_cube: Complexity, size: int) -> Complexity:
    if _extra_count(size) == 0:
        return in_cube
    return Complexity(in_cube.rounds + 2, in_cube.traffic + 1, in_cube.reduced + 1)


def _partners(position: Position) -> Iterator[int]:
    """The ranks whose corners differ from this rank's in one bit, nearest first."""
    rank, extras = position.rank, _extra_count(position.size)
    own_corner = rank // 2 if rank < 2 * extras else rank - extras
    for dimension in range(_dimensions(position.size)):
        corner = own_corner ^ (1 << dimension)
        yield 2 * corner + 1 if corner < extras else corner + extras


def _lower_first(rank: int, partner: int) -> tuple[int, int]:
    # Partners must agree on the order: min(0.0, -0.0) and sums of NaNs depend on it.
    return min(rank, partner), max(rank, partner)


def _dimensions(size: int) -> int:
    return size.bit_length() - 1


def _extra_count(size: int) -> int:
    return size - corner_count(size)
