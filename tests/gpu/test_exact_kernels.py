"""The exact kernels on a real GPU, against `Fraction`."""

import ctypes

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from hpccoll_kernels.exact import tally
from kernel_support.exact_checks import FLOATS, INTEGERS, ExactChecks, total_on_gpu

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")


def upload(array):
    """Copy all the memory that a view spans. Return it, and the view's address in it."""
    start, stop = byte_bounds(array)
    content = ctypes.string_at(start, stop - start) if array.size else b""
    block = cupy.asarray(np.frombuffer(content, np.uint8))
    return block, block.data.ptr + array.ctypes.data - start


class TestOnTheGpu(ExactChecks):
    count = 20_001
    sums = (*FLOATS, *INTEGERS)
    dots = (*((dtype, dtype) for dtype in FLOATS), ("uint64", "int64"), ("int8", "float64"))

    def total(self, *arrays):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            copies = [upload(array) for array in arrays]
            words = cupy.zeros(tally.words_for(len(arrays)), cupy.int64)
            addresses = [address for _, address in copies]
            return total_on_gpu(arrays, addresses, words.get, words.data.ptr, stream.ptr)
