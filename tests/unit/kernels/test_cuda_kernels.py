"""The CUDA kernels as far as they can be tested without a GPU."""

from importlib.util import find_spec

import numpy as np
import pytest

from hpccoll_kernels import cuda
from hpccoll_kernels.cuda.launch import MOST_SOURCES
from hpccoll_kernels.cuda.packs import Packing
from hpccoll_kernels.reduction import Reduction
from kernel_support.cases import COMPLEX128, FLOAT16, FLOAT32
from kernel_support.isolation import run_isolated

needs_numba_cuda = pytest.mark.skipif(
    find_spec("numba_cuda") is None, reason="numba-cuda is not installed"
)
COMPILATION = "kernel_support/isolated_compilation.py"


@needs_numba_cuda
@pytest.mark.slow
def test_simulated_kernels_give_the_cpu_kernels_bits():
    run_isolated("kernel_support/isolated_simulation.py", timeout=300, NUMBA_ENABLE_CUDASIM="1")


@needs_numba_cuda
@pytest.mark.slow
def test_a_sample_of_kernels_compiles_and_assembles():
    run_isolated(COMPILATION, "-k", "not exhaustively", timeout=300, NUMBA_ENABLE_CUDASIM="0")


@needs_numba_cuda
@pytest.mark.slow
def test_every_kernel_compiles_and_assembles():
    run_isolated(COMPILATION, "-k", "exhaustively", timeout=1800, NUMBA_ENABLE_CUDASIM="0")


@needs_numba_cuda
@pytest.mark.slow
def test_launches_reach_the_driver():
    run_isolated("kernel_support/isolated_launching.py", timeout=120, NUMBA_ENABLE_CUDASIM="0")


@pytest.mark.parametrize(
    ("source", "target", "source_addresses", "target_address", "count", "body"),
    [
        (FLOAT32, FLOAT32, [0, 64], 128, 10, (0, 8)),
        (FLOAT32, FLOAT32, [4, 68], 132, 12, (3, 11)),
        (FLOAT32, FLOAT32, [4, 68], 132, 6, (0, 0)),
        (FLOAT32, FLOAT32, [4, 68], 132, 2, (0, 0)),
        (FLOAT32, FLOAT32, [0, 68], 128, 12, (0, 0)),
        (FLOAT32, FLOAT32, [0, 64], 132, 12, (0, 0)),
        (FLOAT16, FLOAT32, [2], 132, 30, (7, 23)),
        (FLOAT16, FLOAT32, [8], 128, 30, (4, 28)),
        (FLOAT32, FLOAT16, [0], 136, 30, (4, 28)),
        (COMPLEX128, COMPLEX128, [8], 136, 4, (0, 0)),
    ],
)
def test_packs_cover_all_that_can_be_aligned(
    source, target, source_addresses, target_address, count, body
):
    packing = Packing(Reduction.of("sum", source, target))
    assert packing.body(source_addresses, target_address, count) == body


@pytest.mark.parametrize("source_count", [2, MOST_SOURCES + 1])
def test_an_unsuitable_op_is_refused_before_the_gpu_is_touched(source_count):
    dtype = np.dtype(np.int32)
    with pytest.raises(TypeError, match="'mean' is not defined for int32"):
        cuda.reduce("mean", dtype, dtype, [0] * source_count, 0, 1, 1, 0)


def test_no_sources_is_refused():
    with pytest.raises(ValueError, match="at least one source"):
        cuda.reduce("sum", FLOAT32, FLOAT32, [], 0, 1, 1, 0)
