"""Two-level schedules are proved on random placements, and put no extra byte on the wire."""

import random
from collections import Counter
from fractions import Fraction
from itertools import product

import pytest

from hpccoll.schedules.hierarchical.levels import TWO_LEVEL_COLLECTIVES, two_level
from hpccoll.schedules.registry import find, names
from hpccoll.schedules.steps import Position, Send
from hpccoll.schedules.verifier import verify

RANDOM_CASES = 150
MOST_NODES = 6
MOST_RANKS_PER_NODE = 6
ROUND_ROBIN = ((0, 2), (1, 3))

every_collective = pytest.mark.parametrize("collective", TWO_LEVEL_COLLECTIVES)


def algorithms_of(collective):
    return [find(collective, name) for name in names(collective)]


def shuffled_nodes(node_sizes, generator):
    ranks = list(range(sum(node_sizes)))
    generator.shuffle(ranks)
    return tuple(tuple(ranks.pop() for _ in range(size)) for size in node_sizes)


def sent_between_ranks(proof):
    """The messages' worth that goes from rank to rank."""
    sent = Counter()
    for rank, schedule in enumerate(proof.schedules):
        for steps in schedule.rounds:
            for step in steps:
                if isinstance(step, Send):
                    sent[rank, step.peer] += Fraction(len(step.chunks), schedule.chunk_count)
    return sent


def sent_between_nodes(proof, nodes):
    node_of = {rank: index for index, node in enumerate(nodes) for rank in node}
    sent = Counter()
    for (rank, peer), share in sent_between_ranks(proof).items():
        if node_of[rank] != node_of[peer]:
            sent[node_of[rank], node_of[peer]] += share
    return sent


def most_rounds(nodes, local, across, slices):
    largest_node = max(map(len, nodes))
    between_nodes = across.complexity(len(nodes), 2).rounds if len(nodes) > 1 else 0
    if largest_node == 1:
        return between_nodes
    runs = {"all_reduce": 1, "reduce": slices, "broadcast": 1 + slices}[across.collective]
    inside = runs * local.complexity(largest_node, 2).rounds if local else 1
    return inside + between_nodes + 1


def check(nodes, local, across, slices, root):
    case = f"{nodes}, {local and local.name}, {across.name}, {slices} slices, root {root}"
    size = sum(map(len, nodes))
    algorithm = two_level(across.collective, nodes, local, across, slices)
    proof = verify(algorithm, size, root)

    root_node = next(index for index, node in enumerate(nodes) if root in node)
    one_rank_per_node = verify(across, len(nodes), root_node)
    assert sent_between_nodes(proof, nodes) == sent_between_ranks(one_rank_per_node), case
    assert proof.rounds <= most_rounds(nodes, local, across, slices), case


@every_collective
def test_random_placements(collective):
    generator = random.Random(collective)
    choices = algorithms_of(collective)
    for _ in range(RANDOM_CASES):
        node_count = generator.randint(1, MOST_NODES)
        smallest = generator.randint(1, MOST_RANKS_PER_NODE)
        node_sizes = [generator.randint(smallest, MOST_RANKS_PER_NODE) for _ in range(node_count)]
        check(
            shuffled_nodes(node_sizes, generator),
            local=generator.choice([None, generator.choice(choices)]),
            across=generator.choice(choices),
            slices=generator.randint(1, min(node_sizes)),
            root=generator.randrange(sum(node_sizes)),
        )


@every_collective
@pytest.mark.parametrize(
    "node_sizes", [(1,), (3,), (1, 1, 1), (2, 2), (4, 1, 2), (3, 5, 4)], ids=str
)
def test_every_pair_of_levels(collective, node_sizes):
    generator = random.Random(str(node_sizes))
    nodes = shuffled_nodes(node_sizes, generator)
    choices = algorithms_of(collective)
    for local, across, slices in product([None, *choices], choices, {1, min(node_sizes)}):
        check(nodes, local, across, slices, root=generator.randrange(sum(node_sizes)))


def test_each_slice_crosses_between_its_own_leaders():
    algorithm = two_level("all_reduce", ROUND_ROBIN, None, find("all_reduce", "ring"), slices=2)
    sent = sent_between_ranks(verify(algorithm, size=4))
    assert [sent[edge] for edge in [(0, 1), (1, 0), (2, 3), (3, 2)]] == [Fraction(1, 2)] * 4


@every_collective
def test_without_a_local_algorithm_a_node_adds_one_round_each_way(collective):
    across = find(collective, "tree")
    nodes = ((0, 1, 2, 3), (4, 5, 6, 7))
    proof = verify(two_level(collective, nodes, None, across, slices=4), size=8)
    assert proof.rounds == verify(across, size=2).rounds + 2


@pytest.mark.parametrize(
    ("collective", "local", "tree"),
    [
        ("all_reduce", None, "((x0 + x1 + x2 + x3) + x4)"),
        ("all_reduce", "ring", "((((x0 + x1) + x2) + x3) + x4)"),
        ("all_reduce", "recursive_doubling", "(((x0 + x1) + (x2 + x3)) + x4)"),
        ("reduce", "ring", "((((x1 + x2) + x3) + x0) + x4)"),
        ("reduce", "tree", "((x0 + (x1 + x3) + x2) + x4)"),
    ],
)
def test_a_reduction_follows_the_local_algorithm(collective, local, tree):
    nodes = ((0, 1, 2, 3), (4,))
    inside = local and find(collective, local)
    algorithm = two_level(collective, nodes, inside, find(collective, "tree"), slices=1)
    assert str(verify(algorithm, size=5).results[0]) == tree


def test_a_broadcast_follows_the_local_algorithm():
    chain = find("broadcast", "ring")
    algorithm = two_level("broadcast", ((0, 1, 2), (3, 4, 5)), chain, chain, slices=1)
    edges = set(sent_between_ranks(verify(algorithm, size=6, root=1)))
    assert edges == {(1, 2), (2, 0), (1, 3), (3, 4), (4, 5)}


def test_the_levels_get_the_arity():
    tree = find("broadcast", "tree")
    algorithm = two_level("broadcast", ((0, 1, 2, 3), (4,), (5,), (6,)), tree, tree, slices=1)
    rounds = algorithm.schedule(Position(rank=0, size=7, arity=3)).rounds
    assert [[send.peer for send in steps] for steps in rounds] == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("collective", "nodes", "slices", "complaint"),
    [
        ("scan", ROUND_ROBIN, 1, "two_level is for all_reduce, reduce, broadcast, not 'scan'"),
        ("broadcast", ROUND_ROBIN, 1, "reduce's ring cannot be a level of broadcast"),
        ("reduce", ((0, 1), (1, 2)), 1, "each rank of the group once"),
        ("reduce", (), 1, "each rank of the group once"),
        ("reduce", ROUND_ROBIN, 0, "slices must be from 1 to the smallest node's 2, not 0"),
        ("reduce", ROUND_ROBIN, 3, "slices must be from 1 to the smallest node's 2, not 3"),
    ],
)
def test_bad_arguments(collective, nodes, slices, complaint):
    with pytest.raises(ValueError, match=complaint):
        two_level(collective, nodes, None, find("reduce", "ring"), slices)
