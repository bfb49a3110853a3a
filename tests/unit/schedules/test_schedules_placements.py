"""Two-level collectives on blocks, and scans, are proved, and their traffic is counted."""

import math
import random
from collections import Counter
from itertools import accumulate, pairwise, permutations

import pytest

from hpccoll.schedules.hierarchical.hops import in_hops, most_blocks_in_a_hop
from hpccoll.schedules.hierarchical.levels import SCANS, two_level_scan
from hpccoll.schedules.hierarchical.ranges import (
    ON_BLOCKS,
    ROOTED_ON_BLOCKS,
    by_leaders,
    by_relays,
    in_ranges,
    laps_of,
)
from hpccoll.schedules.registry import find, names
from hpccoll.schedules.steps import Pairs, Send
from hpccoll.schedules.verifier import ScheduleError, verify

RANDOM_CASES = 15
MOST_NODES = 7
MOST_RANKS_PER_NODE = 5


def in_blocks(sizes, generator=None):
    return tuple(tuple(range(*ends)) for ends in pairwise(accumulate(sizes, initial=0)))


def round_robin(sizes, generator=None):
    turns = range(max(sizes))
    return dealt([node for turn in turns for node, size in enumerate(sizes) if turn < size])


def shuffled(sizes, generator):
    node_of = [node for node, size in enumerate(sizes) for _ in range(size)]
    generator.shuffle(node_of)
    return dealt(node_of)


def dealt(node_of):
    nodes = range(max(node_of) + 1)
    return tuple(tuple(rank for rank, at in enumerate(node_of) if at == node) for node in nodes)


def random_sizes(generator):
    smallest = generator.randint(1, MOST_RANKS_PER_NODE)
    count = generator.randint(1, MOST_NODES)
    return [generator.randint(smallest, MOST_RANKS_PER_NODE) for _ in range(count)]


def rounds_of(algorithm, size):
    return algorithm.complexity(max(size, 2), 2).rounds


def prove(algorithm, nodes, most_rounds):
    """Return the chunks that leave each node, and those that enter it."""
    node_of = {rank: index for index, node in enumerate(nodes) for rank in node}
    proof = verify(algorithm, len(node_of))
    assert proof.rounds <= most_rounds, nodes
    outwards, inwards = Counter(), Counter()
    for rank, schedule in enumerate(proof.schedules):
        for step in (step for steps in schedule.rounds for step in steps):
            if isinstance(step, Send) and node_of[step.peer] != node_of[rank]:
                outwards[node_of[rank]] += len(step.chunks)
                inwards[node_of[step.peer]] += len(step.chunks)
    return outwards, inwards


@pytest.mark.parametrize("collective", ON_BLOCKS)
@pytest.mark.parametrize("place", [in_blocks, round_robin, shuffled])
def test_each_foreign_block_crosses_a_nodes_link_once(collective, place):
    generator = random.Random(collective)
    for _ in range(RANDOM_CASES):
        sizes = random_sizes(generator)
        nodes, helpers = place(sizes, generator), generator.randint(1, min(sizes))
        across = find(collective, generator.choice(names(collective)))
        foreign = Counter({node: sum(sizes) - size for node, size in enumerate(sizes)})
        batches = math.ceil(len(laps_of(nodes)) / helpers)
        turns = len(nodes) * math.ceil(max(sizes) / helpers)
        rounds_in_ranges = batches * (rounds_of(across, len(nodes)) + 2)
        for algorithm, most_rounds in (
            (in_ranges(collective, nodes, across, helpers), rounds_in_ranges),
            (by_relays(collective, nodes, helpers), turns + 1),
        ):
            outwards, inwards = prove(algorithm, nodes, most_rounds)
            assert (inwards if collective == "all_gather" else outwards) == foreign, nodes


@pytest.mark.parametrize("collective", SCANS)
def test_a_scan_puts_one_message_more_on_a_link_than_its_upper_level(collective):
    generator = random.Random(collective)
    for _ in range(2 * RANDOM_CASES):
        nodes = in_blocks(random_sizes(generator))
        local, across = (find("scan", generator.choice(names("scan"))) for _ in range(2))
        algorithm = two_level_scan(collective, nodes, local, across)
        most_rounds = rounds_of(local, max(map(len, nodes))) + rounds_of(across, len(nodes)) + 2
        outwards, inwards = prove(algorithm, nodes, most_rounds)
        most = 1 + across.complexity(max(len(nodes), 2), 2).traffic
        busiest = max([0, *outwards.values(), *inwards.values()])
        assert busiest <= most * algorithm.chunk_count(0), nodes


