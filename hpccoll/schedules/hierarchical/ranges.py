"""Two-level all-gather, reduce-scatter, gather and scatter.

Short blocks travel in few messages, each of which is a range of blocks. Only neighbouring blocks
can share a message, so the ranks are cut into *laps*: ranges in which each node's ranks are
consecutive. Ranks placed in blocks make one lap, and round-robin makes one for each time round the
nodes. A *slice* is a lap or a part of one, and has a *leader* in every node.

Long blocks travel one by one. Each has a *relay* in every node, which passes it between its owner
and that node's ranks. In the owner's node the relay is the owner, and elsewhere the rank in the
same place. In each *turn*, a node's relays deal with the blocks of one node, or with some of them.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from hpccoll.schedules.collectives import ALL_GATHER, COLLECTIVES, GATHER, REDUCE_SCATTER, SCATTER
from hpccoll.schedules.hierarchical.levels import (
    NAME,
    Nodes,
    check_levels,
    check_nodes,
    is_in_rank_order,
    node_of_each_rank,
)
from hpccoll.schedules.registry import Algorithm, on_blocks
from hpccoll.schedules.steps import (
    Cut,
    Position,
    Receive,
    Reduce,
    Round,
    Send,
    chunk,
    copy,
    regroup,
    renumber,
    spread,
    take_over,
    without_copies,
)

ON_BLOCKS = (ALL_GATHER.name, REDUCE_SCATTER.name)
ROOTED_ON_BLOCKS = (GATHER.name, SCATTER.name)


class Lap(NamedTuple):
    ranks: range
    starts: dict[int, int]  # the first rank of each node that has any in the lap, in rank order


def in_ranges(collective: str, nodes: Nodes, across: Algorithm, leaders: int) -> Algorithm:
    """Leaders run `across` between the nodes, with a node's blocks in the place of a rank's.

    Each node has `leaders` of them, so that many slices are under way at a time.

    Steps: 2 more than `across`, for every `leaders` laps. Bytes on a node's link: as `across`.
    Source: the gather, all-gather and broadcast of Open MPI's hierarchical collectives.
    """
    check_levels(collective, ON_BLOCKS, across)
    check_nodes(nodes, leaders)
    ranges = _Ranges(nodes, across, leaders)
    rounds = ranges.reduce_scatter if COLLECTIVES[collective].has_op else ranges.all_gather
    return on_blocks(collective, NAME, rounds, complexity=None, cut=Cut.WINDOW)


def by_leaders(collective: str, nodes: Nodes, local: Algorithm, across: Algorithm) -> Algorithm:
    """A gather or scatter, for nodes whose ranks are consecutive. The root leads its own node.

    Steps: those of both levels. Messages between nodes: as in `across`.
    Source: Open MPI's hierarchical gather and scatter.
    """
    check_levels(collective, ROOTED_ON_BLOCKS, local, across)
    if not is_in_rank_order(nodes):
        raise ValueError(f"by_leaders needs nodes that list the ranks in order, not {nodes}")
    node_of, firsts = node_of_each_rank(nodes), [node[0] for node in nodes]

    def rounds(position: Position) -> list[Round]:
        rank, size, root, _ = position
        home, leaders = node_of[rank], firsts.copy()
        leaders[node_of[root]] = root
        node = range(nodes[home][0], nodes[home][-1] + 1)
        in_node = Position(node.index(rank), len(node), node.index(leaders[home]))
        inside = list(renumber(local.schedule(in_node).rounds, node, node, len(node)))
        if rank != leaders[home] or len(nodes) == 1:
            return inside
        steps = across.rounds(Position(home, len(nodes), node_of[root]))
        between = list(without_copies(regroup(steps, leaders, [*firsts, size]), rank))
        return inside + between if collective == GATHER.name else between + inside

    return on_blocks(collective, NAME, rounds, complexity=None, cut=Cut.WINDOW)


def laps_of(nodes: Nodes) -> list[Lap]:
    node_of = node_of_each_rank(nodes)
    laps = []
    first = 0
    starts: dict[int, int] = {}
    for rank, node in enumerate(node_of):
        if node in starts and node != node_of[rank - 1]:
            laps.append(Lap(range(first, rank), starts))
            first, starts = rank, {}
        starts.setdefault(node, rank)
    return [*laps, Lap(range(first, len(node_of)), starts)]


class _Slice(NamedTuple):
    ranks: range
    lap: Lap


class _View(NamedTuple):
    """The slices that are under way together, as one rank sees them."""

    node: tuple[int, ...]
    led: range  # by this rank; it may be empty
    owners: list[int]  # the node's other ranks whose blocks lie in `led`
    others: dict[int, range]  # by leader
    leader_of_own_block: list[int]  # if it is one of the others


class _Ranges:
    def __init__(self, nodes: Nodes, across: Algorithm, leaders: int) -> None:
        self._nodes = nodes
        self._across = across
        self._node_of = node_of_each_rank(nodes)
        laps = laps_of(nodes)
        parts = max(leaders // len(laps), 1)
        slices = [
            _Slice(ranks, lap)
            for lap in laps
            for part in range(parts)
            if (ranks := spread(chunk(part), parts, over=lap.ranks))
        ]
        self._batches = [slices[at : at + leaders] for at in range(0, len(slices), leaders)]

    def all_gather(self, position: Position) -> Iterator[Round]:
        rank = position.rank
        for batch in self._batches:
            view = self._view(rank, batch)
            gather: Round = [Send(leader, chunk(rank)) for leader in view.leader_of_own_block]
            gather += [copy(position, chunk(rank))] if rank in view.led else []
            yield gather + [Receive(owner, chunk(owner)) for owner in view.owners]
            yield from without_copies(self._between_nodes(rank, batch), rank)
            share: Round = [Send(peer, view.led) for peer in view.node if view.led and peer != rank]
            yield share + [Receive(leader, ranks) for leader, ranks in view.others.items()]

    def reduce_scatter(self, position: Position) -> Iterator[Round]:
        rank = position.rank
        for batch in self._batches:
            view = self._view(rank, batch)
            steps: Round = [Send(leader, ranks) for leader, ranks in view.others.items()]
            steps += [Reduce(view.node, view.led)] if view.led and len(view.node) > 1 else []
            yield steps
            yield from self._between_nodes(rank, batch)
            scatter: Round = [Send(owner, chunk(owner)) for owner in view.owners]
            scatter += [copy(position, chunk(rank))] if rank in view.led else []
            yield scatter + [take_over(leader, chunk(rank)) for leader in view.leader_of_own_block]

    def _view(self, rank: int, batch: list[_Slice]) -> _View:
        node = self._nodes[self._node_of[rank]]
        others = {leader: each.ranks for leader, each in zip(node, batch, strict=False)}
        led = others.pop(rank, range(0))
        owners = [peer for peer in node if peer in led and peer != rank]
        own_leader = [leader for leader, ranks in others.items() if rank in ranks]
        return _View(node, led, owners, others, own_leader)

    def _between_nodes(self, rank: int, batch: list[_Slice]) -> Iterator[Round]:
        own_node = self._node_of[rank]
        place = self._nodes[own_node].index(rank)
        if place >= len(batch) or len(self._nodes) == 1:
            return
        ranks, lap = batch[place]
        absent = [node for node in range(len(self._nodes)) if node not in lap.starts]
        order = [*lap.starts, *absent]
        starts = [*lap.starts.values()]
        # Nodes whose blocks lie outside the slice take part with none.
        before, inside = bisect_right(starts, ranks.start), bisect_right(starts, ranks.stop)
        bounds = [ranks.start] * before + starts[before:inside]
        bounds += [ranks.stop] * (len(order) + 1 - inside)
        rounds = self._across.rounds(Position(order.index(own_node), len(order)))
        yield from regroup(rounds, [self._nodes[node][place] for node in order], bounds)


def by_relays(collective: str, nodes: Nodes, relays: int) -> Algorithm:
    """One turn's messages between the nodes go together with another's inside them.

    Steps: about one for each node, if `relays` is the size of a node. Bytes: n(p - 1)/p, and less
    on a node's link.
    Source: the pairwise exchange, between the ranks in the same place of their nodes.
    """
    check_levels(collective, ON_BLOCKS)
    check_nodes(nodes, relays)
    relayed = _Relays(nodes, relays)
    rounds = relayed.reduce_scatter if COLLECTIVES[collective].has_op else relayed.all_gather
    return on_blocks(collective, NAME, rounds, complexity=None, cut=Cut.PIECES)


class _Turn(NamedTuple):
    """One rank's part in a turn."""

    served: int | None  # the rank of another node whose relay it is
    own_relay: int | None  # in the node that deals with its block now
    owners: dict[int, int]  # of the blocks that its node deals with, by relay


