"""Comparisons of the CUDA kernels with the CPU's, for the simulator and for real GPUs.

`run(arena, target)` returns the arena's memory after a CUDA reduction into that operand.
"""

import numpy as np

from hpccoll_kernels import cuda
from kernel_support.arena import DIVISOR, Arena
from kernel_support.cases import awkward_values, ordinary_values

SPARE = -1


def queue_reduction(arena, base, target, stream):
    [address] = arena.addresses(base, [target])
    cuda.reduce(*arena.case, arena.source_addresses(base), address, arena.count, DIVISOR, stream)


def check_matches_cpu(run, arena, target=SPARE):
    np.testing.assert_array_equal(run(arena, target), arena.after_cpu_kernel([target]))


def check_every_alignment(run, case, count, source_count=2):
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
        check_matches_cpu(run, Arena(case, sources, shifts=shifts))
    if case.source == case.target:
        check_matches_cpu(run, Arena(case, sources, 0, with_head), target=source_count - 1)


def check_short_lengths(run, case):
    rng = np.random.default_rng(0)
    shifts = [case.source.itemsize, case.source.itemsize, case.target.itemsize]
    for count in range(35):
        sources = [awkward_values(case.source, count, rng) for _ in range(2)]
        check_matches_cpu(run, Arena(case, sources, shifts=shifts))


def check_fan_in(run, case, source_count, count):
    rng = np.random.default_rng(0)
    sources = [ordinary_values(case.source, count, rng) for _ in range(source_count)]
    # Writing over the last source shows up any partial result that is stored too early.
    target = source_count - 1 if case.source == case.target else SPARE
    check_matches_cpu(run, Arena(case, sources), target)
