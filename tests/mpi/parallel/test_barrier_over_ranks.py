"""`CollectiveBarrier` with its callers spread over a group."""

import numpy as np
import pytest

from hpccoll import MismatchError
from hpccoll.parallel.barrier import CollectiveBarrier
from support.callers import in_threads

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("threads", [1, 3])
def test_rounds_stay_apart_and_survive_bad_arrays(group, threads):
    callers = threads * group.size
    barrier = CollectiveBarrier(callers, group=group, timeout=120)
    assert barrier.world_size == callers

    def call(index):
        me = group.rank * threads + index
        is_last = me == callers - 1
        if callers > 1:
            with pytest.raises(MismatchError, match=r"shape: \(2,\), \(3,\)"):
                barrier.reduce(np.ones(2 + is_last))
        with pytest.raises(TypeError if is_last else MismatchError, match="must be an array"):
            barrier.reduce(None if is_last else np.ones(2))
        return [barrier.reduce([number, me]).tolist() for number in range(20)]

    expected = [[number, (callers - 1) / 2] for number in range(20)]
    assert in_threads(threads, call) == [expected] * threads


@pytest.mark.mpi(min_size=2)
def test_ranks_must_ask_for_the_same_barrier(world):
    with pytest.raises(ValueError, match="spread evenly"):
        CollectiveBarrier(world.size + 1, group=world)
    with pytest.raises(MismatchError, match="another rank did not"):
        CollectiveBarrier(world.size * (world.rank + 1), group=world)
    with pytest.raises(MismatchError if world.rank else ValueError):
        CollectiveBarrier(world.size if world.rank else 0, group=world)
    assert world.all_reduce(1) == world.size
