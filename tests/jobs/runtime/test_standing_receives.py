"""Point-to-point calls that are never matched, or not for a long time."""

import signal
import sys
import time

import numpy as np
import pytest

import hpccoll
from hpccoll import CollectiveConfig, MismatchError, ProcessGroup
from support.jobs import assert_finished, in_job, run_function

pytestmark = pytest.mark.waits

SOONER_THAN_ANY_TIMEOUT = 60


def exit_while_a_peer_waits(peer_call):
    world = hpccoll.init()
    if world.rank == 0:
        if peer_call == "barrier":
            world.recv(None, 1, async_op=True)
        sys.exit(1)
    world.barrier() if peer_call == "barrier" else world.recv(None, 0)


@pytest.mark.parametrize("peer_call", ["barrier", "recv"])
def test_an_exit_ends_the_job(peer_call):
    job = run_function(2, exit_while_a_peer_waits, peer_call)
    assert job.status != 0, job
    assert "MismatchError" in job.stderr, job


@in_job(2)
def test_a_standing_receive_does_not_time_out():
    group = ProcessGroup(hpccoll.init().comm, CollectiveConfig(timeout=1))
    peer = 1 - group.rank
    listener = group.recv(None, peer, async_op=True)
    for step in range(30):
        time.sleep(0.1 * (step % 2 == group.rank))
        assert not listener.done()
        group.barrier()
    group.send(np.ones(1), peer)
    assert listener.wait() == 1


@in_job(2)
def test_an_exit_gives_up_a_whole_queue_of_receives_at_once():
    """A time slice for each would outlast the launch's timeout."""
    world = hpccoll.init()
    works = [world.recv(None, 1 - world.rank, async_op=True) for _ in range(5000)]
    assert not works[0].done()


@in_job(2)
def test_a_standing_receive_may_outlive_its_sender():
    world = hpccoll.init()
    if world.rank == 0:
        listener = world.recv(None, 1, async_op=True)
        for _ in range(20):
            time.sleep(0.05)
            assert not listener.done()


@in_job(2, check=assert_finished)
def test_an_exception_that_leaves_a_receive_unfinished_reaches_the_peer():
    world = hpccoll.init()
    group = ProcessGroup(world.comm, CollectiveConfig(timeout=SOONER_THAN_ANY_TIMEOUT))
    with pytest.raises(hpccoll.GroupBrokenError if world.rank else KeyError), group:  # noqa: PT012
        receive = group.recv(None, 1 - world.rank, async_op=True)
        receive.wait() if world.rank else {}["absent"]
    world.comm.Barrier()


def send_to_nobody(tag):
    world = hpccoll.init()
    if world.rank == 0:
        world.send(np.ones(20_000), 1, tag=tag)


@pytest.mark.parametrize("tag", [0, 1])
def test_a_message_that_is_never_received_is_reported(tag):
    job = run_function(2, send_to_nobody, tag)
    assert job.status == 0, job
    assert job.stderr.startswith("hpccoll: rank 1 has left a group without receiving"), job


def send_to_a_closing_rank():
    group = ProcessGroup(hpccoll.init().comm, CollectiveConfig(timeout=SOONER_THAN_ANY_TIMEOUT))
    with pytest.raises(MismatchError, match=r"send\(tag=0\) for rank 1, which has closed"):
        group.send(np.ones(100_000), 1) if group.rank == 0 else group.close()


def interrupt_one_group_while_another_is_busy():
    def give_up(*_):
        raise InterruptedError

    world = hpccoll.init()
    waiting, other = ProcessGroup(world.comm), ProcessGroup(world.comm)
    if world.rank == 0:
        other.recv(None, 1, async_op=True)
        signal.signal(signal.SIGVTALRM, give_up)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        with pytest.raises(InterruptedError):
            waiting.barrier()
    world.barrier()


@pytest.mark.parametrize("job", [send_to_a_closing_rank, interrupt_one_group_while_another_is_busy])
def test_the_error_reaches_the_waiting_call(job):
    assert_finished(run_function(2, job), 2)
