"""The CUDA kernels on a real GPU, against the CPU kernels."""

import numpy as np
import pytest

from hpccoll_kernels import cuda
from kernel_support import cases, cuda_checks
from kernel_support.arena import Arena
from kernel_support.cases import FLOAT32, Case

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")


def run(arena, target):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        memory = cupy.asarray(arena.fresh_memory())
        cuda_checks.queue_reduction(arena, memory.data.ptr, target, stream.ptr)
        return memory.get()


class TestReductions(cuda_checks.ReductionChecks):
    run = staticmethod(run)
    alignment_count = 10_007
    fan_in_count = 1031


@pytest.mark.parametrize("half", cases.HALVES, ids=str)
def test_half_conversions(half):
    widening = Arena(Case("sum", half, FLOAT32), [cases.every_half(half)])
    rounding = Arena(Case("sum", FLOAT32, half), [cases.rounding_boundaries(half)])
    cuda_checks.check_matches_cpu(run, widening)
    cuda_checks.check_matches_cpu(run, rounding)


def test_work_is_queued_on_the_given_stream():
    """Work that a stream captures does not run until its graph is launched."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.ones(1000, np.float32)

        def double():
            cuda.reduce(
                "sum", x.dtype, x.dtype, [x.data.ptr] * 2, x.data.ptr, x.size, 1, stream.ptr
            )

        double()  # loads the kernel, which is not allowed during a capture
        stream.begin_capture()
        double()
        graph = stream.end_capture()
        assert set(x.get()) == {2}
        graph.launch(stream)
        assert set(x.get()) == {4}


def test_indices_beyond_32_bits_on_the_default_stream():
    x = cupy.full(2**32 + 21, 3, np.uint8)
    cuda.reduce("sum", x.dtype, x.dtype, [x.data.ptr] * 2, x.data.ptr, x.size - 1, 1, 0)
    for part in (x[:64], x[2**31 :][:64], x[-64:-1]):
        assert set(part.get()) == {6}
    assert x[-1].get() == 3
