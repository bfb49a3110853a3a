"""Megatron-Core's helpers on a group that is given to them."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hpccoll import MismatchError, pipeline

pytestmark = pytest.mark.mpi


def from_last(group, size, dtype, tensor):
    is_last = group.rank == group.size - 1
    assert pipeline.is_pipeline_last_stage(group) is is_last
    return pipeline.broadcast_from_last_pipeline_stage(
        size, dtype, tensor if is_last else None, group
    )


@pytest.mark.parametrize("length", [0, 1, 300_000])
def test_a_tensor_goes_round_the_stages(group, length):
    sent, received = np.arange(length) + group.rank, np.empty(length, np.int64)
    if pipeline.is_pipeline_first_stage(group):
        pipeline.send_to_next_pipeline_rank(sent, group)
        sent[:] = -1
        pipeline.recv_from_prev_pipeline_rank_(received, group)
    else:
        pipeline.recv_from_prev_pipeline_rank_(received, group)
        pipeline.send_to_next_pipeline_rank(sent, group)
    assert_array_equal(received, np.arange(length) + (group.rank - 1) % group.size)


@pytest.mark.parametrize("dtype", [np.int64, "float32", ml_dtypes.bfloat16, bool])
@pytest.mark.parametrize("size", [(), 5, [0, 2], (np.int64(300), 70)])
def test_all_stages_get_the_last_ones_tensor(group, size, dtype):
    tensor = np.asfortranarray(np.random.default_rng(0).integers(0, 9, size), dtype).reshape(size)
    tensor.flags.writeable = False
    result = from_last(group, size, dtype, tensor)
    assert_array_equal(result, tensor, strict=True)
    assert (result is tensor) == (group.rank == group.size - 1)


@pytest.mark.slow
def test_the_dtype_chooses_the_library(world):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T.requires_grad_()
    assert torch.equal(from_last(world, tensor.shape, torch.bfloat16, tensor), tensor)
    assert torch.equal(from_last(world, [2], torch.int64, np.arange(2)), torch.arange(2))
    assert type(from_last(world, [2], np.int64, torch.arange(2))) is np.ndarray
    with pytest.raises((TypeError, MismatchError), match="has dtype bfloat16"):
        from_last(world, tensor.shape, torch.float16, tensor)


@pytest.mark.parametrize(
    ("tensor", "kind", "words"),
    [
        (None, TypeError, "tensor must not be None"),
        ([[0.0] * 3] * 2, TypeError, "tensor must be an array"),
        (np.zeros((3, 2)), ValueError, r"size is \(2, 3\), but .* shape \(3, 2\)"),
        (np.zeros((2, 3), np.int64), TypeError, "dtype is float64, but .* dtype int64"),
    ],
)
def test_a_bad_source_fails_everywhere_and_spares_the_group(group, tensor, kind, words):
    with pytest.raises(kind if group.rank == group.size - 1 else MismatchError, match=words):
        from_last(group, [2, 3], np.float64, tensor)
    assert from_last(group, 1, int, np.array([7])) == [7]


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("size", "dtype", "kind", "words"),
    [
        ([3, 2], float, MismatchError, r"expected shape \(3, 2\)"),
        ([2, 3], int, MismatchError, "dtype int64"),
        ([2, -3], float, ValueError, "size"),
        (None, float, TypeError, "size"),
        ([2, 3], None, TypeError, "dtype"),
        ([2, 3], "real", TypeError, "dtype"),
    ],
)
def test_a_receivers_mistake_is_its_own(world, size, dtype, kind, words):
    if world.rank == 0:
        with pytest.raises(kind, match=words):
            from_last(world, size, dtype, None)
    else:
        assert from_last(world, [2, 3], float, np.ones((2, 3))).sum() == 6
    assert world.all_reduce(1) == world.size


def test_bad_arguments_are_named(world):
    for not_a_group in ([world], world.comm, 0):
        for call in (pipeline.send_to_next_pipeline_rank, pipeline.recv_from_prev_pipeline_rank_):
            with pytest.raises(TypeError, match=r"one hpccoll\.ProcessGroup"):
                call(np.ones(1), not_a_group)
    with pytest.raises(TypeError, match="recv_buffer"):
        pipeline.recv_from_prev_pipeline_rank_(None, world)
    for check in (pipeline._is_cuda, pipeline._is_cuda_contiguous):
        with pytest.raises(TypeError, match="must be an array"):
            check(None)
        with pytest.raises(ValueError, match="host memory"):
            check(np.ones(1))
