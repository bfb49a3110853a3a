"""A slow wait names the ranks that are really absent, once."""

import re
import socket
import sys
import time

import numpy as np
import pytest

import hpccoll
from hpccoll import CollectiveConfig, CollectiveTimeout, MismatchError, ProcessGroup
from support.jobs import assert_finished, in_job, run_function

pytestmark = pytest.mark.waits

HOST = socket.gethostname()


def impatient_group(world, **settings):
    return ProcessGroup(world.comm, CollectiveConfig(timeout=1.5, warn_after=None, **settings))


def stay_away(world):
    """Wait where hpccoll cannot answer, and without taking a core."""
    request = world.comm.Ibarrier()
    while not request.Test():
        time.sleep(0.01)


def timeout_of(call, *args, **kwargs):
    with pytest.raises(CollectiveTimeout) as raised:
        call(*args, **kwargs)
    return raised.value


@in_job(5, check=assert_finished)
def test_every_waiting_rank_names_exactly_the_absent_ones():
    world = hpccoll.init()
    world.all_reduce(np.ones(9), algorithm="ring")  # compiling must not use up the timeout

    # Nobody on the ring waits for rank 0, whose successor is absent too.
    for settings in ({}, {"shared_memory": False}):
        group = impatient_group(world, **settings)
        group.all_reduce(np.ones(9), algorithm="ring")
        if world.rank > 1:
            error = timeout_of(group.all_reduce, np.ones(9), algorithm="ring")
            assert error.missing_ranks == [0, 1]
            assert f"ranks 0, 1 on {HOST}" in str(error)
            assert "call 1: all_reduce(9 x float64" in str(error)
        stay_away(world)

    group = impatient_group(world)
    if world.rank > 0:
        assert timeout_of(group.recv, None, world.rank - 1).missing_ranks == [0]
    stay_away(world)

    group = impatient_group(world)
    if world.rank in (0, 2):
        error = timeout_of(group.recv, None, world.rank + 1)
        assert error.missing_ranks == [world.rank + 1]
        assert "other ranks wait for: rank " in str(error)
    stay_away(world)

    # Ranks that have done their part of a reduce are silent, and so is one that started early.
    group = impatient_group(world)
    if world.rank == 0:
        assert timeout_of(group.reduce, np.ones(9), algorithm="direct").missing_ranks == [3]
    elif world.rank != 3:
        group.reduce(np.ones(9), algorithm="direct")
    stay_away(world)

    group = impatient_group(world)
    if world.rank == 1:
        group.barrier(async_op=True)
    elif world.rank != 3:
        assert timeout_of(group.barrier).missing_ranks == [3]
    stay_away(world)


@in_job(3, check=assert_finished)
def test_a_rank_that_waits_in_another_group_says_for_whom():
    world = hpccoll.init(CollectiveConfig(warn_after=None))
    front = ProcessGroup(world.comm.Split(world.rank == 2), CollectiveConfig(timeout=1.5))
    everyone = impatient_group(world)
    back = world.split(world.rank == 0)
    for group in (front, everyone):
        if world.rank == 0:
            error = timeout_of(group.barrier)
            if group is everyone:
                assert error.missing_ranks == [2]
            else:
                assert error.missing_ranks == [1]
                assert f"in call 1, barrier(), for world rank 2 on {HOST}: rank 1" in str(error)
        if world.rank != 1:
            world.comm.sendrecv(None, 2 - world.rank, source=2 - world.rank)
        if world.rank != 0:
            back.barrier()


@in_job(2, check=assert_finished)
def test_groups_used_in_opposite_orders_show_the_deadlock():
    world = hpccoll.init()
    groups = [impatient_group(world), impatient_group(world)]
    groups[1].barrier()
    error = timeout_of(groups[world.rank].barrier)
    assert error.missing_ranks == [1 - world.rank]
    assert f"outside this group in call {2 - world.rank}, barrier()" in str(error)


@in_job(3, check=assert_finished)
def test_making_a_group_names_the_absent_rank():
    world = hpccoll.init()
    comm = world.comm.Dup()
    if world.rank != 1:
        error = timeout_of(ProcessGroup, comm, CollectiveConfig(timeout=1.5))
        assert error.missing_ranks == [1]
        assert f"world rank 1 on {HOST}" in str(error)
    stay_away(world)


def one_rank_holds_up_many_groups():
    config = CollectiveConfig(warn_after=1.5)
    world = hpccoll.init(CollectiveConfig(warn_after=None))
    rows, columns = world.comm.Split(world.rank // 3), world.comm.Split(world.rank % 3)
    groups = [ProcessGroup(comm, config) for comm in (rows, columns)]
    time.sleep(3.5 * (world.rank == 0))
    for group in groups:
        group.barrier()


def test_many_waiting_ranks_give_one_warning():
    job = run_function(6, one_rank_holds_up_many_groups)
    assert job.status == 0, job
    # Of the two groups that rank 0 belongs to, one each. The other columns only wait for those.
    assert re.findall(r"has waited .* for (.*) in", job.stderr) == ["rank 0"] * 2, job
    assert f"rank 0 on {HOST}" in job.stderr, job


def receive_from_a_distant_rank_that_has_left():
    import mpi4py.run  # noqa: F401  (under it, a rank does not stay to answer questions)
    from mpi4py import MPI

    world = ProcessGroup(MPI.COMM_WORLD, CollectiveConfig(timeout=30))
    if world.rank == 0:
        time.sleep(2)
        world.recv(None, 2)


def test_a_rank_that_leaves_in_haste_tells_all_the_others():
    job = run_function(4, receive_from_a_distant_rank_that_has_left)
    assert "rank 2, which has closed the group or exited" in job.stderr, job


def finish_long_before_the_peer():
    world = hpccoll.init(CollectiveConfig(warn_after=0.5, timeout=1))
    with pytest.raises(SystemExit):
        sys.exit(9)
    time.sleep(2.5 * world.rank)


def test_a_long_wait_at_the_exit_is_reported_but_is_no_failure():
    job = run_function(2, finish_long_before_the_peer)
    assert job.status == 0, job
    assert re.search(r"rank 0 has waited .* for rank 1 in its exit", job.stderr), job


def make_an_extra_call_that_only_sends():
    world = hpccoll.init()
    if world.rank == 0:
        world.broadcast(np.ones(1))


def test_a_mismatch_that_shows_only_at_the_exit_fails_the_job():
    job = run_function(2, make_an_extra_call_that_only_sends)
    assert job.status != 0, job
    assert re.search(r"(?s)MismatchError.*call 1: broadcast.*call 1: close", job.stderr), job


@in_job(2, check=assert_finished)
def test_making_a_group_with_a_rank_that_has_left_is_a_mismatch():
    world = hpccoll.init()
    if world.rank == 0:
        with pytest.raises(MismatchError, match="rank 1, which is exiting"):
            ProcessGroup(world.comm, CollectiveConfig(timeout=30))
