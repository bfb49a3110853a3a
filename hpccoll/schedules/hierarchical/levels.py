"""Two-level collectives without blocks: inside each node, between the nodes, and inside again.

Except in a scan, the message is cut in *slices*. Each node's s-th rank is its *leader* for slice s,
and those leaders alone take that slice between the nodes. In the root's node, ranks are counted
from the root.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from math import lcm

from hpccoll.schedules.algorithms.prefix import shift_up
from hpccoll.schedules.collectives import ALL_REDUCE, COLLECTIVES, REDUCE, SCAN
from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.steps import (
    Position,
    Receive,
    Reduce,
    Round,
    Send,
    chunk,
    copy,
    renumber,
    spread,
    unfinished,
    without_copies,
)

Nodes = tuple[tuple[int, ...], ...]

NAME = "two_level"  # of every algorithm that is composed for a placement
# These have a setting for each level.
TWO_LEVEL_COLLECTIVES = tuple(
    name for name, each in COLLECTIVES.items() if not (each.has_counts or each.is_scan)
)
SCANS = tuple(name for name, each in COLLECTIVES.items() if each.is_scan)


def two_level(
    collective: str, nodes: Nodes, local: Algorithm | None, across: Algorithm, slices: int
) -> Algorithm:
    """One flat algorithm for the group whose nodes hold the ranks in `nodes`.

    `across` runs between the nodes and `local` inside each. With `local=None`, every slice goes
    straight to its leader and comes straight back.
    """
    check_levels(collective, TWO_LEVEL_COLLECTIVES, local, across)
    check_nodes(nodes, slices)
    hierarchy = _Hierarchy(collective, nodes, local, across, slices)
    return Algorithm(
        collective,
        NAME,
        hierarchy.rounds,
        chunk_count=lambda size: len(hierarchy.message),
        single_hop=not hierarchy.collective.has_op,
    )


def check_levels(collective: str, choices: Sequence[str], *levels: Algorithm | None) -> None:
    if collective not in choices:
        raise ValueError(f"{NAME} is for {', '.join(choices)}, not {collective!r}")
    for level in levels:
        if level is not None and level.collective != collective:
            raise ValueError(f"{level.collective}'s {level.name} cannot be a level of {collective}")


def check_nodes(nodes: Nodes, slices: int) -> None:
    ranks = sorted(chain.from_iterable(nodes))
    if not ranks or ranks != list(range(len(ranks))):
        raise ValueError(f"nodes must hold each rank of the group once, not {nodes}")
    smallest = min(map(len, nodes))
    if not 1 <= slices <= smallest:
        raise ValueError(f"slices must be from 1 to the smallest node's {smallest}, not {slices}")


def node_of_each_rank(nodes: Nodes) -> list[int]:
    node_of = [0] * sum(map(len, nodes))
    for index, node in enumerate(nodes):
        for rank in node:
            node_of[rank] = index
    return node_of


class _Hierarchy:
    """What is the same for all ranks and roots."""

    def __init__(
        self, collective: str, nodes: Nodes, local: Algorithm | None, across: Algorithm, slices: int
    ) -> None:
        self.collective = COLLECTIVES[collective]
        self.nodes = nodes
        self.local = local
        self.across = across
        self.node_of = node_of_each_rank(nodes)
        self.ranks_in_place = [[node[place] for node in nodes] for place in range(slices)]
        self.message = range(self._chunk_count(slices))
        self.slices = [spread(chunk(index), slices, over=self.message) for index in range(slices)]

    def rounds(self, position: Position) -> Iterator[Round]:
        member = _Member(self, position)
        if self.collective is ALL_REDUCE:
            return member.all_reduce()
        if self.collective is REDUCE:
            return unfinished(member.reduce())  # only the root rounds
        return member.broadcast()

    def _chunk_count(self, slices: int) -> int:
        # Smaller nodes get slightly uneven chunks: a multiple of every node's count could be huge.
        across = self.across.chunk_count(len(self.nodes))
        local = 1 if self.local is None else self.local.chunk_count(max(map(len, self.nodes)))
        if self.collective is ALL_REDUCE:  # its local level runs on all slices at once
            return lcm(slices * across, local)
        return slices * lcm(across, local)


class _Member:
    """One rank's rounds."""

    def __init__(self, hierarchy: _Hierarchy, position: Position) -> None:
        self._hierarchy = hierarchy
        self._position = position
        self._rank = position.rank
        self._root = position.root if hierarchy.collective.has_root else hierarchy.nodes[0][0]
        self._node = self._ranks_of(hierarchy.node_of[self._rank])
        self._slices = dict(zip(self._node, hierarchy.slices, strict=False))  # by leader

    def all_reduce(self) -> Iterator[Round]:
        hierarchy = self._hierarchy
        if hierarchy.local is None:
            yield self._reduce_at_leaders()
        else:
            inside = self._inside(hierarchy.local, hierarchy.message, root=self._node[0])
            if len(hierarchy.nodes) == 1:
                yield from inside
                return
            yield from unfinished(inside)
        yield from self._across()
        yield self._send_slices_to(self._node)

    def reduce(self) -> Iterator[Round]:
        if self._hierarchy.local is None:
            yield self._reduce_at_leaders()
        else:
            yield from self._inside_by_slice(self._hierarchy.local)
        yield from self._across()
        if self._root in self._node:
            yield self._send_slices_to([self._root])

    def broadcast(self) -> Iterator[Round]:
        local = self._hierarchy.local
        if local is None:
            if self._root in self._node:
                yield self._scatter_to_leaders()
            yield from self._across()
            yield self._send_slices_to([rank for rank in self._node if rank != self._root])
        elif self._root in self._node:
            yield from self._inside(local, self._hierarchy.message, self._root)
            yield from self._across()
        else:
            yield from self._across()
            yield from self._inside_by_slice(local)

    def _reduce_at_leaders(self) -> Round:
        steps: Round = [Send(leader, chunks) for leader, chunks in self._others_slices()]
        if self._rank in self._slices and len(self._node) > 1:
            steps.append(Reduce(self._node, self._slices[self._rank]))
        return steps

    def _scatter_to_leaders(self) -> Round:
        if self._rank == self._root:
            return [Send(leader, chunks) for leader, chunks in self._others_slices()]
        if self._rank in self._slices:
            return [Receive(self._root, self._slices[self._rank])]
        return []

    def _send_slices_to(self, takers: Sequence[int]) -> Round:
        steps: Round = []
        if own_slice := self._slices.get(self._rank):
            steps += [Send(taker, own_slice) for taker in takers if taker != self._rank]
        if self._rank in takers:
            steps += [Receive(leader, chunks) for leader, chunks in self._others_slices()]
        return steps

    def _others_slices(self) -> list[tuple[int, range]]:
        return [(leader, chunks) for leader, chunks in self._slices.items() if leader != self._rank]

    def _inside_by_slice(self, local: Algorithm) -> Iterator[Round]:
        # One after the other: rounds of different roots, if joined, could wait in a cycle.
        for leader, chunks in self._slices.items():
            yield from self._inside(local, chunks, root=leader)

    def _inside(self, local: Algorithm, chunks: range, root: int) -> Iterator[Round]:
        return self._run(
            local, self._node, chunks, self._node.index(self._rank), self._node.index(root)
        )

    def _across(self) -> Iterator[Round]:
        if self._rank not in self._slices:
            return
        hierarchy = self._hierarchy
        place = self._node.index(self._rank)
        own_node, root_node = hierarchy.node_of[self._rank], hierarchy.node_of[self._root]
        leaders = hierarchy.ranks_in_place[place].copy()
        leaders[root_node] = self._ranks_of(root_node)[place]
        own_slice = self._slices[self._rank]
        yield from self._run(hierarchy.across, leaders, own_slice, own_node, root_node)

    def _run(
        self,
        algorithm: Algorithm,
        ranks: Sequence[int],
        chunks: range,
        own_index: int,
        root_index: int,
    ) -> Iterator[Round]:
        if len(ranks) > 1:
            position = Position(own_index, len(ranks), root_index, self._position.arity)
            chunk_count, rounds = algorithm.schedule(position)
            yield from renumber(rounds, ranks, chunks, chunk_count)

    def _ranks_of(self, node: int) -> tuple[int, ...]:
        """A node's ranks, leaders first. The root is one, which saves its slice a hop."""
        ranks = self._hierarchy.nodes[node]
        if node != self._hierarchy.node_of[self._root]:
            return ranks
        start = ranks.index(self._root)
        return ranks[start:] + ranks[:start]


