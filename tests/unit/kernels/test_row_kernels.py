"""The CPU's row kernels. `test_cuda_kernels.py` runs the same checks on the CUDA ones."""

import re
import subprocess
import sys

import pytest

from hpccoll_kernels import native
from hpccoll_kernels.rows import arithmetic, cpu, cpu_kernels
from kernel_support.cases import FLOAT32
from kernel_support.row_checks import Host, RowChecks


class TestOnTheCpu(RowChecks):
    device = Host(cpu)
    widths = (0, 1, 7, 8, 33, 64, 107, 1024, 1067)


@pytest.mark.parametrize(
    ("build", "reduction", "instruction"),
    [
        (cpu_kernels.gather, arithmetic.for_copying(), "store <256 x i8>"),
        (cpu_kernels.weighted_sum, arithmetic.for_summing(FLOAT32, FLOAT32), "fmul <64 x float>"),
        (cpu_kernels.dots, arithmetic.for_dots(FLOAT32), "fmul <32 x float>"),
    ],
    ids=["gather", "weighted_sum", "dots"],
)
def test_work_is_on_whole_vectors(build, reduction, instruction):
    code = str(native.optimised_module(build(reduction)))
    assert instruction in code
    assert not re.search(r"memcpy|memmove|fmuladd|llvm\.fma| (fast|contract) ", code)


def test_a_warm_cache_needs_no_numba():
    cpu.gather(0, 0, 0, 0)
    program = """
import sys
from hpccoll_kernels.rows import cpu, cuda
cpu.gather(0, 0, 0, 0)
print("numba" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert output.strip() == "False"
