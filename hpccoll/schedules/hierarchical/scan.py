"""Two-level scans, for nodes whose ranks are consecutive.

Each node scans its own ranks, and its last rank hands the total to the next node's first rank, its
*head*. The heads then scan between the nodes, which gives each its own result. That is also just
what the other ranks of its node have yet to put before theirs.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from math import lcm

from hpccoll.schedules.algorithms.prefix import shift_up
from hpccoll.schedules.collectives import COLLECTIVES, SCAN
from hpccoll.schedules.hierarchical.levels import NAME, Nodes, check_levels, node_of_each_rank
from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.steps import (
    Complexity,
    Position,
    Reduce,
    Round,
    Send,
    copy,
    renumber,
    without_copies,
)

SCANS = tuple(name for name, each in COLLECTIVES.items() if each.is_scan)


def two_level_scan(collective: str, nodes: Nodes, local: Algorithm, across: Algorithm) -> Algorithm:
    """`local` and `across` are inclusive scans, whichever `collective` is.

    Steps: those of both levels, and 2 more. Bytes on a node's link: n more than `across`.
    Source: MPICH's SMP-aware scan, with the head in the place of a broadcast's root.
    """
    check_levels(collective, SCANS)
    check_levels(SCAN.name, SCANS, local, across)
    if not is_in_rank_order(nodes):
        raise ValueError(f"a two-level scan needs nodes that list the ranks in order, not {nodes}")
    levels = _Levels(nodes, local, across)
    rounds = levels.inclusive if collective == SCAN.name else levels.exclusive
    return Algorithm(collective, NAME, rounds, levels.complexity, lambda size: len(levels.message))


def is_in_rank_order(nodes: Nodes) -> bool:
    ranks = list(chain.from_iterable(nodes))
    return ranks == list(range(len(ranks)))


class _Levels:
    def __init__(self, nodes: Nodes, local: Algorithm, across: Algorithm) -> None:
        self._nodes = nodes
        self._local = local
        self._across = across
        self._node_of = node_of_each_rank(nodes)
        self._heads = [node[0] for node in nodes]
        self._largest_node = max(map(len, nodes))
        # A scan's chunk count is a power of two, so that of fewer ranks divides this too.
        counts = local.chunk_count(self._largest_node), across.chunk_count(len(nodes))
        self.message = range(lcm(*counts))

    def inclusive(self, position: Position) -> Iterator[Round]:
        """A head's contribution counts towards the total of the node before."""
        rank, home = position.rank, self._node_of[position.rank]
        node = self._nodes[home]
        if rank == node[0]:
            if home > 0 and len(self._nodes[home - 1]) > 1:
                yield [Reduce((rank - 1, rank), self.message)]
            yield from self._scan(self._across, self._heads, rank)
        else:
            yield from self._scan(self._local, node[1:], rank)
            if rank == node[-1] and rank + 1 < position.size:
                yield [Send(rank + 1, self.message)]
        yield self._put_head_first(position, node)

    def exclusive(self, position: Position) -> Iterator[Round]:
        rank, home = position.rank, self._node_of[position.rank]
        node = self._nodes[home]
        yield from self._scan(self._local, node, rank)
        yield shift_up(position, self.message)
        if home > 0:
            if rank == node[0]:
                yield from self._scan(self._across, self._heads[1:], rank)
            yield self._put_head_first(position, node)

    def complexity(self, size: int, arity: int) -> Complexity:
        """An estimate: the sum of the levels' costs, as if all links were alike."""
        parts = (
            self._local.complexity(max(self._largest_node, 2), arity),
            self._across.complexity(max(len(self._nodes), 2), arity),
            Complexity(rounds=2, traffic=self._largest_node, reduced=2),
        )
        rounds, traffic, reduced = (sum(column) for column in zip(*parts, strict=True))
        return Complexity(int(rounds), traffic, reduced)

    def _scan(self, algorithm: Algorithm, ranks: Sequence[int], rank: int) -> Iterator[Round]:
        if len(ranks) > 1:
            chunk_count, rounds = algorithm.schedule(Position(ranks.index(rank), len(ranks)))
            yield from without_copies(renumber(rounds, ranks, self.message, chunk_count), rank)

    def _put_head_first(self, position: Position, node: Sequence[int]) -> Round:
        head, *others = node
        if position.rank != head:
            return [Reduce((head, position.rank), self.message)]
        return [*(Send(peer, self.message) for peer in others), copy(position, self.message)]
