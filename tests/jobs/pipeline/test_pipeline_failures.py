"""An exception in a stage, while the other ranks wait for it and transfers are under way."""

import numpy as np
import pytest

import hpccoll
from support.jobs import assert_finished, in_job, run_function


class Faulty:
    def __init__(self, calls_left):
        self.calls_left = calls_left

    def forward(self, x):
        return x, None

    def backward(self, saved, grad_y):
        self.calls_left -= 1
        if self.calls_left == 0:
            raise ZeroDivisionError("the stage's own fault")
        return grad_y


def faulty_step(group, culprit, calls_left=2):
    from hpccoll.pipeline import Pipeline

    stage = Faulty(calls_left if group.rank == culprit else -1)
    pipeline = Pipeline(stage, group, microbatches=4, loss=lambda y, target: (0.0, y))
    batch = np.zeros((4, 2**16))
    return lambda: pipeline.step(batch, batch)


def fail_in_the_middle(uses_init):
    from mpi4py import MPI

    faulty_step(hpccoll.init() if uses_init else hpccoll.ProcessGroup(MPI.COMM_WORLD), culprit=1)()


@pytest.mark.parametrize("uses_init", [True, False])
def test_the_job_ends_with_the_stages_traceback(uses_init):
    job = run_function(3, fail_in_the_middle, uses_init)
    assert job.status != 0, job
    assert "in backward" in job.stderr, job
    assert "ZeroDivisionError: the stage's own fault" in job.stderr, job
    assert "the backward pass of stage 1 on microbatch 1" in job.stderr, job


@in_job(1, check=assert_finished)
def test_a_pipeline_that_stopped_part_way_cannot_be_used_again():
    step = faulty_step(hpccoll.init(), culprit=0)
    with pytest.raises(ZeroDivisionError):
        step()
    with pytest.raises(hpccoll.GroupBrokenError, match="ZeroDivisionError"):
        step()


@in_job(3, check=assert_finished)
def test_no_rank_finishes_a_step_in_which_another_failed():
    world = hpccoll.init()
    for culprit, calls_left in [(0, 4), (0, 2), (2, 1)]:
        step = faulty_step(world, culprit, calls_left)
        kind = ZeroDivisionError if world.rank == culprit else hpccoll.HpccollError
        with pytest.raises(kind, match="the stage's own fault"):
            step()
        world.barrier()