def test_laps():
    def laps(nodes):
        return [lap.ranks for lap in laps_of(nodes)]

    assert laps(in_blocks([3, 1, 2])) == [range(6)]
    assert laps(round_robin([3, 2, 3])) == [range(3), range(3, 6), range(6, 8)]
    assert laps(((0, 1, 4, 5), (2, 3, 6, 7))) == [range(4), range(4, 8)]


def test_a_scan_refuses_nodes_out_of_rank_order():
    chain = find("scan", "ring")
    with pytest.raises(ValueError, match="list the ranks in order"):
        two_level_scan("scan", round_robin([2, 2]), chain, chain)


@pytest.mark.parametrize("collective", ROOTED_ON_BLOCKS)
def test_a_gather_or_scatter_has_one_message_for_each_other_node(collective):
    generator = random.Random(collective)
    for _ in range(4 * RANDOM_CASES):
        nodes = in_blocks(random_sizes(generator))
        node_of = [index for index, node in enumerate(nodes) for _ in node]
        local, across = (find(collective, generator.choice(names(collective))) for _ in range(2))
        algorithm = by_leaders(collective, nodes, local, across)
        proof = verify(algorithm, len(node_of), root=generator.randrange(len(node_of)))
        crossing = [
            step
            for rank, schedule in enumerate(proof.schedules)
            for steps in schedule.rounds
            for step in steps
            if isinstance(step, Send) and node_of[step.peer] != node_of[rank]
        ]
        assert len(crossing) == len(nodes) - 1
        inside = rounds_of(local, max(map(len, nodes)))
        assert proof.rounds <= inside + rounds_of(across, len(nodes))


@pytest.mark.parametrize("place", [in_blocks, round_robin, shuffled])
def test_an_all_to_all_has_one_bundle_for_each_pair_of_nodes(place):
    generator = random.Random(0)
    for _ in range(RANDOM_CASES):
        nodes = place(random_sizes(generator), generator)
        node_of = {rank: index for index, node in enumerate(nodes) for rank in node}
        algorithm, (most_held, most_inside) = in_hops(nodes, 8), most_blocks_in_a_hop(nodes)
        verify(algorithm, len(node_of))
        crossing = []
        for rank, home in node_of.items():
            for hop in algorithm.hops(rank):
                blocks = {
                    peer: sum(len(sources) * len(targets) for sources, targets in bundle)
                    for peer, bundle in hop.sent.items()
                }
                crossing += [(home, node_of[peer]) for peer in blocks if node_of[peer] != home]
                assert sum(blocks.values()) <= most_held
                assert all(n <= most_inside for peer, n in blocks.items() if node_of[peer] == home)
        assert sorted(crossing) == list(permutations(range(len(nodes)), 2))


@pytest.mark.parametrize(
    ("index", "side", "pairs", "complaint"),
    [
        (0, "sent", Pairs((1,), (2, 3)), "starts with another's block"),
        (1, "sent", Pairs((0,), (2, 3)), "does not send what it holds"),
        (1, "received", Pairs((3, 2), (0, 1)), "list different blocks"),
    ],
)
def test_a_fault_in_the_hops_is_found(index, side, pairs, complaint):
    algorithm = in_hops(((0, 1), (2, 3)), 8)
    hops = list(map(algorithm.hops, range(4)))
    (bundle,) = getattr(hops[index][index], side).values()
    bundle[:] = [pairs]
    with pytest.raises(ScheduleError, match=complaint):
        verify(algorithm._replace(hops=hops.__getitem__), 4)


def test_hops_that_stop_short_are_found():
    algorithm = in_hops(((0, 1), (2, 3)), 8)
    with pytest.raises(ScheduleError, match="does not end at its target"):
        verify(algorithm._replace(hops=lambda rank: algorithm.hops(rank)[:-1]), 4)
