"""Recursive halving and doubling: the ranks are cut in two halves, each half in two, and so on.

The all-reduces exchange along each dimension of a hypercube in turn. It has q *corners*, q being
the largest power of two that is at most p. The p - q extra ranks are *folded* in: among the first
2(p - q) ranks, each even one hands its contribution to the odd one after it, sits out, and is
handed the result. That adds 2 steps and n bytes.

In the algorithms on blocks, a half is a range of ranks, so its blocks are a range of chunks and
travel as one message. Of an odd range the lower half is the larger, which makes ceil(log2(p))
levels for any p.

Source: Thakur, Rabenseifner and Gropp, "Optimization of collective communication operations in
MPICH" (2005). Its algorithms on blocks are for powers of two.
"""

from collections.abc import Iterator
from typing import NamedTuple

from hpccoll.schedules.steps import (
    WHOLE,
    Complexity,
    Position,
    Receive,
    Reduce,
    Round,
    Rounds,
    Send,
    ceil_log2,
    chunk,
    copy,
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
    for partner in _cube_partners(position):
        yield [Send(partner, WHOLE), Reduce(_lower_first(position.rank, partner), WHOLE)]


def _halve_then_double(position: Position) -> Iterator[Round]:
    rank = position.rank
    held = range(corner_count(position.size))
    splits = []
    for partner in _cube_partners(position):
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


def _cube_partners(position: Position) -> Iterator[int]:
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


class _Split(NamedTuple):
    """The two halves of a range of ranks, as one of those ranks sees them."""

    own: range
    other: range


def all_gather(position: Position) -> Iterator[Round]:
    """From the smallest halves up, swap all the blocks gathered so far with the other half.

    Steps: ceil(log2(p)). Bytes: n(p - 1)/p if p is a power of two, and always less than 2n.
    """
    rank = position.rank
    for split in reversed(_splits(position)):
        sends = [Send(peer, split.own) for peer in _partnered_with(rank, split)]
        own_block = [copy(position, split.own)] if len(split.own) == 1 else []
        yield [*sends, *own_block, Receive(_partner(rank, split), split.other)]


def all_gather_complexity(size: int, arity: int) -> Complexity:
    def blocks_sent(rank: int) -> int:
        splits = _splits(Position(rank, size))
        return sum(len(split.own) * len(_partnered_with(rank, split)) for split in splits)

    # The first rank is in every larger half, and the last has two partners in every smaller one.
    blocks = max(blocks_sent(0), blocks_sent(size - 1))
    return Complexity(rounds=ceil_log2(size), traffic=blocks / size)


def reduce_scatter(position: Position) -> Iterator[Round]:
    """From the largest halves down, give the other half its blocks, and reduce this half's.

    Steps: ceil(log2(p)). Bytes: n(p - 1)/p if p is a power of two, and always less than 2n.
    """
    rank = position.rank
    for split in _splits(position):
        steps: Round = [Send(_partner(rank, split), split.other)]
        if peers := _partnered_with(rank, split):
            steps.append(Reduce(tuple(sorted([rank, *peers])), split.own))
        yield steps


def reduce_scatter_complexity(size: int, arity: int) -> Complexity:
    backwards = all_gather_complexity(size, arity)
    return backwards._replace(reduced=backwards.traffic)


def gather(position: Position) -> Iterator[Round]:
    """From the smallest halves up, one half's leader hands its blocks to the other's.

    Steps: ceil(log2(p)). Bytes: n(p - 1)/p.
    """
    parent, subtree, children = _binomial_node(position)
    rounds: list[Round] = [[Receive(child, blocks)] for child, blocks in reversed(children)]
    if children:  # the own block must lie beside theirs, to leave in one message with them
        rounds[0].insert(0, copy(position, chunk(position.rank)))
    yield from rounds
    if parent is not None:
        yield [Send(parent, subtree)]


def scatter(position: Position) -> Iterator[Round]:
    """From the largest halves down, one half's leader hands the other's leader its blocks.

    Steps: ceil(log2(p)). Bytes: n(p - 1)/p.
    """
    parent, subtree, children = _binomial_node(position)
    if parent is not None:
        yield [Receive(parent, subtree)]
    rounds: list[Round] = [[Send(child, blocks)] for child, blocks in children]
    if children:  # a leaf's block arrives alone, and so goes straight to the output
        rounds[-1].append(copy(position, chunk(position.rank)))
    yield from rounds


def tree_complexity(size: int, arity: int) -> Complexity:
    return Complexity(rounds=ceil_log2(size), traffic=others_share(size))


class _Node(NamedTuple):
    parent: int | None
    subtree: range
    children: list[tuple[int, range]]  # each with its subtree, the largest first


def _binomial_node(position: Position) -> _Node:
    """This rank's place in the tree of leaders: the root leads its half, or else the first rank."""

    def leader(ranks: range) -> int:
        return position.root if position.root in ranks else ranks.start

    parent, subtree, children = None, range(position.size), []
    led_by = position.root
    for split in _splits(position):
        if led_by == position.rank:
            children.append((leader(split.other), split.other))
        else:
            parent, subtree = led_by, split.own
            led_by = leader(split.own)
    return _Node(parent, subtree, children)


def _splits(position: Position) -> list[_Split]:
    """The cuts that lead from the whole group down to this rank alone."""
    splits = []
    ranks = range(position.size)
    while len(ranks) > 1:
        middle = (len(ranks) + 1) // 2
        lower, upper = ranks[:middle], ranks[middle:]
        split = _Split(lower, upper) if position.rank in lower else _Split(upper, lower)
        splits.append(split)
        ranks = split.own
    return splits


def _partner(rank: int, split: _Split) -> int:
    """The rank in the same place of the other half, or that half's last if it is too short."""
    return split.other[min(split.own.index(rank), len(split.other) - 1)]


def _partnered_with(rank: int, split: _Split) -> range:
    """The ranks whose partner is `rank`: one of them, or in uneven halves none or two."""
    index = split.own.index(rank)
    return split.other[index:] if rank == split.own[-1] else split.other[index : index + 1]
