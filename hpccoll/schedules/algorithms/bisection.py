"""Algorithms on blocks that cut the ranks in two halves, then each half in two, and so on.

A half is a range of ranks, so its blocks are a range of chunks and travel as one message. Of an
odd range the lower half is the larger, which makes ceil(log2(p)) levels for any p.

Source: Thakur, Rabenseifner and Gropp, "Optimization of collective communication operations in
MPICH" (2005), for powers of two.
"""

from collections.abc import Iterator
from typing import NamedTuple

from hpccoll.schedules.steps import (
    Complexity,
    Position,
    Receive,
    Reduce,
    Round,
    Send,
    ceil_log2,
    chunk,
    copy,
    others_share,
)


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
