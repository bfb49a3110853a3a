"""Megatron-Core's helpers where they use the world and the default mesh."""

import numpy as np
import pytest

import hpccoll
from hpccoll import pipeline
from support.jobs import assert_finished, in_job


def pass_round_the_pipeline(label):
    received = np.zeros(1, np.int64)
    if pipeline.is_pipeline_first_stage():
        pipeline.send_to_next_pipeline_rank(np.array([label]))
        pipeline.recv_from_prev_pipeline_rank_(received)
    else:
        pipeline.recv_from_prev_pipeline_rank_(received)
        pipeline.send_to_next_pipeline_rank(np.array([label]))
    return received.item()


def check_world_is_the_pipeline(world):
    assert pipeline.is_pipeline_first_stage() is (world.rank == 0)
    assert pipeline.is_pipeline_last_stage() is (world.rank == world.size - 1)
    assert pass_round_the_pipeline(world.rank) == (world.rank - 1) % world.size
    assert pipeline.broadcast_int_list(1, [world.rank], rank=2, data_parallel=True) == [0]


def check_lists(world):
    def on_source(values):
        return values if world.rank == 1 else None

    ints = pipeline.broadcast_int_list(3, on_source([2**62 + 1, -1, True]), rank=1)
    assert (type(ints), ints.dtype, ints.tolist()) == (np.ndarray, np.int64, [2**62 + 1, -1, 1])
    floats = pipeline.broadcast_float_list([1, 2], on_source([[0.1, 3]]), rank=1)
    np.testing.assert_array_equal(floats, np.array([[0.1, 3]], np.float32), strict=True)
    assert pipeline.broadcast_int_list(0, on_source([]), rank=1).shape == (0,)
    assert pipeline.broadcast_list(2, np.uint8, on_source([0, 255]), 1).tolist() == [0, 255]

    for values, kind, words in [
        (None, TypeError, "list must not be None"),
        ([1, 2, 3], ValueError, r"shape \(3,\)"),
        ([1, 2.5], ValueError, "holds 2.5"),
        ([1, float("nan")], ValueError, "holds nan"),
        ([1, 2**63], ValueError, "cannot represent"),
        ([1, None], TypeError, "must hold numbers"),
        (["1", "2"], TypeError, "must hold numbers"),
        ([1, 2j], TypeError, "must hold numbers"),
        ([[1], [2, 3]], ValueError, "inhomogeneous"),
    ]:
        with pytest.raises(kind if world.rank == 1 else hpccoll.MismatchError, match=words):
            pipeline.broadcast_int_list(2, on_source(values), rank=1)
    with pytest.raises(ValueError, match="rank must be from 0 to 3, not 4"):
        pipeline.broadcast_tensor(1, np.int64, rank=4)
    assert pipeline.broadcast_tensor(1, np.int64, np.array([world.rank]), rank=3) == [3]


@in_job(4)
def test_the_defaults_follow_the_mesh():
    world = hpccoll.init()
    check_world_is_the_pipeline(world)
    with hpccoll.init_model_parallel(pp=2):  # pipelines [0, 2] and [1, 3]
        mine = np.array([world.rank])
        assert pipeline.is_pipeline_last_stage() is (world.rank >= 2)
        assert pass_round_the_pipeline(world.rank) == (world.rank + 2) % 4
        assert pipeline.broadcast_from_last_pipeline_stage([1], int, mine) == [2 + world.rank % 2]
        assert pipeline.broadcast_tensor(1, int, mine, 3, data_parallel=True) == [world.rank % 2]
        check_lists(world)  # whose ranks are the world's, mesh or no mesh
    check_world_is_the_pipeline(world)


@pytest.mark.slow
@in_job(8, timeout=300)
def test_one_replica_may_broadcast_alone():
    world = hpccoll.init()
    hpccoll.init_model_parallel(tp=2, pp=2)
    if world.rank in (2, 3, 6, 7):
        assert pipeline.broadcast_int_list(1, [world.rank], data_parallel=True) == [2]
    world.barrier()


@in_job(2, check=assert_finished)
def test_the_next_stage_learns_why_nothing_was_sent():
    world = hpccoll.init()
    if world.rank == 0:
        with pytest.raises(TypeError, match="tensor must be an array to send, not None"):
            pipeline.send_to_next_pipeline_rank(None)
    else:
        with pytest.raises(hpccoll.MismatchError, match="tensor must be an array to send"):
            pipeline.recv_from_prev_pipeline_rank_(np.empty(3))
    world.comm.Barrier()  # the source carries on, and never calls the group again
