"""Arrays of every layout and from every library."""

import array

import numpy as np
import pytest

from support.calls import (
    BASIC_COLLECTIVES,
    Call,
    assert_equal,
    assert_usable,
    check,
    contribution,
    reduction,
)
from support.layouts import LAYOUTS, byte_swapped, plain

pytestmark = pytest.mark.mpi


@pytest.fixture
def torch(world):
    if world.size > 2:
        pytest.skip("importing torch is slow, and more ranks would show nothing new")
    return pytest.importorskip("torch")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("collective", BASIC_COLLECTIVES)
def test_elements_match_by_index_when_one_rank_has_another_layout(world, collective, layout):
    own_layout = layout if world.rank == world.size - 1 else plain
    for root in {0, world.size - 1}:
        for out_layout in (None, *LAYOUTS):
            check(
                world, Call(collective, (2, 3), "int32", "sum", root, None, own_layout, out_layout)
            )


def test_a_column_view_is_written_back_and_its_neighbours_are_not(group):
    matrix = np.arange(6).reshape(2, 3)
    group.all_reduce(matrix[:, 1])
    assert matrix.tolist() == [[0, group.size, 2], [3, 4 * group.size, 5]]


@pytest.mark.parametrize("shape", [(0,), (1, 0, 2), ()])
@pytest.mark.parametrize("collective", BASIC_COLLECTIVES)
def test_empty_and_zero_dimensional_arrays(group, collective, shape):
    check(group, Call(collective, shape))
    check(group, Call(collective, shape, out_layout=plain))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_may_be_x(world, layout):
    for _ in range(2):
        x = layout(contribution(world.rank, (4, 5), "float32"))
        assert world.all_reduce(x, out=x) is x
        assert_equal(x, reduction("sum", world.size, (4, 5), "float32"))


def test_an_array_that_is_only_read_may_be_read_only(world):
    x = contribution(world.rank, 9, "int32")
    for _ in range(2):
        out = world.all_reduce(x, out=np.empty_like(x))
        assert_equal(out, reduction("sum", world.size, 9, "int32"))
        sent = world.broadcast(x if world.rank == 0 else x.copy())
        assert_equal(sent, contribution(0, 9, "int32"))


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__
        self.__dlpack_device__ = values.__dlpack_device__


@pytest.mark.parametrize("wrap", [memoryview, OnlyDLPack, np.ctypeslib.as_ctypes])
def test_other_libraries_arrays_are_changed_in_place(world, wrap):
    values = contribution(world.rank, 7, "float64").copy()
    x = wrap(values)
    assert world.all_reduce(x) is x
    assert_equal(values, reduction("sum", world.size, 7, "float64"))


def test_the_standard_librarys_buffers(world):
    assert world.all_reduce(array.array("i", [1, 2])).tolist() == [world.size, 2 * world.size]
    assert world.broadcast(bytearray(b"hello" if world.rank == 0 else 5)) == b"hello"


@pytest.mark.parametrize("layout", [plain, byte_swapped])
def test_broadcast_moves_any_dtype(group, layout):
    record = np.dtype([("id", "i2"), ("position", "f8", 3), ("name", "U3")])
    for values in (
        np.array([(1, [0.5, 2, 3], "abc"), (2, [4, 5, 6], "é")], record),
        np.array(["2001-02-03", "1969-12-31"], "datetime64[D]"),
        np.array([b"abcde", b"f"]),
    ):
        for _ in range(2):
            x = values.copy() if group.rank == 0 else layout(np.zeros_like(values))
            assert_equal(group.broadcast(x).astype(values.dtype), values)


def test_broadcast_into_some_fields_leaves_the_others_alone(group):
    """The view's padding is where the other fields lie."""
    for _ in range(2):
        points = np.full(2, group.rank, [("x", "f4"), ("y", "f4"), ("z", "f4")])
        group.broadcast(points[["x", "z"]])
        assert points.tolist() == [(0, group.rank, 0)] * 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "complex64"])
def test_torch_tensors(world, torch, dtype):
    values = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype))
    x = values.T.contiguous().T if world.rank else values.clone()
    assert world.all_reduce(x) is x
    assert torch.equal(x, values * world.size)


def test_a_torch_parameter_is_reduced_unseen_by_autograd(world, torch):
    parameter = torch.nn.Parameter(torch.ones(3))
    assert world.all_reduce(parameter).tolist() == [world.size] * 3
    assert parameter.requires_grad
    assert parameter.grad_fn is None


def test_a_torch_tensor_stays_resizable(world, torch):
    x = world.all_reduce(torch.ones(4))
    assert x.resize_(100)[:4].tolist() == [world.size] * 4


def test_a_lazily_conjugated_tensor_is_refused(world, torch):
    with pytest.raises(ValueError, match="resolve_conj"):
        world.all_reduce(torch.tensor([1 + 2j]).conj())
    assert_usable(world)
