"""Waits that are long, interrupted or never answered."""

import os
import re
import signal
import sys
import threading
import time

import numpy as np
import pytest

import hpccoll
from hpccoll import CollectiveConfig, CollectiveTimeout, GroupBrokenError, ProcessGroup
from hpccoll.native.layout import TIME_SLICE_NANOSECONDS
from support.jobs import FINISHED, assert_finished, in_job, run_function

pytestmark = pytest.mark.waits

LONGER_THAN_ANY_TEST = 1000
TIME_SLICE_SECONDS = TIME_SLICE_NANOSECONDS / 1e9  # how long a wait stays in compiled code


@in_job(3, check=assert_finished)
def test_a_timeout_names_the_rank_that_never_came():
    world = hpccoll.init()
    world.all_reduce(np.ones(9), algorithm="ring")  # compiling must not use up the timeout
    for shared_memory in (True, False):
        group = ProcessGroup(world.comm, CollectiveConfig(timeout=1, shared_memory=shared_memory))
        if world.rank != 2:
            # On a ring, one of the two waits for the other, and not for the culprit.
            with pytest.raises(CollectiveTimeout, match="for rank 2 in call 1") as raised:
                group.all_reduce(np.ones(9), algorithm="ring")
            assert raised.value.missing_ranks == [2]
            with pytest.raises(GroupBrokenError, match="CollectiveTimeout"):
                group.barrier()
            group.close()  # must not wait for rank 2
        world.barrier()


@in_job(2, check=assert_finished)
def test_making_a_group_times_out_too():
    world = hpccoll.init()
    if world.rank == 0:
        with pytest.raises(CollectiveTimeout, match="create the group"):
            ProcessGroup(world.comm, CollectiveConfig(timeout=0.2))
    world.barrier()


def arrive_late():
    world = hpccoll.init(CollectiveConfig(warn_after=0.3))
    world.comm.Barrier()
    time.sleep(1.5 * world.rank)
    world.barrier()
    world.close()


def test_a_waiting_rank_says_once_whom_it_waits_for():
    job = run_function(2, arrive_late)
    assert job.status == 0, job
    assert len(re.findall(r"rank 0 has waited .* for rank 1 in call 1, barrier", job.stderr)) == 1


def finish_with_a_broken_group(explicitly, is_library):
    from mpi4py import MPI

    from hpccoll.bootstrap.ending import shutdown

    shutdown.FINALIZE_SECONDS = 1
    if not is_library:
        hpccoll.init(CollectiveConfig(timeout=2))
    MPI.COMM_WORLD.Barrier()
    group = ProcessGroup(MPI.COMM_WORLD, CollectiveConfig(timeout=0.5, shared_memory=False))
    if group.rank == 1:
        time.sleep(LONGER_THAN_ANY_TEST)
    with pytest.raises(CollectiveTimeout):
        group.broadcast(np.ones(2**20))
    if explicitly:
        MPI.Finalize()


@pytest.mark.parametrize(
    ("explicitly", "is_library"),
    [
        (False, True),
        (True, False),
        pytest.param(False, False, marks=pytest.mark.slow),
        pytest.param(True, True, marks=pytest.mark.slow),
    ],
)
def test_a_broken_group_never_hangs_in_finalize(explicitly, is_library):
    job = run_function(2, finish_with_a_broken_group, explicitly, is_library)
    assert job.status != 0, job
    assert "rank 0 is finishing with a broken group" in job.stderr, job


def signal_the_waiting_rank(signal_number):
    world = hpccoll.init()
    x = world.empty(2**20, "float32")
    world.all_reduce(x)
    if world.rank == 1:
        time.sleep(LONGER_THAN_ANY_TEST)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Timer(0.2, os.kill, (os.getpid(), signal_number)).start()
    world.all_reduce(x)


def test_ctrl_c_during_a_wait_ends_the_job():
    job = run_function(2, signal_the_waiting_rank, int(signal.SIGINT))
    assert job.status != 0, job
    assert "KeyboardInterrupt" in job.stderr, job


def call_alone_until_signalled(group, handler, seconds):
    """Rank 0's part. The call is a repeat, so its wait starts in the compiled entry."""
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    group.all_reduce(1)


@in_job(2, check=assert_finished)
def test_an_interrupt_that_is_caught_breaks_the_group_however_early_it_comes():
    world = hpccoll.init()
    for seconds in (TIME_SLICE_SECONDS / 2, 3 * TIME_SLICE_SECONDS):
        group = ProcessGroup(world.comm)
        group.all_reduce(1)
        if world.rank == 0:
            with pytest.raises(KeyboardInterrupt):
                call_alone_until_signalled(group, signal.default_int_handler, seconds)
        world.barrier()
        with pytest.raises(GroupBrokenError, match="KeyboardInterrupt"):  # noqa: PT012
            group.all_reduce(1)  # on rank 1, what rank 0 has sent may complete this
            group.barrier()


@in_job(2, check=assert_finished)
def test_a_signal_handler_may_close_the_group_during_a_wait():
    world = hpccoll.init()
    for seconds in (TIME_SLICE_SECONDS / 2, 3 * TIME_SLICE_SECONDS):
        group = ProcessGroup(world.comm)
        group.all_reduce(1)
        if world.rank == 0:
            with pytest.raises(GroupBrokenError, match="closed in the middle of a call"):
                call_alone_until_signalled(group, lambda *_, group=group: group.close(), seconds)
        world.barrier()


def test_a_killed_job_leaves_nothing_in_dev_shm():
    before = set(os.listdir("/dev/shm"))
    job = run_function(2, signal_the_waiting_rank, int(signal.SIGKILL))
    assert job.status != 0, job
    assert "Traceback" not in job.stderr, job
    # What else is new is MPI's, or another program's.
    new = set(os.listdir("/dev/shm")) - before
    assert not [name for name in new if re.match("hpccoll|psm_", name)]


def fail_on_one_rank():
    world = hpccoll.init()
    if world.rank == 1:
        raise RuntimeError("out of cheese")
    world.barrier()


def test_an_uncaught_exception_is_shown_and_ends_the_job():
    job = run_function(2, fail_on_one_rank)
    assert job.status != 0, job
    assert "RuntimeError: out of cheese" in job.stderr, job
    assert FINISHED not in job.stdout


def leave_while_awaited(status):
    """An exit that is taken for mere absence ends in a timeout instead."""
    world = hpccoll.init(CollectiveConfig(timeout=10))
    world.barrier()
    if world.rank == 0:
        world.barrier()
    elif status is not None:
        sys.exit(status)


@pytest.mark.parametrize("status", [None, 1], ids=["returns", "exits"])
def test_a_rank_that_leaves_while_awaited_ends_the_job(status):
    job = run_function(2, leave_while_awaited, status)
    assert job.status != 0, job
    assert re.search(r"(?s)MismatchError.*barrier\(\).*close\(\)", job.stderr), job


@in_job(6)
def test_oversubscribed_ranks_give_way_to_each_other():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    world = hpccoll.init()
    world.barrier()
    start = time.process_time()
    for _ in range(1000):
        world.barrier()
    # Spinning would cost each barrier a time slice, which is milliseconds of this rank's CPU.
    assert time.process_time() - start < 1
