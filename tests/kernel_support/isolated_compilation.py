"""Tests that need Numba's real CUDA target but no GPU. `test_cuda_kernels.py` runs them."""

import re
import subprocess

import numba
import numpy as np
import pytest
from cuda.pathfinder import find_nvidia_binary_utility
from numba.cuda.cudadrv import nvrtc

from hpccoll_kernels.cuda import compiler
from hpccoll_kernels.cuda.launch import CAPACITIES
from hpccoll_kernels.exact import cuda_kernels as exact_kernels
from hpccoll_kernels.exact.tally import format_of
from hpccoll_kernels.reduction import Reduction
from hpccoll_kernels.rows import arithmetic, cuda_kernels
from hpccoll_kernels.user_op import UserOp
from kernel_support.cases import ALL_CASES, VARIED_CASES
from kernel_support.row_checks import FLOATS, PAIRS

OLDEST_CAPABILITY = (8, 0)
ARCHITECTURES = ("sm_80", "sm_90")
KERNEL_PARAMETERS_BESIDE_SOURCES = 6

REDUCTIONS = list(dict.fromkeys(Reduction.of(*case) for case in ALL_CASES))
VARIED_REDUCTIONS = [Reduction.of(*case) for case in VARIED_CASES]
ROW_KERNELS = [
    ("gather", arithmetic.for_copying()),
    *(("weighted_sum", arithmetic.for_summing(*pair)) for pair in PAIRS),
    *(("dots", arithmetic.for_dots(dtype)) for dtype in FLOATS),
]
by_name = {"ids": lambda reduction: reduction.name}


def check_kernel(reduction, capacity, folder):
    ptx = compiler.compile_ptx(reduction, capacity, OLDEST_CAPABILITY, "kernel")
    assert ptx.count(".param .u64 kernel_param") == capacity + KERNEL_PARAMETERS_BESIDE_SOURCES
    check_wide_accesses(ptx)
    check_ptx(ptx, folder)


def check_wide_accesses(ptx):
    assert "ld.global.v4.u32" in ptx
    assert "st.global.v4.u32" in ptx


def check_ptx(ptx, folder):
    assert not re.search(r"\.local|\.ftz|\.approx|div\.full|fma\.", ptx)
    # ptxas may fuse any multiplication that does not name its rounding.
    assert not re.search(r"mul\.f(32|64)", ptx)
    # Outside our inline PTX, no access may assume more alignment than the dtype has.
    generated = re.sub(r"begin inline asm.*?end inline asm", "", ptx, flags=re.DOTALL)
    assert not re.search(r"(ld|st)\.global\.v\d", generated)

    path = folder / "kernel.ptx"
    path.write_text(ptx)
    for architecture in ARCHITECTURES:
        ptxas = [find_nvidia_binary_utility("ptxas"), "--verbose", f"--gpu-name={architecture}"]
        report = subprocess.run([*ptxas, path], cwd=folder, capture_output=True, text=True)
        assert report.returncode == 0, report.stderr
        assert " 0 bytes stack frame" in report.stderr


def test_first_compilation_survives_numpy_without_row_stack(monkeypatch):
    monkeypatch.delattr(np, "row_stack", raising=False)
    ptx = compiler.compile_ptx(REDUCTIONS[0], 2, (9, 0), "kernel")
    assert compiler.assemble(ptx, (9, 0)).startswith(b"\x7fELF")
    assert not hasattr(np, "row_stack")


@pytest.mark.parametrize("capacity", CAPACITIES)
@pytest.mark.parametrize("reduction", VARIED_REDUCTIONS[:3], **by_name)
def test_every_capacity(reduction, capacity, tmp_path):
    check_kernel(reduction, capacity, tmp_path)


@pytest.mark.parametrize("reduction", REDUCTIONS, **by_name)
def test_exhaustively(reduction, tmp_path):
    """The capacities take turns: a kernel's arithmetic does not depend on its capacity."""
    capacity = CAPACITIES[REDUCTIONS.index(reduction) % len(CAPACITIES)]
    check_kernel(reduction, capacity, tmp_path)


@pytest.mark.parametrize(
    ("kernel", "reduction"), ROW_KERNELS, ids=[arithmetic.kernel_name(*row) for row in ROW_KERNELS]
)
def test_row_kernels(kernel, reduction, tmp_path):
    ptx = cuda_kernels.compile_ptx(kernel, reduction, OLDEST_CAPABILITY, "kernel")
    if kernel == "dots":
        assert "shfl.sync.bfly" in ptx
    else:
        check_wide_accesses(ptx)
    check_ptx(ptx, tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "int64", "complex64"])
def test_a_users_op(dtype):
    op = UserOp(lambda a, b: a if abs(a) > abs(b) else b)
    ptx = compiler.compile_ptx(Reduction.of(op, *[np.dtype(dtype)] * 2), 2, (9, 0), "kernel")
    check_wide_accesses(ptx)
    assert compiler.assemble(ptx, (9, 0)).startswith(b"\x7fELF")


def test_a_users_op_has_the_values_of_when_it_was_made():
    cap = 1234567

    @numba.njit
    def capped(total):
        return min(total, cap)

    op = UserOp(lambda a, b, more=7654321: capped(a + b) + more)
    cap = 0
    reduction = Reduction.of(op, *[np.dtype("int64")] * 2)
    ptx = op.compile("int64", f"{compiler.__name__}:compile_ptx", reduction, 2, (9, 0), "kernel")
    assert "1234567" in ptx
    assert "7654321" in ptx


def cubin_for(capability, dtype="float32"):
    reduction = Reduction.of("sum", *[np.dtype(dtype)] * 2)
    return compiler.cubin((f"{compiler.__name__}:compile_ptx", reduction, 2), capability, "kernel")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_toolkits_oldest_gpu_gets_a_cubin(dtype):
    assert cubin_for(min(nvrtc.get_supported_ccs()), dtype).startswith(b"\x7fELF")


@pytest.mark.parametrize("capability", nvrtc.get_supported_ccs(), ids=str)
def test_every_gpu_that_nvrtc_lists_gets_a_kernel_even_if_nvvm_is_older(capability):
    image = cubin_for(capability)
    assert image.startswith(b"\x7fELF") or b".entry kernel(" in image


def test_a_gpu_that_is_too_old_is_told_the_extra():
    with pytest.raises(RuntimeError, match=r"capability 3\.5, is too old .* the extra cuda12"):
        cubin_for((3, 5))


def test_a_gpu_that_is_too_new_gets_ptx_for_its_driver_to_compile():
    newest = max(nvrtc.get_supported_ccs())
    *ptx, terminator = image = cubin_for((newest[0] + 1, 0))
    assert terminator == 0
    assert b".entry kernel(" in image
    assert compiler.assemble(bytes(ptx).decode(), newest).startswith(b"\x7fELF")


def check_exact_kernel(*dtypes):
    formats = tuple(format_of(np.dtype(dtype)) for dtype in dtypes)
    ptx = exact_kernels.compile_ptx(formats, OLDEST_CAPABILITY, "kernel")
    assert re.search(r"(atom|red)\.global\.add\.u64", ptx)
    assert not re.search(r"\.f(16|32|64)", ptx)
    assert compiler.assemble(ptx, (9, 0)).startswith(b"\x7fELF")


def test_exact_dot():
    check_exact_kernel("float64", "float64")


@pytest.mark.parametrize("dtypes", ["f8", "f2", "?", "u8", "u8 f4"])
def test_exact_kernels_exhaustively(dtypes):
    check_exact_kernel(*dtypes.split())
