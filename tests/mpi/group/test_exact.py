"""Exact sums and dot products over ranks, against `Fraction`."""

import array
import tracemalloc

import numpy as np
import pytest

from kernel_support.exact_checks import DOTS, SUMS, assert_same, cancelling, reference
from support.calls import assert_usable

pytestmark = pytest.mark.mpi

FLOAT64 = np.dtype("float64")


def test_hard_cases_dealt_round_the_ranks(group):
    mine = slice(group.rank, None, group.size)
    for values, expected in SUMS.values():
        assert_same(group.exact_sum(np.array(values)[mine]), expected)
    for x, y, expected in DOTS.values():
        assert_same(group.exact_dot(np.array(x)[mine], np.array(y)[mine]), expected)


@pytest.mark.parametrize("seed", range(4))
def test_the_division_does_not_matter(group, seed):
    rng = np.random.default_rng(seed)
    x, y = cancelling(rng, [FLOAT64] * 2, 200)
    expected_sum, expected_dot = reference(x), reference(x, y)
    for _ in range(3):
        mine = rng.choice(group.size, x.size, p=rng.dirichlet([0.3] * group.size)) == group.rank
        for _ in range(2):  # the second takes the short path
            assert_same(group.exact_sum(x[mine]), expected_sum)
            assert_same(group.exact_dot(x[mine], y[mine]), expected_dot)


def test_ranks_may_hold_different_things(world):
    mine = [2**60 + 1, array.array("d", [-(2.0**60), 0.5])][world.rank % 2]
    pairs, unpaired = divmod(world.size, 2)
    assert_same(world.exact_sum(mine), 2.0**60 if unpaired else 1.5 * pairs)
    assert_same(world.exact_dot(np.float64(1.5), 2.0), 3.0 * world.size)


def test_torch(world):
    torch = pytest.importorskip("torch")
    x = torch.tensor([256.0, 1.0, 2**-20], dtype=torch.bfloat16, requires_grad=True)
    assert_same(world.exact_sum(x), (257 + 2**-20) * world.size)


def test_an_interior_view_is_not_copied(world):
    interior = np.ones((66, 66, 66))[1:-1, 1:-1, 1:-1]
    world.exact_dot(1.0, 1.0)
    tracemalloc.start()
    total = world.exact_dot(interior, interior)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total == interior.size * world.size
    assert peak < interior.nbytes / 10


def test_it_runs_after_unfinished_calls(world):
    x = np.ones(300_000)
    world.exact_sum(x)
    work = world.all_reduce(x, async_op=True)
    assert world.exact_sum(x) == x.size * world.size**2
    work.wait()


REFUSALS = {
    "complex": (lambda g, x: g.exact_sum(x * 1j), TypeError, "x has dtype complex128"),
    "complex y": (lambda g, x: g.exact_dot(x, x * 1j), TypeError, "y has dtype complex128"),
    "dates": (lambda g, x: g.exact_sum(x.view("m8[s]")), TypeError, "must be real"),
    "shapes": (lambda g, x: g.exact_dot(x, x[:, None]), ValueError, r"\(6,\) and y has \(6, 1\)"),
    "list": (lambda g, x: g.exact_dot(x, [1]), TypeError, "y must be an array"),
    "huge int": (lambda g, x: g.exact_dot(1, 2**63), ValueError, "y is .*int64"),
}


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusals(world, call, error, message):
    x = np.ones(6)
    world.exact_dot(x, x)
    with pytest.raises(error, match=message):
        call(world, x)
    assert_usable(world)


def test_a_closed_group_refuses_both_a_repeat_and_a_first_call(new_group):
    with new_group() as group:
        group.exact_sum(1.0)
    with pytest.raises(Exception, match="closed") as usual:
        group.barrier()
    with pytest.raises(usual.type, match="closed"):
        group.exact_sum(1.0)
    with pytest.raises(usual.type, match="closed"):
        group.exact_dot(1.0, 1.0)


def test_masked_arrays_are_refused(world):
    x = np.ones(2)
    for _ in range(2):  # so that the layout is a known one
        assert world.exact_sum(x) == 2 * world.size
    with pytest.raises(TypeError, match="masked array"):
        world.exact_sum(np.ma.array(x, mask=[False, True]))
