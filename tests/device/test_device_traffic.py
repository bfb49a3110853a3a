"""Dispatch and combine on device arrays."""

import numpy as np
import pytest

from device_support.backends import IS_SIMULATED
from support.traffic import Scene, check_round_trip

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize(
    ("layout", "dtype", "order"), [("hybrid", np.float32, "C"), ("last_rank", np.float16, "F")]
)
def test_cupy_arrays(gpu, group, layout, dtype, order):
    scene = Scene(group.size, layout, 1, 1.0, dtype, most_tokens=4)

    def put(array):
        return gpu.cupy.asarray(np.asarray(array, order=order))

    check_round_trip(group, scene, put, get=lambda array: array.get())


@pytest.mark.skipif(IS_SIMULATED, reason="torch cannot use the stand-in")
def test_tensors(group):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    scene = Scene(group.size, "hybrid", 1, 1.0)

    def put(array):
        return torch.tensor(array, device="cuda")

    check_round_trip(group, scene, put, get=lambda tensor: tensor.numpy(force=True))
