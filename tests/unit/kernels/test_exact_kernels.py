"""The CPU's exact kernels. `test_cuda_kernels.py` runs the same checks on the CUDA ones."""

from fractions import Fraction

import numpy as np
import pytest

from hpccoll_kernels.exact import cpu, tally, walk
from hpccoll_kernels.exact.tally import format_of
from kernel_support.exact_checks import FLOATS, INTEGERS, LARGEST, ExactChecks, assert_same

ALL_ONES = 2 - 2.0**-52  # the mantissa that fills a bin soonest


def filled(*arrays):
    x, y = arrays[0], arrays[-1]
    formats = tuple(format_of(array.dtype) for array in arrays)
    terms = cpu.Terms(formats, walk.plan(x.shape, x.strides, y.strides))
    accumulator = cpu.Accumulator(len(arrays))
    accumulator.add(terms, x.ctypes.data, y.ctypes.data)
    return accumulator.tally


def total(*arrays):
    return tally.rounded(filled(*arrays), len(arrays))


class TestOnTheCpu(ExactChecks):
    total = staticmethod(total)
    count = 1001
    sums = ("float64", "int64")
    dots = (("float64", "float64"), ("uint64", "int64"))


@pytest.mark.slow
class TestEveryDtype:
    total = staticmethod(total)
    count = 301
    sums = (*FLOATS, *INTEGERS, ">f8", ">i2")
    dots = (("f2", ">f4"), ("bfloat16", "i1"), ("i4", "u4"), ("?", "f8"), ("f4", "i8"))
    test_random_bits = ExactChecks.test_random_bits


@pytest.mark.parametrize("shape", [(100_003,), (9, 8191), (7001, 9)])
def test_bins_do_not_overflow(shape):
    def repeated(value):
        return np.full((*shape[:-1], shape[-1] + 1), value)[..., :-1]

    x = repeated(-ALL_ONES)
    assert_same(total(x), float(x.size * Fraction(-ALL_ONES)))
    for shift in range(8):
        y = repeated(ALL_ONES * 2**shift)
        assert_same(total(x, y), float(-x.size * Fraction(ALL_ONES) ** 2 * 2**shift))


@pytest.mark.parametrize("factors", [1, 2])
def test_tallies_of_the_most_ranks_add_up(factors):
    ranks = 2**31 - 1
    others = [np.array([LARGEST, 1.0])] * (factors - 1)
    up = filled(np.array([LARGEST, -3.0]), *others)
    down = filled(np.array([-LARGEST, 0.0]), *others)
    words = up * (ranks // 2) + down * (ranks // 2)
    assert_same(tally.rounded(words, factors), -3.0 * (ranks // 2))


def test_unaligned_elements():
    x = np.zeros(8 * 5 + 1, np.uint8)[1:].view(np.float64)
    x[:] = range(5)
    assert (total(x), total(x, x)) == (10.0, 30.0)
