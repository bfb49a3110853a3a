"""Intrinsics that put compiled code in IEEE 754's default mode, and give the caller's back.

    saved = enter_default_mode()
    ...  # load, compute and store
    restore_mode(saved)

In the usual case that is one read of the control register, and no write.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from hpccoll_kernels.steps import Definition, intrinsic

WORD = ir.IntType(64)
MXCSR = ir.IntType(32)


class Register(NamedTuple):
    read: Callable[[Any], Any]  # (builder) -> word
    write: Callable[[Any, Any], None]  # (builder, word)
    mode_bits: int  # the others only record exceptions
    default: int


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)


def _read_mxcsr(builder: Any) -> Any:
    slot = cgutils.alloca_once(builder, MXCSR)
    _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    return builder.zext(builder.load(slot), WORD)


def _write_mxcsr(builder: Any, word: Any) -> None:
    slot = cgutils.alloca_once_value(builder, builder.trunc(word, MXCSR))
    _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)


def _read_fpcr(builder: Any) -> Any:
    return _call(builder, "llvm.aarch64.get.fpcr", WORD)


def _write_fpcr(builder: Any, word: Any) -> None:
    _call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), word)


def _read_rounding(builder: Any) -> Any:
    return builder.zext(_call(builder, "llvm.get.rounding", cgutils.int32_t), WORD)


def _write_rounding(builder: Any, word: Any) -> None:
    _call(builder, "llvm.set.rounding", ir.VoidType(), builder.trunc(word, cgutils.int32_t))


REGISTERS = {
    "x86_64": Register(_read_mxcsr, _write_mxcsr, mode_bits=0xFFC0, default=0x1F80),
    "aarch64": Register(_read_fpcr, _write_fpcr, mode_bits=-1, default=0),
}
# POWER and RISC-V always keep subnormals. In LLVM's numbering, 1 rounds to nearest.
ROUNDING_ONLY = Register(_read_rounding, _write_rounding, mode_bits=-1, default=1)


def _register(builder: Any) -> Register:
    architecture, *_ = builder.module.triple.split("-")
    return REGISTERS.get(architecture, ROUNDING_ONLY)


def _write_unless_default(builder: Any, saved: Any, word: Any) -> None:
    register = _register(builder)
    mode = builder.and_(saved, WORD(register.mode_bits))
    with builder.if_then(builder.icmp_unsigned("!=", mode, WORD(register.default)), likely=False):
        # LLVM takes arithmetic to be free of the mode. Fences hold its loads and stores in place.
        builder.fence("seq_cst")
        register.write(builder, word)
        builder.fence("seq_cst")


def emit_entry(builder: Any) -> Any:
    register = _register(builder)
    saved = register.read(builder)
    _write_unless_default(builder, saved, WORD(register.default))
    return saved


@intrinsic
def enter_default_mode(typing: Any) -> Definition:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_entry(builder)

    return types.int64(), emit


@intrinsic
def restore_mode(typing: Any, saved: Any) -> Definition:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        [saved] = arguments
        _write_unless_default(builder, saved, saved)
        return context.get_dummy_value()

    return types.none(types.int64), emit
