"""A `CollectiveBarrier` keeps its own timeout, and its failure spares the group."""

import time

import pytest

import hpccoll
from hpccoll.parallel.barrier import CollectiveBarrier
from support.callers import in_threads
from support.jobs import assert_finished, in_job


def assert_timed_out(errors, missing_ranks):
    for error in errors:
        assert isinstance(error, hpccoll.CollectiveTimeout), repr(error)
        assert error.missing_ranks == missing_ranks, error


@in_job(3, check=assert_finished)
def test_missing_threads_and_ranks_time_out():
    world = hpccoll.init()

    barrier = CollectiveBarrier(6, group=world, timeout=1)
    assert_timed_out(in_threads(1 if world.rank == 1 else 2, barrier.reduce), [1])
    with pytest.raises(hpccoll.GroupBrokenError):
        barrier.reduce(1.0)
    world.barrier()

    barrier = CollectiveBarrier(6, group=world, timeout=1)
    if world.rank != 2:
        assert_timed_out(in_threads(2, barrier.reduce), [2])
    assert world.all_reduce(1) == 3


@pytest.mark.slow
@in_job(2, check=assert_finished)
def test_a_rank_that_is_both_late_and_short_of_threads_times_out_too():
    world = hpccoll.init()
    barrier = CollectiveBarrier(4, group=world, timeout=1)
    time.sleep(2 * world.rank)
    assert_timed_out(in_threads(2 - world.rank, barrier.reduce), [1])
    world.barrier()


@pytest.mark.slow
@in_job(2)
def test_a_shorter_timeout_of_the_group_does_not_apply():
    world = hpccoll.init()
    with hpccoll.ProcessGroup(world.comm, hpccoll.CollectiveConfig(timeout=2)) as group:
        barrier = CollectiveBarrier(2, group=group, timeout=60)
        time.sleep(4 * world.rank)
        assert barrier.reduce(world.rank) == 0.5
