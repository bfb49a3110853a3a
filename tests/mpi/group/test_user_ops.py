"""Ops made by `hpccoll.reduction`."""

import functools
import math

import numpy as np
import pytest

import hpccoll
from hpccoll.arrays.dtypes import named
from support.calls import assert_equal, assert_usable

pytestmark = pytest.mark.mpi

COUNT = 1003


def furthest(a, b):
    return a if abs(a) > abs(b) else b


def differs(a, b):
    return a != b


def values(rank, dtype):
    """At each index, the ranks' magnitudes all differ."""
    magnitudes = 1 + (np.arange(COUNT) + rank) % 7
    signs = np.random.default_rng(rank).choice([-1, 1, 1j] if dtype.kind == "c" else [-1, 1], COUNT)
    return signs > 0 if dtype.kind == "b" else (magnitudes * signs).astype(dtype)


def folded(function, ranks, dtype):
    columns = zip(*(values(rank, dtype).tolist() for rank in range(ranks)), strict=True)
    return np.array([functools.reduce(function, column) for column in columns], dtype)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(furthest, "bfloat16"), (furthest, "complex64"), (math.gcd, "int32"), (differs, "bool")],
)
def test_every_reducing_call(world, function, dtype):
    op, dtype = hpccoll.reduction(function), named(dtype)
    expected = folded(function, world.size, dtype)
    for options in ({}, {}, {"algorithm": "ring"}, {"reproducible": True}):
        assert_equal(world.all_reduce(values(world.rank, dtype), op, **options), expected)
    own = np.array_split(expected, world.size)[world.rank]
    assert_equal(world.reduce_scatter(values(world.rank, dtype), op), own)
    assert_equal(world.scan(values(world.rank, dtype), op), folded(function, world.rank + 1, dtype))
    assert_equal(world.all_reduce_many([values(world.rank, dtype)], op)[0], expected)


def test_a_division_by_zero_gives_what_numpys_does(world):
    parallel_resistance = hpccoll.reduction(lambda a, b: 1 / (1 / a + 1 / b))
    assert world.all_reduce(float(world.rank), parallel_resistance) == 0


def test_an_op_keeps_its_closure_and_may_be_made_unevenly(world):
    def capped(a, b):
        return min(a + b, cap)

    ops = {}
    for cap in (*range(world.rank), 5.0, 1000.0):  # so that each rank's ops have other names
        ops[cap] = hpccoll.reduction(capped)
    for limit in (5.0, 1000.0):
        expected = min(10.0 * world.size, limit) if world.size > 1 else 10.0
        assert world.all_reduce(10.0, ops[limit]) == expected


def test_bad_functions_are_refused(world):
    for bad in (3, lambda a: a):
        with pytest.raises(TypeError, match="function of two numbers"):
            hpccoll.reduction(bad)
    x = np.ones(3)
    for bad in (lambda a, b: open(a), lambda a, b: "text"):  # noqa: SIM115
        with pytest.raises(TypeError, match=r"Numba cannot compile .*lambda.* for two float64"):
            world.all_reduce(x, hpccoll.reduction(bad))
    with pytest.raises(TypeError, match="identity"):
        world.scan(x, hpccoll.reduction(furthest), exclusive=True)
    assert (x == 1).all()
    assert_usable(world)
