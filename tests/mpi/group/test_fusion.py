"""`all_reduce_many`, on its short path and its general one."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from hpccoll.group.calls.elementwise import BUCKET_BYTES
from support import layouts
from support.calls import assert_equal, assert_usable, contribution
from support.guards import assert_guards_intact, guarded
from support.scenarios import reduced

pytestmark = pytest.mark.mpi

FULL = BUCKET_BYTES // 4
SHAPES = {
    "none": [],
    "one": [(5,)],
    "odd": [(), (0,), (2, 3), (1, 0, 2), (7,)],
    "all empty": [(0,), (0, 2)],
    "many": [(length,) for length in range(60)],
    "several buckets": [(FULL - 1,), (1,), (1,), (FULL + 1,), (0,), (3, FULL // 4), (FULL // 2,)],
}


def check_many(group, shapes, dtypes, call, op="sum", layout=guarded):
    def arrays_of(rank, seed):
        return [
            contribution(rank, shape, dtypes[index % len(dtypes)], 2 * index + seed)
            for index, shape in enumerate(shapes)
        ]

    for seed in range(2):
        arrays = list(map(layout, arrays_of(group.rank, seed)))
        assert call(arrays, op) is arrays
        assert_guards_intact(*arrays)
        everyones = [arrays_of(rank, seed) for rank in range(group.size)]
        for array, *inputs in zip(arrays, *everyones, strict=True):
            assert_equal(np.asarray(array), reduced(op, inputs))


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("dtypes", [["int32"], ["float64", "int8", ml_dtypes.bfloat16, "bool"]])
def test_every_array_is_reduced_in_place(group, shapes, dtypes):
    check_many(group, SHAPES[shapes], dtypes, group.all_reduce_many)


@pytest.mark.parametrize("op", ["mean", "max", "prod"])
def test_other_ops(world, op):
    for dtype in ("float32", "float16"):
        check_many(world, SHAPES["odd"], [dtype], world.all_reduce_many, op)


@pytest.mark.parametrize("shapes", ["odd", "several buckets"])
def test_ranks_may_take_different_paths(group, shapes):
    def in_the_background(arrays, op):
        return group.all_reduce_many(arrays, op, async_op=True).wait()

    ways = [
        {"call": group.all_reduce_many},
        {"call": in_the_background},
        {"call": group.all_reduce_many, "layout": layouts.byte_swapped},
    ]
    for turn in range(len(ways)):
        check_many(group, SHAPES[shapes], ["int32"], **ways[(turn + group.rank) % len(ways)])


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_any_layout(world, layout):
    for shapes in ([(4, 3)], [(4, 3), (2,), (2, 2, 2)]):
        check_many(world, shapes, ["int32"], world.all_reduce_many, layout=layout)


def test_tensors(world):
    torch = pytest.importorskip("torch")
    check_many(world, SHAPES["odd"], ["float32"], world.all_reduce_many, layout=torch.tensor)


def test_any_iterable(world):
    arrays = {"weights": np.ones(3), "bias": np.ones(1)}
    world.all_reduce_many(arrays.values())
    world.all_reduce_many(iter(arrays.values()))
    assert all((array == world.size**2).all() for array in arrays.values())


def test_a_refused_call_changes_nothing(world):
    first = np.ones(3)
    for kind, name, arrays, op in [
        (ValueError, r"arrays\[1\]", [first, np.frombuffer(bytes(8))], "sum"),
        (TypeError, r"arrays\[1\]", [first, 1.0], "sum"),
        (TypeError, "mean", [first, np.ones(3, int)], "mean"),
        (ValueError, "op", [first, np.ones(3)], "add"),
        (ValueError, "op", [], "add"),
        (TypeError, "arrays", first, "sum"),
    ]:
        with pytest.raises(kind, match=name):
            world.all_reduce_many(arrays, op)
        assert (first == 1).all()
    assert_usable(world)


def test_interleaved_arrays_are_packed_a_bucket_at_a_time(world):
    matrix = np.ones((FULL // 2, 16), "float32")
    world.all_reduce_many(list(matrix.T))
    tracemalloc.start()
    try:
        world.all_reduce_many(list(matrix.T))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < matrix.nbytes / 4
    assert (matrix == world.size**2).all()


def test_a_plan_sees_new_data(group):
    arrays = [np.zeros(3), np.zeros((2, 2), "int8")]
    plan = group.plan("all_reduce_many", arrays)
    for value, run in enumerate([plan.run, plan.run, lambda: plan.start().wait()], start=1):
        for array in arrays:
            array[...] = value
        assert run() is arrays
        assert all((array == value * group.size).all() for array in arrays)
