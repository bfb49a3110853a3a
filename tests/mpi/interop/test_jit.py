"""Groups and plans inside compiled code."""

import gc
import sys

import numba
import numpy as np
import pytest
from mpi4py import MPI
from numba.core.errors import TypingError

from support.calls import assert_equal, assert_usable, contribution

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.skipif(MPI.COMM_WORLD.size != 2, reason="every rank has to compile every function"),
]


@numba.njit
def add_up(group, x):
    return group.all_reduce(x)


@numba.njit
def reduce_into(group, x, op, out):
    return group.all_reduce(x, op, out=out, reproducible=True)


@numba.njit
def share(group, x, root):
    return group.broadcast(x, root=root)


@numba.njit(nogil=True)
def iterate(group, plan, x, steps):
    total = 0.0
    for step in range(steps):
        x[:] = step + group.rank
        total += plan.run()[0] + group.all_reduce(float(group.rank), "max")
        group.barrier()
    return total, group.size


def total_of(group, shape, dtype):
    return sum(contribution(rank, shape, dtype) for rank in range(group.size))


@pytest.mark.parametrize("rows", [0, 1, 100_000])
def test_arrays_match_by_index_and_python_ranks_can_join(group, rows):
    expected = total_of(group, (rows, 3), "int32")
    for turn in range(4):
        x = contribution(group.rank, (rows, 3), "int32").copy()
        x = np.asfortranarray(x) if (turn + group.rank) % 2 else x
        assert (group.all_reduce(x) if turn == group.rank else add_up(group, x)) is x
        assert_equal(x, expected)


def test_scalars_and_broadcasts(group):
    for root in 2 * list(range(group.size)):
        assert add_up(group, group.rank + 1) == sum(range(group.size + 1))
        assert share(group, complex(group.rank, 1), root) == complex(root, 1)
        x = np.full(10, group.rank)[::2]
        assert_equal(share(group, x, root), np.full(5, root))


@pytest.mark.parametrize("kind", [np.int8, np.uint64, np.float32, np.complex64, np.bool])
def test_a_scalar_keeps_its_type(world, kind):
    either = numba.njit(lambda group, x: np.array([group.all_reduce(x, "lor")]))
    for _ in range(2):
        assert_equal(either(world, kind(world.rank)), np.ones(1, kind))


@pytest.mark.parametrize("x", [np.int8(100), 2**62, np.uint64(2**63), True])
def test_a_sum_that_does_not_fit_is_an_overflow(world, x):
    with pytest.raises(OverflowError, match=f"does not fit this rank's {np.dtype(type(x))}"):
        add_up(world, x)
    assert_usable(world)


def test_compiled_calls_keep_no_references(world):
    x, out, plan = np.ones(6), np.ones(3), world.plan("all_reduce", np.zeros(3))

    def references_after_calls():
        for _ in range(20):
            reduce_into(world, x[::2], "max", out)
            iterate(world, plan, out, 1)
        gc.collect()
        return [sys.getrefcount(each) for each in (x, out, plan, plan.run())]

    assert references_after_calls() == references_after_calls()


def test_an_op_chosen_at_run_time_and_out(group):
    x, out = np.full(4, group.rank + 1.0), np.zeros(4)
    for op, expected in 2 * [("MIN", 1), ("max", group.size)]:
        assert reduce_into(group, x, op, out) is out
        assert (out == expected).all()
        assert (x == group.rank + 1).all()


def test_a_plan_in_a_loop_without_the_gil(group):
    x, last = np.zeros(3), group.size - 1
    expected = sum(group.size * step + sum(range(group.size)) + last for step in range(50))
    assert iterate(group, group.plan("all_reduce", x), x, 50) == (expected, group.size)


def test_a_plan_on_a_scalar_returns_one(world):
    plan = world.plan("all_reduce", world.rank + 0.5, "min")
    assert numba.njit(lambda plan: plan.run() + plan.run())(plan) == 1.0


@pytest.mark.parametrize("values", [np.arange(2).astype("M8[s]"), np.array(["a", "b"])])
def test_a_plan_on_a_scalar_that_is_no_number(world, values):
    plan = world.plan("broadcast", values[world.rank])
    assert numba.njit(lambda plan: plan.run())(plan) == values[0]


def test_a_plans_array_may_be_given_another_shape(world):
    x, run = np.zeros(64), numba.njit(lambda plan: plan.run())
    plan = world.plan("all_reduce", x)
    for shape in [(64,), (2,) * 6]:
        x.shape, x[...] = shape, 1
        assert_equal(run(plan), np.full(shape, world.size, float))


def test_compiled_code_can_catch_an_error_and_go_on(world):
    @numba.njit
    def go_on(group, x):
        try:
            group.broadcast(x, group.size)
        except Exception:
            return group.all_reduce(1)
        return 0

    x = np.ones(2)
    assert go_on(world, x) == world.size
    gc.collect()
    references = sys.getrefcount(world), sys.getrefcount(x)
    assert go_on(world, x) == world.size
    gc.collect()
    assert (sys.getrefcount(world), sys.getrefcount(x)) == references
    assert_usable(world)


def test_bad_arguments_raise_and_leave_the_group_usable(world):
    x = np.ones(10)
    with pytest.raises(ValueError, match="op must be one of"):
        reduce_into(world, x[:4], "add", x[4:8])
    with pytest.raises(ValueError, match="overlaps"):
        reduce_into(world, x[:4], "max", x[1:5])
    # A refused call takes its number, whether it is made from compiled code or from Python.
    with pytest.raises(ValueError, match="out has 5 elements" if world.rank else "op must"):
        reduce_into(world, x[:4], "max", x[5:]) if world.rank else world.all_reduce(x, "add")
    for root in (-1, world.size):
        with pytest.raises(ValueError, match="root must be from 0"):
            share(world, x[::2], root)
    with pytest.raises(TypingError, match="number or an array of numbers"):
        add_up(world, "text")
    assert (x == 1).all()
    assert_usable(world)
