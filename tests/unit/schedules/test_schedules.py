"""Every algorithm is proved correct, and has the shape and the complexity that it claims."""

import time

import pytest

from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.registry import ALGORITHMS, find, reproducible
from hpccoll.schedules.steps import (
    WHOLE,
    Cut,
    Position,
    Receive,
    Reduce,
    Schedule,
    Send,
    chunk,
    sources,
)
from hpccoll.schedules.verifier import verify

SIZES = [
    pytest.param(range(1, 34), id="1-33"),
    pytest.param(range(34, 65), id="34-64", marks=pytest.mark.slow),
    pytest.param((65, 100, 127, 129, 257), id="awkward", marks=pytest.mark.slow),
]
ARITIES = (1, 2, 3, 8, 300)
HUGE_SIZE = 100_000

every_algorithm = pytest.mark.parametrize(
    "algorithm", ALGORITHMS, ids=lambda algorithm: f"{algorithm.collective}-{algorithm.name}"
)


def roots_and_arities(algorithm, size):
    roots = (
        {0, 1 % size, size // 2, size - 1} if COLLECTIVES[algorithm.collective].has_root else {0}
    )
    arities = ARITIES if algorithm.name == "tree" and algorithm.cut is Cut.EVEN else (2,)
    return [(root, arity) for root in sorted(roots) for arity in arities]


def measure_load(schedules):
    """The busiest ranks' traffic and reduced data, in messages' worth."""
    traffic = reduced = 0
    for rank, schedule in enumerate(schedules):
        chunks = {Send: 0, Receive: 0, Reduce: 0}
        for steps in schedule.rounds:
            for step in steps:
                messages = 1 if isinstance(step, Send) else len(sources(step, rank))
                chunks[type(step)] += messages * len(step.chunks)
        traffic = max(traffic, chunks[Send], chunks[Receive] + chunks[Reduce])
        reduced = max(reduced, chunks[Reduce])
    return traffic / schedules[0].chunk_count, reduced / schedules[0].chunk_count


@every_algorithm
@pytest.mark.parametrize("sizes", SIZES)
def test_is_correct_and_costs_what_it_claims(algorithm, sizes):
    for size in sizes:
        for root, arity in roots_and_arities(algorithm, size):
            proof = verify(algorithm, size, root, arity)
            if size > 1:
                claim = algorithm.complexity(size, arity)
                case = f"size {size}, root {root}, arity {arity}"
                assert proof.rounds == claim.rounds, case
                load = measure_load(proof.schedules)
                assert load == pytest.approx((claim.traffic, claim.reduced)), case


def pair_neighbours(size):
    level = [f"x{rank}" for rank in range(size)]
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        carried = level[-1:] if len(level) % 2 else []
        level = [f"({left} + {right})" for left, right in pairs] + carried
    return level[0]


@pytest.mark.parametrize("collective", ["all_reduce", "reduce", "reduce_scatter"])
@pytest.mark.parametrize("sizes", SIZES)
def test_reproducible_pairs_neighbours_within_its_claimed_cost(collective, sizes):
    algorithm = reproducible(collective)
    for size in sizes:
        for root, arity in roots_and_arities(algorithm, size):
            proof = verify(algorithm, size, root)
            case = f"size {size}, root {root}"
            assert {str(tree) for tree in set(proof.results)} == {pair_neighbours(size)}, case
            if size > 1:
                claim = algorithm.complexity(size, arity)
                traffic, reduced = measure_load(proof.schedules)
                assert proof.rounds <= claim.rounds <= 2 * size.bit_length(), case
                assert traffic <= claim.traffic < 3, case
                assert reduced <= claim.reduced, case


@every_algorithm
def test_single_hop_is_claimed_wherever_it_holds(algorithm):
    size = 7
    schedules = verify(algorithm, size).schedules
    steps = [step for schedule in schedules for steps in schedule.rounds for step in steps]
    fan_ins = {len(step.ranks) for step in steps if isinstance(step, Reduce)}
    assert algorithm.single_hop == (
        not COLLECTIVES[algorithm.collective].has_op or fan_ins == {size}
    )


@every_algorithm
def test_a_lone_rank_only_turns_its_contribution_into_the_result(algorithm):
    has_nothing_to_write = algorithm.collective in ("broadcast", "exclusive_scan")
    rounds = [] if has_nothing_to_write else [[Reduce((0,), WHOLE)]]
    assert algorithm.schedule(Position(rank=0, size=1)) == Schedule(1, rounds)


@every_algorithm
def test_no_round_is_empty(algorithm):
    for schedule in verify(algorithm, size=6).schedules:
        assert all(schedule.rounds)


@every_algorithm
def test_one_rank_of_a_huge_group_is_cheap_to_plan(algorithm):
    # Anything quadratic would take hours, so the limit can leave room for a slow machine.
    limit_seconds = 5
    started = time.process_time()
    algorithm.schedule(Position(rank=0, size=HUGE_SIZE))
    assert time.process_time() - started < limit_seconds


@every_algorithm
def test_only_rooted_collectives_heed_the_root(algorithm):
    differs = verify(algorithm, 6, root=4).schedules != verify(algorithm, 6, root=0).schedules
    assert differs == COLLECTIVES[algorithm.collective].has_root


@pytest.mark.parametrize("collective", ["gather", "scatter"])
def test_the_binomial_tree_takes_every_root(collective):
    algorithm = find(collective, "tree")
    for size in range(2, 14):
        for root in range(size):
            assert verify(algorithm, size, root).rounds == algorithm.complexity(size, 2).rounds


@pytest.mark.parametrize(
    ("collective", "inputs", "outputs"),
    [
        ("all_reduce", "012 012 012", "012 012 012"),
        ("reduce", "012 012 012", "- 012 -"),
        ("broadcast", "- 012 -", "012 - 012"),
        ("all_gather", "0 1 2", "012 012 012"),
        ("gather", "0 1 2", "- 012 -"),
        ("scatter", "- 012 -", "0 1 2"),
        ("reduce_scatter", "012 012 012", "0 1 2"),
        ("all_to_all", "012 012 012", "012 012 012"),
        ("scan", "012 012 012", "012 012 012"),
        ("exclusive_scan", "012 012 012", "- 012 012"),
    ],
)
def test_chunks_in_the_arrays_of_three_ranks_with_root_one(collective, inputs, outputs):
    def by_rank(chunks_of):
        held = [chunks_of(Position(rank, 3, root=1), 3) for rank in range(3)]
        return " ".join("".join(map(str, chunks)) or "-" for chunks in held)

    assert by_rank(COLLECTIVES[collective].input_chunks) == inputs
    assert by_rank(COLLECTIVES[collective].output_chunks) == outputs


@pytest.mark.parametrize(
    ("collective", "name", "root", "first_chunk"),
    [
        ("all_reduce", "ring", 0, "((((x0 + x1) + x2) + x3) + x4)"),
        ("all_reduce", "tree", 0, "(x0 + (x1 + x3 + x4) + x2)"),
        ("all_reduce", "centralized", 0, "(x0 + x1 + x2 + x3 + x4)"),
        ("all_reduce", "recursive_doubling", 0, "(((x0 + x1) + x2) + (x3 + x4))"),
        ("all_reduce", "rabenseifner", 0, "(((x0 + x1) + x2) + (x3 + x4))"),
        ("all_reduce", "double_tree", 0, "(x0 + (x4 + (x2 + x1 + x3)))"),
        ("all_reduce", "one_shot", 0, "(x0 + x1 + x2 + x3 + x4)"),
        ("all_reduce", "two_shot", 0, "(x0 + x1 + x2 + x3 + x4)"),
        ("reduce", "ring", 2, "((((x3 + x4) + x0) + x1) + x2)"),
        ("reduce", "tree", 2, "(x2 + (x3 + x0 + x1) + x4)"),
        ("reduce", "direct", 2, "(x0 + x1 + x2 + x3 + x4)"),
        ("broadcast", "tree", 2, "x2"),
        ("reduce_scatter", "direct", 0, "(x0 + x1 + x2 + x3 + x4)"),
        ("reduce_scatter", "ring", 0, "((((x1 + x2) + x3) + x4) + x0)"),
        ("reduce_scatter", "recursive_halving", 0, "(((x0 + x3) + x2) + (x1 + x4))"),
        ("scan", "ring", 0, "((((x0 + x1) + x2) + x3) + x4)"),
        ("scan", "recursive_doubling", 0, "(x0 + ((x1 + x2) + (x3 + x4)))"),
        ("exclusive_scan", "ring", 0, "(((x0 + x1) + x2) + x3)"),
        ("exclusive_scan", "recursive_doubling", 0, "((x0 + x1) + (x2 + x3))"),
    ],
)
def test_order_of_reduction(collective, name, root, first_chunk):
    proof = verify(find(collective, name), size=5, root=root)
    assert str(proof.results[0]) == first_chunk


def test_two_shot_is_two_rounds_with_staggered_peers():
    schedule = find("all_reduce", "two_shot").schedule(Position(rank=1, size=3))
    assert schedule.rounds == [
        [Send(2, chunk(2)), Send(0, chunk(0)), Reduce((0, 1, 2), chunk(1))],
        [Send(2, chunk(1)), Send(0, chunk(1)), Receive(2, chunk(2)), Receive(0, chunk(0))],
    ]


def test_direct_all_gather_sends_before_it_copies_and_receives():
    (steps,) = find("all_gather", "direct").schedule(Position(rank=0, size=2)).rounds
    assert steps == [Send(1, chunk(0)), Reduce((0,), chunk(0)), Receive(1, chunk(1))]


@pytest.mark.parametrize("size", [2, 11, 12, 16, 17])
def test_double_tree_gives_no_rank_more_than_two_children(size):
    for rank, schedule in enumerate(verify(find("all_reduce", "double_tree"), size).schedules):
        reductions = [s for steps in schedule.rounds for s in steps if isinstance(s, Reduce)]
        assert 1 <= sum(len(sources(step, rank)) for step in reductions) <= 2
