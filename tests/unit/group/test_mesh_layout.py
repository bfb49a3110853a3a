"""The rank arithmetic of meshes, against NumPy and brute force."""

import itertools
import math

import numpy as np
import pytest

from hpccoll.group import mesh_layout

SHAPE = {"a": 2, "b": 3, "c": 1, "d": 4}
GRID = np.arange(math.prod(SHAPE.values())).reshape(list(SHAPE.values()))


@pytest.mark.parametrize(
    ("requested", "ranks", "expected"),
    [
        ({"pp": 4, "dp": -1, "tp": 2}, 16, [4, 2, 2]),
        ({"y": -1, "x": -1}, 72, [9, 8]),
        ({"y": -1, "x": -1}, 7, [7, 1]),
        ({"z": -1, "y": 5, "x": -1}, 60, [4, 5, 3]),
        ({"y": -1, "x": -1}, 1, [1, 1]),
        ({"y": np.int8(100), "x": np.int8(100)}, 10_000, [100, 100]),
    ],
)
def test_sizes_are_worked_out(requested, ranks, expected):
    untouched = dict(requested)
    resolved = mesh_layout.resolve_shape(requested, ranks)
    assert (list(resolved), list(resolved.values())) == (list(requested), expected)
    assert requested == untouched


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_no_other_factors_are_more_even(count):
    for product in range(1, 130):
        divisors = [number for number in range(product, 0, -1) if product % number == 0]
        candidates = itertools.combinations_with_replacement(divisors, count)
        best = min(factors for factors in candidates if math.prod(factors) == product)
        assert mesh_layout.even_factors(product, count) == best


@pytest.mark.parametrize(
    ("shape", "error", "message"),
    [
        ({"y": 2, "x": 2}, ValueError, "holds 4 ranks, but the group has 8"),
        ({"y": 3, "x": -1}, ValueError, "multiple of 3 ranks, but the group has 8"),
        ({"y": 16, "x": -1}, ValueError, "multiple of 16 ranks"),
        ({"y": 0, "x": -1}, ValueError, "'y' must be positive or -1, not 0"),
        ({"y": -2, "x": -4}, ValueError, "'y' must be positive or -1, not -2"),
        ({}, ValueError, "at least one axis"),
        ({"x": 8.0}, TypeError, "'x' must be an integer"),
        ({"y": True, "x": 8}, TypeError, "'y' must be an integer"),
        ({0: 8}, TypeError, "name must be a string"),
        ((2, 4), TypeError, "must be a dict"),
    ],
)
def test_a_bad_shape_is_refused(shape, error, message):
    with pytest.raises(error, match=message):
        mesh_layout.resolve_shape(shape, 8)


def test_equal_shapes_print_alike():
    """Ranks compare a hash of that text."""
    assert str(mesh_layout.resolve_shape({np.str_("x"): np.int64(8)}, 8)) == "{'x': 8}"


def test_coordinates_are_numpys():
    for index, rank in np.ndenumerate(GRID):
        coordinates = mesh_layout.coordinates_of(SHAPE, int(rank))
        assert list(coordinates.items()) == list(zip(SHAPE, index, strict=True))


@pytest.mark.parametrize("axes", ["a", "b", "c", "d", "ab", "ad", "bd", "abcd"])
def test_a_group_is_a_slice_of_the_grid(axes):
    numbers = [mesh_layout.group_number(SHAPE, rank, tuple(axes)) for rank in range(GRID.size)]
    for index, rank in np.ndenumerate(GRID):
        selector = [
            slice(None) if axis in axes else at for axis, at in zip(SHAPE, index, strict=True)
        ]
        members = [peer for peer, number in enumerate(numbers) if number == numbers[rank]]
        assert members == GRID[tuple(selector)].ravel().tolist()


def test_axes_come_in_the_meshs_order():
    assert mesh_layout.select_axes(SHAPE, ("d", "a")) == ("a", "d")
    assert mesh_layout.select_axes(SHAPE, "b") == ("b",)


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ("ab", ValueError, "no axis 'ab'; its axes are 'a', 'b', 'c', 'd'"),
        (("a", "b", "a"), ValueError, "'a' is named more than once"),
        ((), ValueError, "at least one"),
        (0, TypeError, "must be a string"),
        (["a", "b"], TypeError, "must be a string"),
    ],
)
def test_bad_axes_are_refused(names, error, message):
    with pytest.raises(error, match=message):
        mesh_layout.select_axes(SHAPE, names)


def test_only_dp_is_worked_out_in_a_model_parallel_mesh():
    shape = mesh_layout.model_parallel_shape(tp=2, pp=3, ep=4)
    assert list(shape.items()) == [("pp", 3), ("dp", -1), ("ep", 4), ("tp", 2)]
    with pytest.raises(ValueError, match="'tp' must be positive, not -1"):
        mesh_layout.model_parallel_shape(tp=-1, pp=1, ep=1)
