"""Two-level all-to-all: short blocks cross in one message for each pair of nodes.

For each other node, a node has a *relay*. A short block takes three *hops*: to the relay, to the
other node's relay, and to its target. A long one goes straight there, and only its length hops. So
the two ends of each block choose its route, and need no length that all ranks agree on.

Source: Träff and Rougier, "MPI collectives and datatypes for hierarchical all-to-all
communication" (2014).
"""

from collections import defaultdict
from functools import partial

from hpccoll.schedules.algorithms import direct
from hpccoll.schedules.collectives import ALL_TO_ALL
from hpccoll.schedules.hierarchical.levels import NAME, Nodes, check_nodes, node_of_each_rank
from hpccoll.schedules.registry import Algorithm, on_blocks
from hpccoll.schedules.steps import Cut, Hop, Pairs


def in_hops(nodes: Nodes, short_bytes: int) -> Algorithm:
    """Steps: 3, and for the other blocks those of `windowed`."""
    check_nodes(nodes, 1)
    straight = on_blocks(ALL_TO_ALL.name, NAME, direct.windowed, None, Cut.PIECES)
    hops = partial(_hops, nodes, node_of_each_rank(nodes))
    return straight._replace(hops=hops, short_bytes=short_bytes)


def most_blocks_in_a_hop(nodes: Nodes) -> tuple[int, int]:
    """Return the most that a rank holds, and the most in one message inside a node."""
    sizes = set(map(len, nodes))
    in_message = {size: -(-len(nodes) // size) * max(sizes) for size in sizes}
    return max(size * blocks for size, blocks in in_message.items()), max(in_message.values())


def _hops(nodes: Nodes, node_of: list[int], rank: int) -> list[Hop]:
    home = node_of[rank]
    node = nodes[home]
    inwards, across, outwards = (Hop(defaultdict(list), defaultdict(list)) for _ in range(3))
    for index, other in enumerate(nodes):
        if index == home:
            continue
        relay, their_relay = node[index % len(node)], other[home % len(other)]
        inwards.sent[relay].append(Pairs((rank,), other))
        outwards.received[relay].append(Pairs(other, (rank,)))
        if relay == rank:
            across.sent[their_relay].append(Pairs(node, other))
            across.received[their_relay].append(Pairs(other, node))
            for peer in node:
                inwards.received[peer].append(Pairs((peer,), other))
                outwards.sent[peer].append(Pairs(other, (peer,)))
    return [inwards, across, outwards]
