"""Tests that need NUMBA_ENABLE_CUDASIM=1. `unit/test_cuda_kernels.py` runs them."""

from hpccoll_kernels.rows import cuda as rows
from kernel_support import cuda_checks, row_checks, simulator

simulator.install()


def run(arena, target):
    memory = arena.fresh_memory()
    cuda_checks.queue_reduction(arena, memory.ctypes.data, target, stream=0)
    return memory


class TestReductions(cuda_checks.ReductionChecks):
    run = staticmethod(run)
    alignment_count = 101
    fan_in_count = 37


class TestRows(row_checks.RowChecks):
    device = row_checks.Host(rows, 0)
    widths = (0, 1, 16, 75)
