"""Megatron-Core's helpers after `init(device="cuda")`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hpccoll import pipeline

pytestmark = pytest.mark.mpi

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("starts_on_device", [True, False])
def test_broadcasts_give_device_arrays(gpu, group, starts_on_device):
    tensor = gpu.put(VALUES) if starts_on_device else VALUES
    result = pipeline.broadcast_from_last_pipeline_stage([2, 3], np.float32, tensor, group)
    assert_array_equal(gpu.get(result), VALUES, strict=True)


def test_lists_give_device_arrays(gpu):
    assert gpu.get(pipeline.broadcast_int_list(2, [4, 5])).tolist() == [4, 5]


def test_the_checks_tell_contiguous_arrays_apart(gpu):
    array = gpu.put(VALUES)
    pipeline._is_cuda_contiguous(array)
    pipeline._is_cuda(array.transpose())
    with pytest.raises(ValueError, match="not contiguous"):
        pipeline._is_cuda_contiguous(array.transpose())
