"""The CPU's kernels give the default mode's bits in any mode, and leave the mode alone."""

import ctypes

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from hpccoll_kernels import cpu, float_control
from hpccoll_kernels.rows import cpu as rows
from hpccoll_kernels.user_op import UserOp
from kernel_support.cases import FLOAT32
from support.float_modes import every_mode, float_mode

WIDTH = 75  # a wide pack, a narrow one and single elements


def delicate(seed):
    """Return subnormals, and numbers whose sums and products are inexact."""
    values = np.random.default_rng(seed).random(WIDTH, np.float32)
    values[::2] *= np.float32(1e-39)
    return values


def words(*values):
    return (ctypes.c_int64 * len(values))(*values)


@every_mode
def test_weighted_sums_of_rows(mode):
    a, b, result = delicate(0), delicate(1), np.empty(WIDTH, np.float32)
    weights = np.array([0.3, 0.7], np.float32)
    lists = words(0, 2), words(a.ctypes.data, b.ctypes.data)
    terms = *map(ctypes.addressof, lists), weights.ctypes.data
    with float_mode(mode):
        rows.weighted_sum(result.ctypes.data, FLOAT32, *terms, FLOAT32, 1, WIDTH)
    assert result.tobytes() == (weights[0] * a + weights[1] * b).tobytes()


@every_mode
def test_dots_of_rows(mode):
    a, b = np.zeros((2, WIDTH), np.float32)
    a[0], b[0], result = 1e-39, 0.3, np.empty(1, np.float32)
    for a[0] in (1e-39, 0.1, -0.1):
        lists = words(a.ctypes.data), words(b.ctypes.data)
        with float_mode(mode):
            rows.dots(result.ctypes.data, *map(ctypes.addressof, lists), FLOAT32, 1, WIDTH)
        assert result[0] == a[0] * b[0] != 0


def raises_unless_negative(a, b):
    if a >= 0:
        raise ValueError("as it should")
    return b


@every_mode
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_mode_is_restored_when_an_op_raises(mode):
    address = cpu.reduction_kernel(UserOp(raises_unless_negative), FLOAT32, FLOAT32)
    kernel = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(address)
    x = delicate(0)
    arrays = words(x.ctypes.data, x.ctypes.data)
    with float_mode(mode):
        assert kernel(ctypes.addressof(arrays), 2, ctypes.addressof(arrays), 1, WIDTH, 1) == 0


@pytest.mark.parametrize(
    ("triple", "read", "write"),
    [("x86_64-linux-gnu", "stmxcsr", "ldmxcsr"), ("aarch64-linux-gnu", "mrs", "msr")],
)
def test_the_register_is_written_only_after_a_branch(triple, read, write):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine()
    except RuntimeError:
        pytest.skip(f"this LLVM cannot compile for {triple}")
    module = ir.Module()
    module.triple = triple
    function = ir.Function(module, ir.FunctionType(float_control.WORD, []), "enter")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(float_control.emit_entry(builder))
    usual_path, rest = machine.emit_assembly(llvm.parse_assembly(str(module))).split("\tret", 1)
    assert read in usual_path
    assert write not in usual_path
    assert write in rest