_NO_TURN = _Turn(served=None, own_relay=None, owners={})


class _Relays:
    def __init__(self, nodes: Nodes, relays: int) -> None:
        self._nodes = nodes
        self._node_of = node_of_each_rank(nodes)
        starts = range(0, max(map(len, nodes)), relays)
        self._places_by_turn = [range(start, start + relays) for start in starts]

    def all_gather(self, position: Position) -> Iterator[Round]:
        rank = position.rank
        neighbours = [peer for peer in self._nodes[self._node_of[rank]] if peer != rank]
        own_block = [copy(position, chunk(rank))]
        # A node's first turn is with itself, and so has nothing to fetch.
        for shared, fetched in pairwise([*self._turns(rank), _NO_TURN]):
            steps: Round = []
            if fetched.own_relay is not None:
                steps.append(Send(fetched.own_relay, chunk(rank)))
            if rank in shared.owners:
                steps += [Send(peer, chunk(shared.owners[rank])) for peer in neighbours]
            steps += own_block
            if fetched.served is not None:
                steps.append(Receive(fetched.served, chunk(fetched.served)))
            others = ((relay, owner) for relay, owner in shared.owners.items() if relay != rank)
            yield steps + [Receive(relay, chunk(owner)) for relay, owner in others]
            own_block = []

    def reduce_scatter(self, position: Position) -> Iterator[Round]:
        rank = position.rank
        node = self._nodes[self._node_of[rank]]
        for delivered, reduced in pairwise([_NO_TURN, *self._turns(rank), _NO_TURN]):
            others = ((relay, owner) for relay, owner in reduced.owners.items() if relay != rank)
            steps: Round = [Send(relay, chunk(owner)) for relay, owner in others]
            if delivered.served is not None:
                steps.append(Send(delivered.served, chunk(delivered.served)))
            if delivered.own_relay is not None:
                steps.append(Reduce((rank, delivered.own_relay), chunk(rank)))
            if rank in reduced.owners and len(node) > 1:
                steps.append(Reduce(node, chunk(reduced.owners[rank])))
            yield steps

    def _turns(self, rank: int) -> Iterator[_Turn]:
        nodes, home = self._nodes, self._node_of[rank]
        node = nodes[home]
        own_place = node.index(rank)
        for distance in range(len(nodes)):
            ahead, behind = nodes[(home + distance) % len(nodes)], nodes[home - distance]
            for places in self._places_by_turn:
                owners = {node[at % len(node)]: ahead[at] for at in places if at < len(ahead)}
                if distance == 0:
                    yield _NO_TURN._replace(owners=owners)
                else:
                    own_relay = behind[own_place % len(behind)] if own_place in places else None
                    yield _Turn(owners.get(rank), own_relay, owners)
