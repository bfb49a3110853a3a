"""Two-level all-gather and reduce-scatter for long blocks, which travel one by one.

Each block has a *relay* in every node, which passes it between its owner and that node's ranks. In
the owner's node the relay is the owner, and elsewhere the rank in the same place. In each *turn*,
a node's relays deal with the blocks of one node, or with some of them.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from hpccoll.schedules.complexity import Complexity, others_share
from hpccoll.schedules.hierarchy import NAME, Nodes, check_levels, check_nodes, node_of_each_rank
from hpccoll.schedules.hierarchy_ranges import ON_BLOCKS
from hpccoll.schedules.registry import REDUCING, Algorithm, on_blocks
from hpccoll.schedules.steps import Cut, Position, Receive, Reduce, Round, Send, chunk, copy


def by_relays(collective: str, nodes: Nodes, relays: int) -> Algorithm:
    """One turn's messages between the nodes go together with another's inside them.

    Steps: about one for each node, if `relays` is the size of a node. Bytes: n(p - 1)/p, and less
    on a node's link.
    Source: the pairwise exchange, between the ranks in the same place of their nodes.
    """
    check_levels(collective, ON_BLOCKS)
    check_nodes(nodes, relays)
    relayed = _Relays(collective, nodes, relays)
    rounds = relayed.all_gather if collective == "all_gather" else relayed.reduce_scatter
    return on_blocks(collective, NAME, rounds, relayed.complexity, Cut.PIECES)


class _Turn(NamedTuple):
    """One rank's part in a turn."""

    served: int | None  # the rank of another node whose relay it is
    own_relay: int | None  # in the node that deals with its block now
    owners: dict[int, int]  # of the blocks that its node deals with, by relay


_NO_TURN = _Turn(served=None, own_relay=None, owners={})


class _Relays:
    def __init__(self, collective: str, nodes: Nodes, relays: int) -> None:
        self._reduces = collective in REDUCING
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

    def complexity(self, size: int, arity: int) -> Complexity:
        """An estimate, for equal nodes."""
        turns = len(self._nodes) * len(self._places_by_turn)
        return Complexity(turns + 1, others_share(size), others_share(size) * self._reduces)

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
