"""Single numbers, against Python's own arithmetic."""

import enum
import functools
import math
import operator
import random

import numba
import numpy as np
import pytest

import hpccoll

pytestmark = pytest.mark.mpi

SMALL = (False, True, 0, 1, -1, 7, -3, 1000)
LARGE = (2**53 + 1, -(2**53) - 1, 2**61, 2**62, -(2**63), 2**64 - 1, 3**90)
REALS = (0.5, -0.25, 2.0, 1024.0)  # whose sums and products are exact in any order
WHOLE = SMALL + LARGE
OPERATORS = {
    "sum": sum,
    "prod": math.prod,
    "min": min,
    "max": max,
    "band": functools.partial(functools.reduce, operator.and_),
    "bor": functools.partial(functools.reduce, operator.or_),
    "bxor": functools.partial(functools.reduce, operator.xor),
}
POOLS = {
    "sum": (WHOLE, SMALL + REALS, (*SMALL, *REALS, 1 + 2j)),
    "prod": (WHOLE, SMALL + REALS, (1, 2, 0.5, 1 + 2j)),
    "min": (WHOLE[2:], (*WHOLE[2:], *REALS, 2.0**53 + 2), (False, True)),
    "max": (WHOLE[2:], (*WHOLE[2:], *REALS, 2.0**53 - 1), (False, True)),
    **dict.fromkeys(("band", "bor", "bxor"), (WHOLE, (False, True))),
}


def assert_same(result, expected):
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize("op", OPERATORS)
def test_numbers_combine_as_pythons_do(group, op):
    draw, rank = random.Random(op), group.rank
    for _ in range(25):
        values = draw.choices(draw.choice(POOLS[op]), k=group.size)
        x, total, root = values[rank], OPERATORS[op](values), draw.randrange(group.size)
        assert_same(group.all_reduce(x, op), total)
        assert_same(group.all_reduce(x, op, async_op=True).wait(), total)
        assert_same(group.reduce(x, op, root=root), total if rank == root else None)
        assert_same(group.broadcast(x, root=root), values[root])
        assert_same(group.scan(x, op), OPERATORS[op](values[: rank + 1]))
        before = group.scan(x, op, exclusive=True)
        if rank:
            assert_same(before, OPERATORS[op](values[:rank]))


def test_every_algorithm_and_a_plan_give_the_same(world):
    x, total = 2**61 + world.rank, sum(2**61 + rank for rank in range(world.size))
    for algorithm in ("ring", "recursive_doubling", "two_shot"):
        assert world.all_reduce(x, algorithm=algorithm) == total
    assert world.all_reduce(x, reproducible=True) == total
    plan = world.plan("all_reduce", x)
    assert [plan.run(), plan.run(), plan.start().wait()] == [total] * 3


def test_a_mean_of_integers_is_their_true_quotient(world):
    for scale in (1, 3**40):
        values = [scale * rank + 1 for rank in range(world.size)]
        for _ in range(2):
            assert_same(world.all_reduce(values[world.rank], "mean"), sum(values) / world.size)


def test_logical_ops_give_a_truth_of_the_widest_type(world):
    for _ in range(2):
        assert world.all_reduce(world.rank == 0, "lor") is True
        assert world.all_reduce(world.rank != 0, "land") is False
        assert_same(world.all_reduce(2**80 * world.rank + 5, "land"), 1)
        assert_same(world.all_reduce(0.5 if world.rank == 0 else 0, "lor"), 1.0)


@pytest.mark.parametrize("op", ["min", "max"])
def test_nan_wins_and_zeros_are_ordered(world, op):
    for other in (1, 2**80):
        assert math.isnan(world.all_reduce(other if world.rank else math.nan, op))
    zero = world.all_reduce(0.0 if world.rank else -0.0, op)
    assert math.copysign(1, zero) == (-1 if op == "min" or world.size == 1 else 1)


def test_an_op_that_has_served_integers_still_refuses_a_float(world):
    assert world.all_reduce(1, "bor") == world.all_reduce(1, "bor") == 1
    with pytest.raises(TypeError, match="bor"):
        world.all_reduce(1.0, "bor")


def test_numpys_scalars_keep_their_dtype_and_wrap(world):
    for x in (np.int8(100), np.uint64(2**64 - 1), np.int64(2**62), np.True_):
        expected = np.add.reduce(np.full(world.size, x), dtype=x.dtype)
        for _ in range(2):
            assert_same(world.all_reduce(x), expected)


def test_an_empty_sum_may_stand_beside_numpys(world):
    total = 0.5 * (world.size - 1)
    for _ in range(2):
        result = world.all_reduce(np.float64(0.5) if world.rank else 0)
        assert result == total
        assert isinstance(result, np.float64) == bool(world.rank)


def test_a_subclass_counts_as_its_number(world):
    assert_same(world.all_reduce(enum.IntEnum("Level", "LOW HIGH").HIGH), 2 * world.size)


def test_only_the_root_needs_an_out(world):
    out = np.zeros(1) if world.rank == 0 else None
    assert world.reduce(1.5, out=out) is out
    assert world.rank or out[0] == 1.5 * world.size


def test_a_users_op_gets_whole_integers_or_the_widest_type(world):
    add = hpccoll.reduction(lambda a, b: a + b)
    for _ in range(2):
        assert_same(world.all_reduce(2**62, add), 2**62 * world.size)
        assert world.all_reduce(1 if world.rank else 0.5, add) == world.size - 0.5
    assert world.all_reduce(world.rank + 2, hpccoll.reduction(math.lcm)) == math.lcm(
        *range(2, world.size + 2)
    )


@numba.njit
def compiled_sum(group, x):
    return group.all_reduce(x)


def test_compiled_callers_share_calls_with_python(world):
    call = compiled_sum if world.rank % 2 == 0 else hpccoll.ProcessGroup.all_reduce
    for _ in range(2):
        for x in (3, 0.5, 1 + 2j, np.int32(7), np.float32(0.5), 2**63 // world.size - 1):
            assert call(world, x) == x * world.size
        assert call(world, 2 if world.rank else 2.0) == 2 * world.size


@pytest.mark.parametrize("x", [2**62, np.int8(100), True])
def test_a_compiled_caller_raises_what_does_not_fit_and_stays_in_step(world, x):
    if world.size == 1:
        pytest.skip("one number always fits")
    for _ in range(2):
        if world.rank == 0:
            with pytest.raises(OverflowError, match="does not fit"):
                compiled_sum(world, x)
        else:
            assert world.all_reduce(int(x)) == int(x) * world.size
    assert world.all_reduce(1) == world.size
