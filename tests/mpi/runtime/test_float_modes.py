"""Results are the default floating-point mode's, whatever mode one rank is in."""

import math

import numpy as np
import pytest
from mpi4py import MPI

import hpccoll
from hpccoll.arrays.dtypes import named
from hpccoll.parallel import CollectiveBarrier
from support.accelerated import warm
from support.float_modes import every_mode, float_mode

pytestmark = pytest.mark.mpi

COUNT = 75
SMALLEST_DOUBLE = 5e-324


def delicate(rank, dtype):
    """Return subnormals and ordinary numbers. Other ranks have zeros, so no order matters."""
    values = np.random.default_rng(rank).random(COUNT) * (rank < 2)
    values[::2] *= {"float16": 1e-6, "float64": 1e-310}.get(dtype, 1e-39)
    return values.astype(named(dtype))


def on_first_rank(group, mode):
    return float_mode(mode if group.rank == 0 else None)


def add(a, b):
    return a + b


@every_mode
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_reductions(world, mode, dtype):
    wide = np.promote_types(named(dtype), np.float32)
    operands = np.array([delicate(rank, dtype) for rank in range(world.size)], wide)
    total = operands.sum(axis=0)
    expected = {"sum": total}
    if dtype != "complex64":
        expected |= {"mean": total / wide.type(world.size), "max": operands.max(axis=0)}
    if dtype == "float32":
        expected |= {hpccoll.reduction(add): total, "lor": operands.any(axis=0)}
    for op, result in expected.items():
        for _ in range(2):  # a repeated call takes the compiled entry
            x = delicate(world.rank, dtype)
            with on_first_rank(world, mode):
                world.all_reduce(x, op)
            assert x.tobytes() == result.astype(x.dtype).tobytes(), op


@every_mode
def test_exact_sums(world, mode):
    for x in (delicate(0, "float64"), delicate(0, "float64")[::2]):
        expected = math.fsum(x.tolist() * world.size)
        with on_first_rank(world, mode):
            totals = world.exact_sum(x), world.exact_dot(x, np.ones(len(x)))
        assert totals == (expected, expected)


@every_mode
def test_the_mean_of_a_collective_barrier(world, mode):
    barrier = CollectiveBarrier(world.size, group=world)
    total = sum(delicate(rank, "float32").astype(float) for rank in range(world.size))
    x = delicate(world.rank, "float32")
    with on_first_rank(world, mode):
        mean = barrier.reduce(x)
    assert mean.tobytes() == (total / world.size).astype(np.float32).tobytes()


@every_mode
def test_numbers_on_an_accelerated_communicator(mode):
    plain = MPI.COMM_WORLD.Dup()
    fast = warm(plain)
    for number in (SMALLEST_DOUBLE, 0.1 + plain.rank, np.float32(1e-40), np.float32(0.1)):
        expected = MPI.Comm.allreduce(plain, number)
        with on_first_rank(plain, mode):
            total = fast.allreduce(number)
        assert total == expected
    fast.Free()
