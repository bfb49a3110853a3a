"""Work at the end of a process, and threads on an MPI that does not allow them."""

import threading
import time

import numpy as np
import pytest

import hpccoll
from hpccoll import CollectiveConfig, ConfigError, ProcessGroup
from support.jobs import in_job

LONG = 1_000_000


@pytest.mark.parametrize("progress_thread", [False, True])
@in_job(2)
def test_a_rank_that_exits_first_finishes_what_it_started(progress_thread):
    world = hpccoll.init(CollectiveConfig(timeout=60, progress_thread=progress_thread))
    if world.rank == 0:
        world.all_reduce(np.ones(LONG), async_op=True)
        world.send(np.ones(LONG), 1, async_op=True)
        return
    time.sleep(0.3)
    assert (world.all_reduce(np.ones(LONG)) == 2).all()
    assert (world.recv(None, 0) == 1).all()


@in_job(2, env={"MPI4PY_RC_THREAD_LEVEL": "serialized"})
def test_threads_need_mpi_thread_multiple():
    from hpccoll.runtime import scheduler  # importing it starts MPI

    world = hpccoll.init()
    with pytest.raises(ConfigError, match="MPI_THREAD_MULTIPLE"):
        ProcessGroup(world.comm, CollectiveConfig(progress_thread=True))

    other = world.split(world.rank)
    for group in (world, other):
        group.barrier()  # so that the fast path is tried too
    waiter = threading.Thread(target=world.barrier)
    time.sleep(world.rank)
    waiter.start()
    if world.rank == 0:
        while not scheduler.process.threads_inside:
            time.sleep(0.001)
        with pytest.raises(RuntimeError, match="MPI_THREAD_MULTIPLE"):
            other.barrier()
    waiter.join()
    assert other.all_reduce(1) == 1
