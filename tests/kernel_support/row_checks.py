"""The row kernels against NumPy, bit for bit, on the CPU, in the simulator or on a GPU."""

import itertools

import numpy as np
import pytest

from kernel_support import cases
from kernel_support.arena import GUARD_BYTE, SLOT_ALIGNMENT
from kernel_support.cases import FLOAT32, FLOAT64, HALVES

FLOATS = [*HALVES, FLOAT32, FLOAT64]
PAIRS = [
    *((dtype, dtype) for dtype in FLOATS),
    *((half, FLOAT32) for half in HALVES),
    *((FLOAT32, half) for half in HALVES),
]
TERM_COUNTS = [2, 0, 1, 5, 0]
DOT_LANES = 32
MEMORY_BYTES = 2**19


class Memory:
    """One block for all of a call's arrays, with guards between them to show any stray write."""

    def __init__(self, device):
        self._device = device
        self._block = device.allocate(MEMORY_BYTES)
        self._base = device.address_of(self._block)
        self._image = np.full(MEMORY_BYTES, GUARD_BYTE, np.uint8)
        self._used = 0

    def reserve(self, nbytes, shift=0):
        start = self._used + SLOT_ALIGNMENT
        start += -(self._base + start) % SLOT_ALIGNMENT + shift
        self._used = start + nbytes
        return self._base + start

    def place(self, array, shift=0):
        address = self.reserve(array.nbytes, shift)
        self._write(address, array)
        return address

    def place_rows(self, rows, shift):
        """Return a table's address. Every other row is shifted, so that alignments are mixed."""
        addresses = [self.place(row, shift * (index % 2)) for index, row in enumerate(rows)]
        return self.place(np.array(addresses, np.int64))

    def check(self, expected, kernel, target, *arguments):
        after = self._device.run(self._block, self._image, kernel, target, *arguments)
        self._write(target, expected)
        np.testing.assert_array_equal(after, self._image)

    def _write(self, address, array):
        start = address - self._base
        self._image[start : start + array.nbytes] = array.ravel().view(np.uint8)


class Host:
    """Runs the functions of `module` on host memory, passing them `last_arguments` too."""

    def __init__(self, module, *last_arguments):
        self._module = module
        self._last_arguments = last_arguments

    def allocate(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def address_of(self, block):
        return block.ctypes.data

    def run(self, block, image, kernel, *arguments):
        block[:] = image
        getattr(self._module, kernel)(*arguments, *self._last_arguments)
        return block


def accumulator_of(dtype):
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def with_plain_nans(array):
    array[np.isnan(array)] = np.nan
    return array


@np.errstate(all="ignore")
def expected_sums(rows, starts, weights, target_dtype):
    terms = rows.astype(accumulator_of(rows.dtype))
    if weights is not None:
        terms *= weights[:, None]
    sums = np.zeros((len(starts) - 1, rows.shape[1]), terms.dtype)
    for index, (first, stop) in enumerate(itertools.pairwise(starts)):
        if first < stop:
            sums[index] = np.add.accumulate(terms[first:stop])[-1]
    return with_plain_nans(sums.astype(target_dtype))


@np.errstate(all="ignore")
def expected_dots(left, right):
    products = left.astype(accumulator_of(left.dtype)) * right.astype(accumulator_of(left.dtype))
    count, width = products.shape
    tail = width - width % DOT_LANES
    sums = np.zeros((count, DOT_LANES), products.dtype)
    for start in range(0, tail, DOT_LANES):
        sums += products[:, start : start + DOT_LANES]
    while sums.shape[1] > 1:
        sums = np.add(*np.hsplit(sums, 2))
    for column in range(tail, width):
        sums[:, 0] += products[:, column]
    return with_plain_nans(sums)


def random_rows(values, dtype, count, width, rng):
    return values(dtype, count * width, rng).reshape(count, width)


class RowChecks:
    """A subclass names the `device` to test, and the `widths` of row that it has time for."""

    @pytest.mark.parametrize("shift", [0, 1, 2, 4, 8])
    def test_gather(self, shift):
        rng = np.random.default_rng(shift)
        for row_bytes in (*self.widths, *(4 * width for width in self.widths)):
            rows = rng.integers(256, size=(5, row_bytes), dtype=np.uint8)
            memory = Memory(self.device)
            sources, target = memory.place_rows(rows, shift), memory.reserve(rows.nbytes, shift)
            memory.check(rows, "gather", target, sources, len(rows), row_bytes)

    @pytest.mark.parametrize("is_weighted", [True, False], ids=["weighted", "plain"])
    @pytest.mark.parametrize(("source", "target"), PAIRS, ids=str)
    def test_weighted_sum(self, source, target, is_weighted):
        rng = np.random.default_rng(0)
        starts = np.cumsum([1, *TERM_COUNTS])  # the first term need not be the table's first
        layouts = [
            (cases.ordinary_values, 0, 0),
            (cases.awkward_values, 0, 0),
            (cases.awkward_values, source.itemsize, 0),
            (cases.ordinary_values, 0, target.itemsize),
        ]
        for width, (values, source_shift, target_shift) in itertools.product(self.widths, layouts):
            rows = random_rows(values, source, starts[-1], width, rng)
            weights = values(accumulator_of(source), len(rows), rng) if is_weighted else None
            expected = expected_sums(rows, starts, weights, target)
            memory = Memory(self.device)
            memory.check(
                expected,
                "weighted_sum",
                memory.reserve(expected.nbytes, target_shift),
                target,
                memory.place(starts),
                memory.place_rows(rows, source_shift),
                memory.place(weights, weights.itemsize) if is_weighted else 0,
                source,
                len(expected),
                width,
            )

    @pytest.mark.parametrize("values", [cases.ordinary_values, cases.awkward_values])
    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    def test_dots(self, dtype, values):
        rng = np.random.default_rng(0)
        for width in self.widths:
            left, right = (random_rows(values, dtype, 3, width, rng) for _ in range(2))
            expected = expected_dots(left, right)
            memory = Memory(self.device)
            tables = memory.place_rows(left, dtype.itemsize), memory.place_rows(right, 0)
            target = memory.reserve(expected.nbytes, expected.itemsize)
            memory.check(expected, "dots", target, *tables, dtype, len(expected), width)

    def test_no_rows_touches_no_table(self):
        memory, nothing = Memory(self.device), np.empty(0, FLOAT32)
        target = memory.reserve(0)
        memory.check(nothing, "gather", target, 0, 0, 64)
        memory.check(nothing, "weighted_sum", target, FLOAT32, 0, 0, 0, FLOAT32, 0, 64)
        memory.check(nothing, "dots", target, 0, 0, FLOAT32, 0, 64)

    def test_unsuitable_types_are_refused(self):
        memory, integer = Memory(self.device), np.dtype(np.int32)
        with pytest.raises(TypeError, match="rows of int32"):
            memory.check(None, "dots", 0, 0, 0, integer, 0, 1)
        with pytest.raises(TypeError, match="rows of int32"):
            memory.check(None, "weighted_sum", 0, integer, 0, 0, 0, integer, 0, 1)
        with pytest.raises(TypeError, match="float64 into float32"):
            memory.check(None, "weighted_sum", 0, FLOAT32, 0, 0, 0, FLOAT64, 0, 1)
