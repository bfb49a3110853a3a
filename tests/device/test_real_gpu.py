"""What only a real GPU can show: the array libraries, and messages of real size."""

import numpy as np
import pytest

from device_support.backends import IS_SIMULATED, SLOW_KERNEL_CYCLES
from hpccoll.schedules.registry import names

pytestmark = [pytest.mark.mpi, pytest.mark.skipif(IS_SIMULATED, reason="needs a real GPU")]


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array):
        self.__cuda_array_interface__ = array.__cuda_array_interface__


@pytest.mark.parametrize("algorithm", names("all_reduce"))
def test_many_full_segments(gpu, group, algorithm):
    base = (np.arange(20_000_003) % 1021).astype(np.float32)
    x = gpu.put(base + group.rank)
    group.all_reduce(x, algorithm=algorithm)
    assert np.array_equal(gpu.get(x), base * group.size + sum(range(group.size)))


@pytest.mark.parametrize("wrapper", [OnlyDlpack, OnlyInterface])
def test_foreign_arrays(gpu, group, wrapper):
    x = gpu.put(np.arange(10, dtype=np.int32))
    group.all_reduce(wrapper(x[::2]))
    expected = np.arange(10)
    expected[::2] *= group.size
    np.testing.assert_array_equal(gpu.get(x), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64"])
def test_torch_tensors(group, dtype):
    torch = pytest.importorskip("torch")
    base = torch.arange(12, device="cuda").reshape(3, 4).to(getattr(torch, dtype))
    x = torch.nn.Parameter(base.clone(), requires_grad=base.is_floating_point())
    assert group.all_reduce(x) is x
    group.all_reduce(x.T, "max")
    assert torch.equal(x, base * group.size)


def test_a_new_tensor_is_on_the_gpu(group):
    torch = pytest.importorskip("torch")
    joined = group.all_gather(torch.full((1, 2), group.rank, dtype=torch.bfloat16, device="cuda"))
    assert (joined.is_cuda, joined.dtype) == (True, torch.bfloat16)
    assert joined.tolist() == [[rank, rank] for rank in range(group.size)]


def test_torchs_current_stream_comes_first(group):
    torch = pytest.importorskip("torch")
    x = group.all_reduce(torch.zeros(100, device="cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        x.fill_(1)
        group.all_reduce(x)
    assert x.tolist() == [group.size] * 100
