"""The mixture-of-experts example, and asynchronous calls in jobs that need a launch."""

import importlib.util
import re
import sys

import numpy as np
import pytest

import hpccoll
from hpccoll.experts import (
    DistributedExpertManager,
    ExpertParallelismConfig,
    ExpertParameters,
    Router,
)
from support import launch
from support.jobs import assert_finished, in_job


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_the_example_learns_as_one_process_does():
    job = launch.mpiexec(4, launch.TESTS.parent / "examples" / "train_experts.py", timeout=240)
    assert job.status == 0, job
    first, last = map(float, re.findall(r"\d+\.\d+", job.stdout))
    assert last < first / 2, job


def layer_on(group):
    config = ExpertParallelismConfig(4)
    tokens = np.random.default_rng(group.rank).standard_normal((8, 4), np.float32)
    manager = DistributedExpertManager(config, group, ExpertParameters(4, 4, 4))
    return manager, (tokens, Router(config, 4).route(tokens))


@in_job(2)
def test_async_calls_need_no_threads_and_are_finished_at_exit():
    import mpi4py

    mpi4py.rc.thread_level = "funneled"
    world = hpccoll.init()
    assert mpi4py.MPI.Query_thread() < mpi4py.MPI.THREAD_MULTIPLE
    manager, inputs = layer_on(world)
    expected = manager.execute_experts(*inputs)

    work = manager.execute_experts(*inputs, async_op=True)
    if world.rank == 0:
        work.wait()
    world.barrier()
    assert np.array_equal(work.wait(), expected)

    if world.rank == 0:
        world.recv(np.zeros(1), 1)
    work = manager.execute_experts(*inputs, async_op=True)
    if world.rank == 0:
        assert np.array_equal(work.wait(), expected)
    else:
        world.send(np.zeros(1), 0)
    assert "torch" not in sys.modules


@in_job(2, check=assert_finished)
def test_a_call_that_is_async_on_one_rank_only_is_a_mismatch():
    world = hpccoll.init()
    manager, inputs = layer_on(world)

    def execute():
        outcome = manager.execute_experts(*inputs, async_op=world.rank == 0)
        return outcome.wait() if world.rank == 0 else outcome

    with pytest.raises((hpccoll.MismatchError, hpccoll.GroupBrokenError)):
        execute()


@pytest.mark.slow
@pytest.mark.parametrize("is_polled", [False, True])
@in_job(2, check=assert_finished)
def test_an_async_call_times_out_when_a_rank_stops_part_way(is_polled):
    from hpccoll.experts.dispatcher import Pass

    world = hpccoll.init(hpccoll.CollectiveConfig(timeout=3))
    manager, inputs = layer_on(world)

    def finish(work):
        while is_polled and not work.done():
            pass
        work.wait()

    if world.rank == 0:
        with pytest.raises(hpccoll.CollectiveTimeout):
            finish(manager.execute_experts(*inputs, async_op=True))
    else:
        manager._dispatcher.sign(Pass.ASYNC_START)
        world.barrier()  # stands in for the call's first collective
    world.comm.Barrier()
