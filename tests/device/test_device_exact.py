"""Exact sums and dot products of device arrays."""

import numpy as np
import pytest

import hpccoll
from kernel_support.exact_checks import assert_same, cancelling, reference

pytestmark = pytest.mark.mpi


@pytest.fixture
def world(gpu):
    return hpccoll.init()


def test_views_give_the_exact_total(world, gpu):
    shape = (world.size, 4, 4, 4, 5)
    x, y = np.random.default_rng(1).standard_normal((2, *shape)) * 1e8
    view = (slice(1, -1),) * 4
    ours = [gpu.put(array[world.rank])[view] for array in (x, y)]
    assert_same(world.exact_sum(ours[0]), reference(x[:, *view]))
    assert_same(world.exact_dot(*ours), reference(x[:, *view], y[:, *view]))
    assert_same(world.exact_sum(ours[0][:0]), 0.0)


def test_ranks_may_mix_host_and_device(world, gpu):
    [x] = cancelling(np.random.default_rng(2), [np.dtype("float32")], 20)
    mine = x[world.rank :: world.size]
    assert_same(world.exact_sum(mine if world.rank % 2 else gpu.put(mine)), reference(x))


def test_it_sees_the_work_on_the_callers_stream(world, gpu):
    x, y = gpu.put(np.ones(8)), gpu.put(np.zeros(8))
    assert world.exact_dot(x, y) == 0  # compiles the kernel, which would outlast the slow write
    with gpu.slowly_writing(y, np.full(8, 0.5)):
        assert world.exact_dot(x, y) == 4 * world.size


def test_one_call_cannot_mix_host_and_device(world, gpu):
    with pytest.raises(TypeError, match="both be host arrays, or both be device arrays"):
        world.exact_dot(gpu.put(np.ones(3)), np.ones(3))
