"""Comparisons of the CUDA kernels with the CPU's, for the simulator and for real GPUs.

`run(arena, target)` returns the arena's memory after a CUDA reduction into that operand.
"""

import numpy as np
import pytest

from hpccoll_kernels import cuda
from hpccoll_kernels.cuda.launch import MOST_SOURCES
from kernel_support.arena import DIVISOR, Arena
from kernel_support.cases import ALL_CASES, VARIED_CASES, awkward_values, ordinary_values

SPARE = -1


def queue_reduction(arena, base, target, stream):
    [address] = arena.addresses(base, [target])
    cuda.reduce(*arena.case, arena.source_addresses(base), address, arena.count, DIVISOR, stream)


def check_matches_cpu(run, arena, target=SPARE):
    np.testing.assert_array_equal(run(arena, target), arena.after_cpu_kernel([target]))


class ReductionChecks:
    """A subclass gives `run`, and the lengths `alignment_count` and `fan_in_count`."""

    @pytest.mark.parametrize("case", ALL_CASES, ids=str)
    def test_every_alignment(self, case):
        count, source_count = self.alignment_count, 2
        rng = np.random.default_rng(0)
        sources = [awkward_values(case.source, count, rng) for _ in range(source_count)]
        aligned = [0] * source_count
        with_head = [case.source.itemsize] * source_count
        least_aligned = [case.source.alignment] * source_count
        for shifts in (
            [*aligned, 0],
            [*with_head, case.target.itemsize],
            [*least_aligned, case.target.alignment],
            [*least_aligned, 0],
        ):
            check_matches_cpu(self.run, Arena(case, sources, shifts=shifts))
        if case.source == case.target:
            check_matches_cpu(self.run, Arena(case, sources, 0, with_head), target=source_count - 1)

    @pytest.mark.parametrize("case", VARIED_CASES, ids=str)
    def test_short_lengths(self, case):
        rng = np.random.default_rng(0)
        shifts = [case.source.itemsize, case.source.itemsize, case.target.itemsize]
        for count in range(35):
            sources = [awkward_values(case.source, count, rng) for _ in range(2)]
            check_matches_cpu(self.run, Arena(case, sources, shifts=shifts))

    @pytest.mark.parametrize("source_count", [1, 3, 8, 9, MOST_SOURCES, MOST_SOURCES + 2])
    @pytest.mark.parametrize("case", VARIED_CASES, ids=str)
    def test_fan_in(self, case, source_count):
        rng = np.random.default_rng(0)
        sources = [
            ordinary_values(case.source, self.fan_in_count, rng) for _ in range(source_count)
        ]
        # Writing over the last source shows up any partial result that is stored too early.
        target = source_count - 1 if case.source == case.target else SPARE
        check_matches_cpu(self.run, Arena(case, sources), target)
