"""Tests that need NUMBA_ENABLE_CUDASIM=1. `unit/test_cuda_kernels.py` runs them."""

import pytest

from hpccoll_kernels.cuda.launch import MOST_SOURCES
from kernel_support import cuda_checks, simulator
from kernel_support.cases import ALL_CASES, VARIED_CASES

simulator.install()


def run(arena, target):
    memory = arena.fresh_memory()
    cuda_checks.queue_reduction(arena, memory.ctypes.data, target, stream=0)
    return memory


@pytest.mark.parametrize("case", ALL_CASES, ids=str)
def test_every_alignment(case):
    cuda_checks.check_every_alignment(run, case, count=101)


@pytest.mark.parametrize("case", VARIED_CASES, ids=str)
def test_short_lengths(case):
    cuda_checks.check_short_lengths(run, case)


@pytest.mark.parametrize("source_count", [1, 3, 8, 9, MOST_SOURCES, MOST_SOURCES + 2])
@pytest.mark.parametrize("case", VARIED_CASES, ids=str)
def test_fan_in(case, source_count):
    cuda_checks.check_fan_in(run, case, source_count, count=37)
