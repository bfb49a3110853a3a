"""Work that has been started finishes by itself."""

import threading
import time

import numpy as np
import pytest

import hpccoll
from support.jobs import in_job

LONG = 2_000_000


def has_progress_thread():
    return any(thread.name == "hpccoll-progress" for thread in threading.enumerate())


@pytest.mark.parametrize("shared_memory", [True, False])
@in_job(2)
def test_work_finishes_while_a_rank_blocks_in_mpi(shared_memory):
    world = hpccoll.init(hpccoll.CollectiveConfig(shared_memory=shared_memory))
    x, peer = np.ones(LONG), 1 - world.rank
    halo = hpccoll.Mesh(world, {"x": 2}).halo(np.ones((4, LONG // 4)))
    for start in (
        lambda: world.all_reduce(x, async_op=True),
        lambda: world.all_gather(x, counts="auto", async_op=True),
        lambda: world.sendrecv(x, peer, None, peer, async_op=True),
        world.plan("all_reduce", x).start,
        halo.start,
    ):
        work = start()
        steps = [world.comm.Barrier, work.wait]
        for step in steps if world.rank == 0 else steps[::-1]:
            step()
    assert (x == 4).all()


@in_job(2)
def test_work_finishes_while_all_ranks_compute():
    world = hpccoll.init()
    x = np.ones(LONG)
    world.all_reduce(x, async_op=True)
    while x.min() < 2:
        sum(range(10_000))


@in_job(2)
def test_the_thread_exists_only_while_there_is_work_to_watch():
    world = hpccoll.init()
    x, peer = np.ones(LONG), 1 - world.rank
    world.all_reduce(x[::2])
    world.sendrecv(x[::2], peer, None, peer)
    assert not has_progress_thread()

    standing = world.recv(None, peer, async_op=True)
    assert has_progress_thread()
    before = time.process_time()
    time.sleep(1)
    assert time.process_time() - before < 0.5  # it does not poll for what is not coming
    world.barrier()
    world.send(7, peer)
    assert standing.wait() == 7
    while has_progress_thread():
        time.sleep(0.1)
