"""Predictions against the textbook's formulas. test_schedules checks the complexities' counts."""

import pytest

from hpccoll.schedules.cost import Link, predict
from hpccoll.schedules.registry import ALGORITHMS, find, names
from hpccoll.schedules.steps import Position

ALPHA = 2e-6  # seconds per round
BETA = 1e-9  # seconds per byte moved
GAMMA = 1e-10  # seconds per byte reduced
SEGMENT = 1 << 16

every_algorithm = pytest.mark.parametrize(
    "algorithm", ALGORITHMS, ids=lambda algorithm: f"{algorithm.collective}-{algorithm.name}"
)


def seconds(algorithm, size, nbytes, rank=0):
    return predict(
        algorithm, Position(rank, size), nbytes, Link(ALPHA, 1 / BETA), 1 / GAMMA, SEGMENT
    )


@pytest.mark.parametrize(
    ("collective", "name", "rounds", "moved", "reduced"),
    [
        ("all_reduce", "ring", 14, 2 * 7 / 8, 7 / 8),
        ("all_reduce", "recursive_doubling", 3, 3, 3),
        ("all_reduce", "rabenseifner", 6, 2 * 7 / 8, 7 / 8),
        ("all_reduce", "one_shot", 1, 7, 7),
        ("all_reduce", "two_shot", 2, 2 * 7 / 8, 7 / 8),
        ("reduce", "ring", 7, 7, 7),
        ("reduce", "tree", 3, 3 * 2, 3 * 2),
        ("reduce", "direct", 1, 7, 7),
        ("broadcast", "ring", 7, 7, 0),
        ("broadcast", "tree", 3, 3 * 2, 0),
        ("broadcast", "direct", 1, 7, 0),
        ("all_gather", "ring", 7, 7 / 8, 0),
        ("all_gather", "recursive_doubling", 3, 7 / 8, 0),
        ("gather", "tree", 3, 7 / 8, 0),
        ("reduce_scatter", "direct", 1, 7 / 8, 7 / 8),
        ("reduce_scatter", "recursive_halving", 3, 7 / 8, 7 / 8),
        ("all_to_all", "pairwise", 7, 7 / 8, 0),
        ("scan", "ring", 7, 7, 7),
        ("scan", "recursive_doubling", 3, 3, 3),
    ],
)
def test_one_segment_on_eight_ranks(collective, name, rounds, moved, reduced):
    textbook = rounds * ALPHA + SEGMENT * (moved * BETA + reduced * GAMMA)
    assert seconds(find(collective, name), 8, SEGMENT) == pytest.approx(textbook)


def test_a_chain_pipelines_its_segments():
    size, segments = 8, 100
    textbook = (size - 1) * ALPHA + (size - 2 + segments) * SEGMENT * BETA
    assert seconds(find("broadcast", "ring"), size, segments * SEGMENT) == pytest.approx(textbook)


@every_algorithm
def test_all_ranks_get_the_same_answer(algorithm):
    assert len({seconds(algorithm, 7, SEGMENT, rank) for rank in range(7)}) == 1


@every_algorithm
def test_a_lone_rank_takes_no_time(algorithm):
    assert seconds(algorithm, 1, SEGMENT) == 0


@every_algorithm
def test_pricing_builds_no_schedule(algorithm):
    assert seconds(algorithm._replace(rounds=None), 10**9, SEGMENT) > 0


def test_few_rounds_win_when_small_and_few_bytes_when_large():
    def fastest(nbytes):
        candidates = [name for name in names("all_reduce") if not name.endswith("_shot")]
        return min(candidates, key=lambda name: seconds(find("all_reduce", name), 4096, nbytes))

    assert fastest(64) == "recursive_doubling"
    assert fastest(1 << 30) == "rabenseifner"
