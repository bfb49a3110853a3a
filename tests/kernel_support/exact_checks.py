"""Hostile terms for exact sums, their totals by `Fraction`, and checks for any exact kernel."""

import math
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from hpccoll_kernels.exact import cuda, tally, walk
from hpccoll_kernels.exact.tally import format_of

FLOATS = [np.dtype(name) for name in ("float16", ml_dtypes.bfloat16, "float32", "float64")]
INTEGERS = [np.dtype(code) for code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]]
LARGEST, TINY, INF, NAN = sys.float_info.max, math.ulp(0.0), math.inf, math.nan
HALF_ULP = math.ulp(1.0) / 2
OVERFLOW = Fraction(LARGEST) + Fraction(math.ulp(LARGEST)) / 2

SUMS = {
    "cancellation": ([1e308, 1.0, TINY, -1e308, -1.0], TINY),
    "subnormals": ([TINY, 3 * TINY, sys.float_info.min, -5 * TINY], sys.float_info.min - TINY),
    "tie, down to even": ([1.0, HALF_ULP], 1.0),
    "tie, up to even": ([1.0, HALF_ULP, HALF_ULP, HALF_ULP], 1 + 4 * HALF_ULP),
    "just over a tie": ([-1.0, -HALF_ULP, -TINY], -1 - 2 * HALF_ULP),
    "just under a tie": ([1.0, 3 * HALF_ULP, -TINY], 1 + 2 * HALF_ULP),
    "overflow on the way": ([LARGEST] * 5 + [-LARGEST] * 4, LARGEST),
    "overflow by a tie": ([-LARGEST, -math.ulp(LARGEST) / 2], -INF),
    "nearly overflow": ([LARGEST, math.ulp(LARGEST) / 2, -TINY], LARGEST),
    "infinity": ([-LARGEST, -LARGEST, INF], INF),
    "opposite infinities": ([INF, 1.0, -INF], NAN),
    "nan": ([-INF, NAN], NAN),
    "negative zeros": ([-0.0, -0.0], 0.0),
    "nothing": ([], 0.0),
}
DOTS = {
    "unrounded": ([1 + 2**-52, -1.0], [1 - 2**-52, 1.0], -(2.0**-104)),
    "huge products": ([LARGEST, 3.0, LARGEST], [LARGEST, 0.5, -LARGEST], 1.5),
    "tiny products": ([TINY] * 4, [0.25] * 4, TINY),
    "tiniest product breaks a tie": ([TINY, TINY], [0.5, TINY], TINY),
    "underflow keeps its sign": ([TINY], [-TINY], -0.0),
    "overflow": ([1e200], [-1e200], -INF),
    "infinity times zero": ([INF, 1.0], [0.0, 1.0], NAN),
    "infinity's sign": ([-TINY, -INF], [INF, 2.0], -INF),
    "opposite infinities": ([INF, INF], [1.0, -1.0], NAN),
    "nan times zero": ([0.0], [NAN], NAN),
}


def reference(*arrays):
    """Return the rounded total of finite arrays' elements, or of their products."""
    columns = [(a if a.dtype.kind in "biu" else a.astype(float)).ravel().tolist() for a in arrays]
    total = sum(math.prod(map(Fraction, row)) for row in zip(*columns, strict=True))
    if abs(total) >= OVERFLOW:
        return INF if total > 0 else -INF
    return float(total)


def assert_same(result, expected):
    assert type(result) is float
    assert result.hex() == expected.hex()


def any_finite(rng, dtype, count):
    """Return random bit patterns, which reach every exponent and every extreme integer."""
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    values = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        values[~np.isfinite(values)] = 0
    return values


def cancelling(rng, dtypes, count):
    """Return arrays whose terms all cancel but a few small ones, so that any lost bit shows."""
    x, *others = (any_finite(rng, dtype, count) for dtype in dtypes)
    order = rng.permutation(2 * count + 3)
    small = [rng.standard_normal(3).astype(array.dtype) for array in (x, *others)]
    mirrored = [-x, *others]
    return [
        np.concatenate(parts)[order] for parts in zip((x, *others), mirrored, small, strict=True)
    ]


LAYOUTS = {
    "interior": lambda a: a[1:-1, 1:-1, 1:-1],
    "every axis strided": lambda a: a[::2, ::2, ::2, ::2],
    "reversed": lambda a: a[::-1, :, ::-2],
    "transposed": lambda a: a.transpose(2, 0, 3, 1),
    "short rows": lambda a: a[..., :2],
    "repeated": lambda a: np.broadcast_to(a[0, 0], (3, *a.shape[2:])),
    "one element": lambda a: a[1, 2, 3, 1, ...],
    "empty": lambda a: a[:, :0],
}


def total_on_gpu(arrays, addresses, words, words_address, stream=0):
    """Run the CUDA kernel on copies at `addresses`. `words()` reads the tally, at first zeros."""
    formats = tuple(format_of(array.dtype) for array in arrays)
    route = walk.plan(arrays[0].shape, arrays[0].strides, arrays[-1].strides)
    for corner in route.corners(addresses[0], addresses[-1]):
        cuda.add_box(formats, route.box, words_address, *corner, stream)
    result = words()
    tally.carry(result)
    return tally.rounded(result, len(arrays))


class ExactChecks:
    """A subclass gives `total(*arrays)`, how many terms to try, and on which dtypes."""

    count = 0
    sums = ()
    dots = ()

    @pytest.mark.parametrize("name", SUMS)
    def test_hard_sums(self, name):
        values, expected = SUMS[name]
        assert_same(self.total(np.array(values)), expected)

    @pytest.mark.parametrize("name", DOTS)
    def test_hard_dots(self, name):
        x, y, expected = DOTS[name]
        assert_same(self.total(np.array(x), np.array(y)), expected)

    def test_random_bits(self):
        rng = np.random.default_rng(8)
        for names in (*([name] for name in self.sums), *self.dots):
            dtypes = [np.dtype(name) for name in names]
            native = [dtype.newbyteorder("=") for dtype in dtypes]
            trials = [[any_finite(rng, d, n) for d in native] for n in (1, 1, 2, 3, self.count)]
            if all(dtype in FLOATS for dtype in native):
                trials.append(cancelling(rng, native, self.count))
            for arrays in trials:
                stored = map(np.ndarray.astype, arrays, dtypes)
                assert_same(self.total(*stored), reference(*arrays))

    def test_integers_beyond_a_double(self):
        assert_same(self.total(np.array([2**63 - 1, -(2**63), 2**53 + 1, -(2**53) + 3])), 3.0)
        x = np.array([2**64 - 1, 2**64 - 2, 2**64 - 4], np.uint64)
        assert_same(self.total(x, np.array([2**63 - 1, -(2**63), 1])), float(2**63 - 3))
        assert_same(self.total(x[:1], np.array([-INF])), -INF)

    @pytest.mark.parametrize("name", LAYOUTS)
    def test_layouts(self, name):
        rng = np.random.default_rng(9)
        x = LAYOUTS[name](rng.standard_normal((5, 4, 7, 3)))
        y = rng.standard_normal(x.shape[::-1]).T
        assert_same(self.total(x), reference(x))
        assert_same(self.total(x, y), reference(x, y))