def two_level_scan(collective: str, nodes: Nodes, local: Algorithm, across: Algorithm) -> Algorithm:
    """For nodes whose ranks are consecutive. Both levels are inclusive, whichever the scan is.

    Each node scans its own ranks, and its last rank hands the total to the next node's first rank,
    its *head*. The heads then scan between the nodes, which gives each its own result. That is also
    just what the other ranks of its node have yet to put before theirs.

    Steps: those of both levels, and 2 more. Bytes on a node's link: n more than `across`.
    Source: MPICH's SMP-aware scan, with the head in the place of a broadcast's root.
    """
    check_levels(collective, SCANS)
    check_levels(SCAN.name, SCANS, local, across)
    if not is_in_rank_order(nodes):
        raise ValueError(f"a two-level scan needs nodes that list the ranks in order, not {nodes}")
    scan = _Scan(nodes, local, across)
    rounds = scan.inclusive if collective == SCAN.name else scan.exclusive
    return Algorithm(collective, NAME, rounds, chunk_count=lambda size: len(scan.message))


def is_in_rank_order(nodes: Nodes) -> bool:
    ranks = list(chain.from_iterable(nodes))
    return ranks == list(range(len(ranks)))


class _Scan:
    def __init__(self, nodes: Nodes, local: Algorithm, across: Algorithm) -> None:
        self._nodes = nodes
        self._local = local
        self._across = across
        self._node_of = node_of_each_rank(nodes)
        self._heads = [node[0] for node in nodes]
        # A scan's chunk count is a power of two, so that of fewer ranks divides this too.
        counts = local.chunk_count(max(map(len, nodes))), across.chunk_count(len(nodes))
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

    def _scan(self, algorithm: Algorithm, ranks: Sequence[int], rank: int) -> Iterator[Round]:
        if len(ranks) > 1:
            chunk_count, rounds = algorithm.schedule(Position(ranks.index(rank), len(ranks)))
            yield from without_copies(renumber(rounds, ranks, self.message, chunk_count), rank)

    def _put_head_first(self, position: Position, node: Sequence[int]) -> Round:
        head, *others = node
        if position.rank != head:
            return [Reduce((head, position.rank), self.message)]
        return [*(Send(peer, self.message) for peer in others), copy(position, self.message)]
