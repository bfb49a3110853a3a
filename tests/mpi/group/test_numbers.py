"""Every dtype and op, scalars, and the values that other libraries have got wrong."""

import numpy as np
import pytest
from mpi4py import MPI

from hpccoll.arrays.dtypes import DTYPES_OF_OP, OPS
from support.calls import Call, assert_equal, check, contribution, reduction

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("op", OPS)
def test_every_dtype_of_the_op(world, op):
    for dtype in DTYPES_OF_OP[op]:
        check(world, Call("all_reduce", 131, dtype, op))
        check(world, Call("reduce", 131, dtype, op, root=world.size - 1, algorithm="ring"))


@pytest.mark.parametrize("op", [op for op in OPS if op != "mean"])
def test_mpi_op_objects_and_capitals_name_the_same_ops(world, op):
    for spelling in (getattr(MPI, op.upper()), op.upper()):
        x = contribution(world.rank, 20, "int32").copy()
        assert_equal(world.all_reduce(x, spelling), reduction(op, world.size, 20, "int32"))


@pytest.mark.parametrize("kind", [int, float, complex, np.float16, np.float64, np.uint8])
def test_a_scalar_comes_back_as_the_same_type(group, kind):
    x, last = kind(group.rank + 1), group.size - 1
    total = kind(sum(range(group.size + 1)))
    for _ in range(2):
        results = [group.all_reduce(x), group.broadcast(x, root=last), group.reduce(x, root=last)]
        expected = [total, kind(group.size), total if group.rank == last else None]
        assert results == expected
        assert list(map(type, results)) == list(map(type, expected))


def test_a_sum_of_true_is_stored_as_one(group):
    assert group.all_reduce(np.array([True])).view(np.uint8).tolist() == [1]


@pytest.mark.parametrize("op", ["min", "max"])
def test_nan_on_any_rank_wins(group, op):
    for holder in range(group.size):
        x = np.array([np.nan if group.rank == holder else 2.0])
        assert np.isnan(group.all_reduce(x, op)).all()


def test_int16_wraps_at_every_length(group):
    wrapped = np.array(16384 * group.size).astype(np.int16)
    for length in range(1, 101):
        assert (group.all_reduce(np.full(length, 16384, np.int16)) == wrapped).all()


def test_uint64_is_compared_without_a_sign(group):
    x = np.array([2**64 - 1 if group.rank else 0], np.uint64)
    assert group.all_reduce(x, "min").tolist() == [0]
