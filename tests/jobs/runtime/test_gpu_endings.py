"""Jobs on the stand-in driver: a rank that dies in a call over CUDA IPC, and the host's cost."""

import os
import signal
import threading
from importlib.util import find_spec

import numpy as np
import pytest

import hpccoll
from support import launch
from support.jobs import FINISHED, run_function

pytestmark = [
    pytest.mark.waits,
    pytest.mark.skipif(find_spec("numba_cuda") is None, reason="needs numba-cuda"),
]

SIMULATED = {"NUMBA_ENABLE_CUDASIM": "1"}
COUNT = 64
STREAMS_HAVE_ENDED = "no stream is left waiting"


def die_midway(signal_name, loses_queued_work):
    """A launcher ends the job of a killed rank. It overlooks a stopped one, as on a lost node."""
    from device_support.backends import SimulatedGpu
    from hpccoll.planning import planner

    gpu = SimulatedGpu()
    planner.THROUGH_HOST_BYTES = -1
    world = hpccoll.init(device="cuda")
    x = world.all_reduce(gpu.put(np.ones(COUNT, np.float32)), algorithm="ring")
    group = hpccoll.ProcessGroup(world.comm, hpccoll.CollectiveConfig(timeout=2))
    victim = world.comm.bcast(os.getpid(), root=1)
    gpu.driver.slow_streams = {None: 60 * (loses_queued_work and world.rank == 1)}

    def die(name, *_):
        if name == "cuLaunchKernel":
            if not loses_queued_work:
                gpu.driver.synchronise()
            os.kill(victim, getattr(signal, signal_name))

    if world.rank == 1:
        gpu.driver.ignores = die
    try:
        group.all_reduce(x, algorithm="ring")
    except hpccoll.CollectiveTimeout as error:
        print(f"missing: {error.missing_ranks}", flush=True)
        gpu.driver.synchronise()
        print(STREAMS_HAVE_ENDED, flush=True)
        raise


@pytest.mark.parametrize("loses_queued_work", [False, True])
def test_a_rank_that_is_lost_is_named(loses_queued_work):
    job = run_function(2, die_midway, "SIGSTOP", loses_queued_work, env=SIMULATED)
    assert job.status != 0, job
    assert "missing: [1]" in job.stdout, job
    assert "CollectiveTimeout" in job.stderr, job
    assert STREAMS_HAVE_ENDED in job.stdout, job


def block_a_stream_on_a_rank_that_is_lost(waits_in_hpccoll):
    from device_support.backends import SimulatedGpu
    from hpccoll.planning import planner

    gpu = SimulatedGpu()
    planner.THROUGH_HOST_BYTES = -1
    world = hpccoll.init(device="cuda")
    x = world.all_reduce(gpu.put(np.ones(COUNT, np.float32)), algorithm="ring")
    group = hpccoll.ProcessGroup(world.comm, hpccoll.CollectiveConfig(timeout=2))
    group.all_reduce(x, algorithm="ring")
    world.barrier()  # or rank 0 might lose this call too
    gpu.driver.eagerness = 0
    if world.rank == 1:
        gpu.driver.stop_working()
    work = group.all_reduce(x, algorithm="ring", async_op=True)
    work.block_current_stream()
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    if waits_in_hpccoll:
        work.wait()
    has_ended = threading.Event()
    work.add_done_callback(lambda _: has_ended.set())
    has_ended.wait()  # as in the array library's own wait for its stream
    world.comm.Abort(1)


@pytest.mark.parametrize(
    ("waits_in_hpccoll", "words"),
    [(True, "CollectiveTimeout"), (False, "hpccoll: a CUDA stream may wait for ever")],
)
def test_a_stream_that_is_blocked_on_a_lost_rank_is_reported(waits_in_hpccoll, words):
    job = run_function(2, block_a_stream_on_a_rank_that_is_lost, waits_in_hpccoll, env=SIMULATED)
    assert job.status != 0, job
    assert words in job.stderr, job
    assert "for its GPU in a call that blocks a stream" in job.stderr, job


def test_a_rank_that_is_killed_ends_the_job():
    job = run_function(2, die_midway, "SIGKILL", True, env=SIMULATED)
    assert job.status != 0, job
    assert FINISHED not in job.stdout, job
    assert "signal 9" in (job.stdout + job.stderr).lower(), job


@pytest.mark.slow
def test_the_benchmark_of_the_hosts_cost_counts_at_most_eight_calls_for_a_short_array():
    job = launch.mpiexec(2, launch.TESTS.parent / "benchmarks" / "gpu_host_cost.py")
    assert job.status == 0, job
    rows = [line.split("|") for line in job.stdout.splitlines() if "through the host" in line]
    assert 0 < max(int(calls) for *_, calls, _ in rows) <= 8, job
