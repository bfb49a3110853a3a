"""What accelerated communicators hold, and how their jobs end."""

import os
import resource
import threading
import time

import numpy as np
import pytest

import hpccoll
from support import launch
from support.jobs import in_job
from support.memory import shared_mappings


def start():
    """Importing MPI starts it, which the process that launches the jobs must not do."""
    from mpi4py import MPI

    from support import accelerated

    return MPI, hpccoll.accelerate(MPI.COMM_WORLD), accelerated


@in_job(2, timeout=60)
def test_resources_are_bounded_and_released():
    mpi, world, support = start()
    from hpccoll.interop.mpi4py import setup

    descriptors = len(os.listdir("/proc/self/fd"))
    comms = [world.Dup() for _ in range(setup.MOST_GROUPS + 4)]
    aliases = [mpi.Intracomm(comm) for comm in comms]
    assert comms[0].allreduce(1) == 2
    assert not shared_mappings()
    for comm in comms:
        assert support.warm_up(comm).allreduce(1) == 2
    assert len(shared_mappings()) == setup.MOST_GROUPS
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2
    for alias in aliases:
        alias.Free()
    assert not shared_mappings()

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    starved = world.Dup()
    if world.rank == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, limits[1]))
    support.warm_up(starved)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert not support.has_group(starved)
    assert starved.allreduce(1) == 2
    starved.Free()

    assert support.has_group(support.warm_up(world))


@in_job(2, timeout=60)
def test_running_out_of_contexts_leaves_calls_to_mpi():
    mpi, world, support = start()
    if mpi.get_vendor()[0] != "MPICH":  # the others have tens of thousands
        return
    hoard = []
    with pytest.raises(mpi.Exception):  # noqa: PT012
        while True:
            hoard.append(world.Dup())
    hoard.pop().Free()
    assert not support.has_group(support.warm_up(world))
    assert world.allreduce(1) == 2
    for comm in hoard:
        comm.Free()


@in_job(2, timeout=60)
def test_threads_pending_requests_and_finalize():
    mpi, world, support = start()
    comms, totals = [world.Dup() for _ in range(2)], []

    def work(comm):
        x = np.zeros(1)
        for _ in range(200):
            x[0] = 1
            comm.Allreduce(mpi.IN_PLACE, x)
        totals.append((x[0], support.has_group(comm)))

    threads = [threading.Thread(target=work, args=[comm]) for comm in comms]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == [(2, True)] * 2

    assert support.warm_up(world)._hpccoll._group.config.timeout is None
    long = np.zeros(2**20)
    if world.rank == 0:
        request = world.Isend(long, 1)
        world.Barrier()
        request.Wait()
    else:
        world.Recv(long, 0)
        world.Barrier()
        time.sleep(0.3)
    assert world.bcast(world.rank) == 0
    for comm in comms:
        comm.Free()
    mpi.Finalize()


@pytest.mark.parametrize("sent", [2, 9, 90_000])
def test_a_block_of_the_wrong_length_is_an_error_and_nothing_is_written_beyond_it(sent):
    program = f"""
import hpccoll, numpy as np
from mpi4py import MPI
comm, whole = hpccoll.accelerate(MPI.COMM_WORLD), np.zeros(100_000)
for _ in range(200):
    comm.Gatherv(np.ones(4), [whole, [4, 4]])
try:
    comm.Gatherv(np.ones({sent} if comm.rank else 4), [whole, [4, 4]])
finally:
    print("beyond:", whole[8:].any(), flush=True)
"""
    job = launch.mpiexec(2, "-m", "mpi4py", "-c", program)
    assert job.status != 0, job
    assert "MismatchError" in job.stderr, job
    assert "beyond: True" not in job.stdout, job


LATE_RANK = """
import time, hpccoll
from mpi4py import MPI
world = hpccoll.accelerate(MPI.COMM_WORLD)
key = MPI.Comm.Create_keyval(delete_fn=lambda *_: print(world.allreduce(1), flush=True))
MPI.COMM_SELF.Set_attr(key, None)
for _ in range(200):
    world.Barrier()
time.sleep(1.5 * world.rank)
MPI.Finalize()
"""


@pytest.mark.parametrize("runner", [[], ["-m", "mpi4py"]], ids=["python", "mpi4py"])
def test_a_late_rank_and_calls_during_finalize(runner):
    job = launch.mpiexec(2, *runner, "-c", LATE_RANK)
    assert (job.status, job.stdout.count("2"), job.stderr) == (0, 2, ""), job


@pytest.mark.slow
def test_exit_is_silent_after_a_fork_and_staggered_frees():
    program = """
import multiprocessing, time, hpccoll
from mpi4py import MPI
world = hpccoll.accelerate(MPI.COMM_WORLD)
other = world.Dup()
for _ in range(200):
    world.Barrier(), other.Barrier()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert world.allreduce(pool.apply(abs, [-1])) == 2
time.sleep(0.3 * world.rank)
other.Free()
time.sleep(1.5 * world.rank)
"""
    for runner in ([], ["-m", "mpi4py"]):
        assert launch.mpiexec(2, *runner, "-c", program) == (0, "", "")


@pytest.mark.slow
def test_a_configured_timeout_applies():
    program = LATE_RANK.replace("time.sleep(1.5 * world.rank)", "time.sleep(5 * world.rank)")
    program = program.replace("MPI.Finalize()", "world.Barrier()")
    job = launch.mpiexec(2, "-m", "mpi4py", "-c", program, env={"HPCCOLL_TIMEOUT": "2"})
    assert job.status != 0, job
    assert "CollectiveTimeout" in job.stderr, job
