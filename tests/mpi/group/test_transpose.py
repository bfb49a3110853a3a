"""`all_to_all` with a split axis and a concatenation axis."""

import itertools
import random

import numpy as np
import pytest
from mpi4py import MPI

from support import layouts
from support.calls import assert_equal, assert_usable, contribution
from support.guards import assert_guards_intact, guarded

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("shape", [(7, 6, 5), (1, 2, 9), (3, 0, 4), (61, 50, 43)])
def test_every_pair_of_axes(group, shape):
    whole, own = contribution(0, shape, "complex64"), random.Random(group.rank)
    for split, concat in itertools.product(range(-1, 2), repeat=2):
        inputs = np.array_split(whole, group.size, concat)
        pieces = [np.array_split(x, group.size, split)[group.rank] for x in inputs]
        expected = np.concatenate(pieces, concat)
        x = own.choice(layouts.LAYOUTS)(inputs[group.rank])
        out = own.choice([None, own.choice(layouts.LAYOUTS)(np.zeros_like(expected))])
        result, counts = group.all_to_all(
            x, split_axis=split, concat_axis=concat, out=out, return_counts=True
        )
        assert_equal(result, expected)
        assert counts == [piece.shape[concat] for piece in pieces]


@pytest.mark.parametrize("has_split_cache", [False, True])
def test_long_blocks_on_either_kind_of_cpu(new_group, monkeypatch, has_split_cache):
    """One rank whose CPU splits its cache decides for all."""
    is_split_here = has_split_cache and MPI.COMM_WORLD.rank == 0
    monkeypatch.setattr("hpccoll.native.linux.has_split_last_level_cache", lambda: is_split_here)
    with new_group() as group:
        links, size = group._state.endpoint.links, group.size
        assert links.prefers_single_copy == (size > 1 and not has_split_cache)
        whole = contribution(0, (200 * size, 410 * size), "float64")
        for split, layout in itertools.product((0, 1), layouts.LAYOUTS):
            x, expected = (np.split(whole, size, axis)[group.rank] for axis in (1 - split, split))
            out = layout(np.zeros_like(expected))
            group.all_to_all(x.copy(), split_axis=split, concat_axis=1 - split, out=out)
            assert_equal(out, expected)
        assert_equal(group.all_gather(np.split(whole, size)[group.rank]), whole)


def test_plans_async_calls_and_given_counts(world):
    lengths = [rank + 1 for rank in range(world.size)]
    bounds = np.cumsum(lengths)[:-1]
    whole = contribution(0, (sum(lengths), sum(lengths)), "int32")
    x, expected = (np.split(whole, bounds, axis)[world.rank].copy() for axis in (0, 1))
    options = {"split_axis": 1, "concat_axis": 0, "send_counts": lengths}
    assert_equal(world.all_to_all(x, async_op=True, **options).wait(), expected)
    out = guarded(np.zeros_like(expected))
    plan = world.plan("all_to_all", x, out=out, recv_counts=lengths, **options)
    for step in (1, 2):
        x += 1
        assert plan.run() is out
        assert_equal(out, expected + step)
    assert_guards_intact(out)


@pytest.mark.parametrize(("split", "concat"), [(1, 2), (2, 1)])
def test_pencils_whose_pieces_have_gaps_on_both_sides(world, split, concat):
    whole = contribution(0, (31, 23 * world.size, 40 * world.size), "complex128")
    x, expected = (np.split(whole, world.size, axis)[world.rank] for axis in (concat, split))
    assert_equal(world.all_to_all(x.copy(), split_axis=split, concat_axis=concat), expected)


def test_in_place(world):
    whole = contribution(0, (2 * world.size, 3 * world.size), "int32")
    x = np.split(whole, world.size, 0)[world.rank].copy()
    assert world.all_to_all(x, split_axis=1, out=x) is x
    assert_equal(x.ravel(), np.split(whole, world.size, 1)[world.rank].ravel())


def test_bad_axes_are_refused(world):
    for name, axis in itertools.product(("split_axis", "concat_axis"), (2, -3)):
        with pytest.raises(ValueError, match=f"{name} is {axis}, which is out of range"):
            world.all_to_all(np.ones((4, 4)), **{name: axis})
    with pytest.raises(TypeError, match="split_axis must be an integer"):
        world.all_to_all(np.ones((4, 4)), split_axis="rows")
    assert_usable(world)
