"""The CPU kernels against NumPy, bit for bit."""

import functools
import os
import platform
import re
import subprocess
import sys

import numpy as np
import pytest

from hpccoll_kernels import cpu, native
from hpccoll_kernels.cpu import kernel
from hpccoll_kernels.reduction import Reduction
from kernel_support import cases
from kernel_support.arena import DIVISOR, Arena
from kernel_support.cases import ALL_CASES, BFLOAT16, BOOL, FLOAT16, FLOAT32, Case
from kernel_support.isolation import run_isolated
from kernel_support.reference import UFUNCS, expected_result

SPARE = -1
# Long enough for wide packs, then narrow packs, then single elements, whatever the dtype.
COUNT = 1023


def check(arena, targets=(SPARE,)):
    expected = expected_result(arena.case, arena.sources, DIVISOR)
    np.testing.assert_array_equal(arena.after_cpu_kernel(targets), arena.holding(expected, targets))


def awkward_sources(case, source_count, count):
    rng = np.random.default_rng([source_count, count])
    return [cases.awkward_values(case.source, count, rng) for _ in range(source_count)]


@pytest.mark.parametrize("case", ALL_CASES, ids=str)
class TestEveryCase:
    def test_any_number_of_sources_and_targets(self, case):
        for source_count, target_count in [(1, 1), (2, 1), (2, 2), (3, 5), (17, 1)]:
            arena = Arena(case, awkward_sources(case, source_count, COUNT), target_count)
            check(arena, targets=range(-target_count, 0))

    def test_odd_lengths_at_the_least_alignment(self, case):
        shifts = [case.source.alignment, 3 * case.source.alignment, case.target.alignment]
        for count in (0, 1, 2, 3, 7, 31, 32, 33, 255, 256, 257):
            check(Arena(case, awkward_sources(case, 2, count), shifts=shifts))


@pytest.mark.parametrize("case", [c for c in ALL_CASES if c.source == c.target], ids=str)
def test_in_place(case):
    arena = Arena(case, awkward_sources(case, 3, COUNT))
    for targets in ([0], [1], [2], [0, 1, 2, SPARE]):
        check(arena, targets)


@pytest.mark.parametrize("half", cases.HALVES, ids=str)
def test_every_half_widens_exactly(half):
    check(Arena(Case("sum", half, FLOAT32), [cases.every_half(half)]))


@pytest.mark.parametrize("half", cases.HALVES, ids=str)
def test_rounding_to_half_is_to_nearest_even(half):
    arbitrary = cases.awkward_values(FLOAT32, 100_000, np.random.default_rng(0))
    for values in (cases.rounding_boundaries(half), arbitrary):
        check(Arena(Case("sum", FLOAT32, half), [values]))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 may lack the instructions")
def test_float16_on_a_processor_without_instructions_for_it():
    baseline = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    run_isolated(__file__, "-k", "compiled_here", timeout=120, **baseline)


@pytest.mark.skipif("NUMBA_CPU_NAME" not in os.environ, reason="the test above runs it")
def test_float16_compiled_here(monkeypatch):
    """The compile server would ignore the processor that Numba has been given."""
    build = functools.cache(lambda *case: kernel.build(Reduction.of(*case)))
    monkeypatch.setattr(cpu, "reduction_kernel", lambda *case: build(*case).address)
    test_every_half_widens_exactly(FLOAT16)
    test_rounding_to_half_is_to_nearest_even(FLOAT16)
    assert "x half>" not in build("sum", FLOAT16, FLOAT32).inspect_llvm()


@pytest.mark.parametrize(
    ("op", "dtype", "operands", "answer"),
    [
        ("sum", BFLOAT16, [256, 1, 1, 1, 1], 260),
        ("sum", FLOAT16, [60000, 60000, -60000], 60000),
        ("sum", FLOAT32, [1e8, 1, -1e8], 0),
        ("sum", BOOL, [True, True], True),
        ("sum", np.int16, [16384, 16384], -32768),
        ("min", np.uint64, [0, 2**64 - 1], 0),
        ("min", FLOAT32, [np.nan, 2], np.nan),
        ("min", FLOAT32, [2, np.nan], np.nan),
        ("max", FLOAT32, [-np.nan, 2], np.nan),
        ("max", FLOAT32, [2, -np.nan], np.nan),
        ("min", FLOAT32, [0.0, -0.0], -0.0),
        ("min", FLOAT32, [-0.0, 0.0], -0.0),
        ("max", FLOAT32, [0.0, -0.0], 0.0),
        ("max", FLOAT32, [-0.0, 0.0], 0.0),
        ("land", np.complex64, [2j], 1),
    ],
)
def test_known_answers_at_every_position(op, dtype, operands, answer):
    case = Case(op, np.dtype(dtype), np.dtype(dtype))
    for count in range(1, 101):
        arena = Arena(case, [np.full(count, operand, dtype) for operand in operands])
        expected = arena.holding(np.full(count, answer, dtype), [SPARE])
        np.testing.assert_array_equal(arena.after_cpu_kernel([SPARE]), expected)


def test_everything_else_is_a_type_error():
    unsupported = [np.dtype(code) for code in (">f4", "O", "U1", "m8[s]", "V2")]
    dtypes = {case.source for case in ALL_CASES}.union(unsupported)
    requests = {
        Case(op, source, target)
        for op in [*UFUNCS, "median"]
        for source in dtypes
        for target in dtypes
    }
    for case in requests.difference(ALL_CASES):
        with pytest.raises(TypeError):
            cpu.reduction_kernel(*case)


def test_requests_with_the_same_bits_share_a_kernel():
    def address(op, dtype):
        return cpu.reduction_kernel(op, np.dtype(dtype), np.dtype(dtype))

    assert address("sum", np.int32) == address("sum", np.uint32)
    assert address("sum", bool) == address("max", bool)
    assert address("min", np.int32) != address("min", np.uint32)


@pytest.mark.parametrize(
    ("case", "instruction"),
    [
        (Case("sum", FLOAT32, FLOAT32), r"fadd <64 x float>"),
        (Case("mean", FLOAT16, FLOAT16), r"fdiv <64 x float>"),
        (Case("prod", cases.COMPLEX64, cases.COMPLEX64), r"fmul <\d\d x float>"),
    ],
    ids=str,
)
def test_arithmetic_is_on_whole_vectors(case, instruction):
    code = str(native.optimised_module(kernel.build(Reduction.of(*case))))
    assert re.search(instruction, code)
    assert not re.search(r"fmuladd|llvm\.fma| (fast|contract) ", code)


def test_a_warm_cache_needs_no_numba():
    cpu.reduction_kernel("sum", FLOAT32, FLOAT32)
    program = """
import sys, numpy
from hpccoll_kernels import cpu, cuda
cpu.reduction_kernel("sum", numpy.dtype("float32"), numpy.dtype("float32"))
print("numba" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert output.strip() == "False"
