"""Tests that need NUMBA_ENABLE_CUDASIM=1. `unit/kernels/test_cuda_kernels.py` runs them."""

import numpy as np

from hpccoll_kernels.exact import tally
from hpccoll_kernels.rows import cuda as rows
from kernel_support import cuda_checks, exact_checks, row_checks, simulator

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


class TestExact(exact_checks.ExactChecks):
    count = 21
    sums = (*exact_checks.FLOATS, *exact_checks.INTEGERS)
    dots = (("float64", "float64"), ("float16", "bfloat16"), ("uint64", "int64"), ("?", "f4"))

    def total(self, *arrays):
        words = np.zeros(tally.words_for(len(arrays)), np.int64)
        addresses = [array.ctypes.data for array in arrays]
        return exact_checks.total_on_gpu(arrays, addresses, words.copy, words.ctypes.data)
