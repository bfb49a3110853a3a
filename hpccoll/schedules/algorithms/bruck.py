"""Algorithms in which each rank talks to ranks about 1, 2, 4, ... places away, around a circle.

For any p, they take the steps of a hypercube and the bytes of a ring. A range of blocks that wraps
round the circle travels as two messages.

Source: Bruck, Ho, Kipnis, Upfal and Weathersby, "Efficient algorithms for all-to-all
communications in multiport message-passing systems" (1997).
"""

from collections.abc import Iterator
from itertools import pairwise

from hpccoll.schedules.algorithms import bisection
from hpccoll.schedules.steps import (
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
    renumber,
    spread,
    unfinished,
    without_copies,
)

# The root talks to this many teams at once. A team's leader carries its team's share on top.
MOST_TEAMS = 8


def all_gather(position: Position) -> Iterator[Round]:
    """Each rank holds the blocks from its own upwards, and doubles them from the rank just beyond.

    Steps: ceil(log2(p)). Bytes: n(p - 1)/p.
    """
    rank, size = position.rank, position.size
    for wanted, held in reversed(list(pairwise(_halvings(size)))):
        behind, ahead = (rank - held) % size, (rank + held) % size
        sends = [Send(behind, blocks) for blocks in _arc(rank, wanted - held, size)]
        own_block = [copy(position, chunk(rank))] if held == 1 else []
        receives = [Receive(ahead, blocks) for blocks in _arc(ahead, wanted - held, size)]
        yield [*sends, *own_block, *receives]


def all_gather_complexity(size: int, arity: int) -> Complexity:
    return Complexity(rounds=ceil_log2(size), traffic=others_share(size))


def reduce_scatter(position: Position) -> Iterator[Round]:
    """The all-gather backwards: hand the further half of the blocks to the owner of its first.

    Steps: ceil(log2(p)). Bytes: n(p - 1)/p.
    """
    rank, size = position.rank, position.size
    for held, kept in pairwise(_halvings(size)):
        behind, ahead = (rank - kept) % size, (rank + kept) % size
        steps: Round = [Send(ahead, blocks) for blocks in _arc(ahead, held - kept, size)]
        if held == size:
            steps += _copy_middle_block(position)
        steps += [Reduce((behind, rank), blocks) for blocks in _arc(rank, held - kept, size)]
        yield steps


def reduce_scatter_complexity(size: int, arity: int) -> Complexity:
    return all_gather_complexity(size, arity)._replace(reduced=others_share(size))


def broadcast(position: Position) -> Iterator[Round]:
    """Scatter p - 1 chunks among the other ranks, team by team, and let them all-gather those.

    The root stays out of the all-gather, so it sends each byte once.

    Steps: 1 + ceil(log2(t)) + ceil(log2(p - 1)), for teams of t. Bytes: n + n(t - 1)/(p - 1).
    Source: MPICH's scatter and all-gather broadcast.
    """
    others = _Others(position)
    if position.rank == position.root:
        yield [Send(others.leader_of(team), team) for team in others.teams]
        return
    if position.rank == others.leader_of(others.own_team):
        yield [Receive(position.root, others.own_team)]
    yield from others.run(bisection.scatter, others.own_team)
    yield from without_copies(others.run(all_gather, others.all), position.rank)


def broadcast_complexity(size: int, arity: int) -> Complexity:
    others = size - 1
    team = _largest_team(others)
    rounds = 1 + ceil_log2(team) + ceil_log2(others)
    return Complexity(rounds, traffic=(others + team - 1) / others)


def reduce(position: Position) -> Iterator[Round]:
    """The other ranks reduce-scatter p - 1 chunks, and gather them, team by team, for the root.

    Steps and bytes: as in the broadcast.
    Source: MPICH's reduce-scatter and gather reduce.
    """
    others = _Others(position)
    if position.rank == position.root:
        yield [Reduce((position.root, others.leader_of(team)), team) for team in others.teams]
        return
    yield from others.run(reduce_scatter, others.all)
    gather = others.run(bisection.gather, others.own_team)
    yield from unfinished(without_copies(gather, position.rank))
    if position.rank == others.leader_of(others.own_team):
        yield [Send(position.root, others.own_team)]


def reduce_complexity(size: int, arity: int) -> Complexity:
    others = size - 1
    at_leader = (others - 1 + _largest_team(others) - 1) / others
    return broadcast_complexity(size, arity)._replace(reduced=max(at_leader, 1))


def chunk_per_other_rank(size: int) -> int:
    return max(size - 1, 1)


class _Others:
    """All ranks but the root. The i-th of them looks after chunk i, and a team is a range of i."""

    def __init__(self, position: Position) -> None:
        self._ranks: list[int] = [*range(position.root + 1, position.size), *range(position.root)]
        self._index = (position.rank - position.root - 1) % position.size
        self.all = range(len(self._ranks))
        count = min(len(self.all), MOST_TEAMS)
        self.teams = [spread(chunk(index), count, over=self.all) for index in range(count)]

    @property
    def own_team(self) -> range:
        return next(team for team in self.teams if self._index in team)

    def leader_of(self, team: range) -> int:
        return self._ranks[team.start]

    def run(self, algorithm: Rounds, among: range) -> Iterator[Round]:
        rounds = algorithm(Position(among.index(self._index), len(among)))
        return renumber(rounds, self._ranks[among.start : among.stop], among, len(among))


def _copy_middle_block(position: Position) -> Round:
    """Of an odd number of blocks, the first round of a reduce-scatter leaves one in the input.

    If that one is to leave in a message with others, it must lie beside them in scratch.
    """
    rank, size = position.rank, position.size
    if size % 2 == 0:
        return []
    _, held, kept, *_ = _halvings(size)
    *_, message = _arc((rank + kept) % size, held - kept, size)
    return [copy(position, message[-1:])] if len(message) > 1 else []


def _largest_team(others: int) -> int:
    return -(-others // MOST_TEAMS)


def _halvings(size: int) -> list[int]:
    """`size`, then half of that rounded up, and so on down to 1."""
    counts = [size]
    while counts[-1] > 1:
        counts.append((counts[-1] + 1) // 2)
    return counts


def _arc(first: int, count: int, size: int) -> list[range]:
    """`count` blocks from `first` upwards, round the circle."""
    end = first + count
    return [range(first, end)] if end <= size else [range(first, size), range(end - size)]
