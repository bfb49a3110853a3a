"""Raw memory, C calls and system calls for Numba. Every intrinsic of the engine is here."""

import ctypes
import importlib
import platform
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import PassManager
from numba.extending import intrinsic

from hpccoll.native.layout import WORD_BYTES, IoVector, Timespec

Function = TypeVar("Function", bound=Callable[..., Any])
Struct = TypeVar("Struct", bound=ctypes.Structure)

_WORD = ir.IntType(64)
_C_INT = ir.IntType(32)
_ARM_YIELD_HINT = 1
COPY_BYTES = 64  # moved by `copy_line` and `stream_line`, whose targets must be so aligned


class _Unlinked(JITCodeLibrary):  # type: ignore[misc]
    """One function's LLVM IR, which is never run in this process.

    Numba's own library links in all callees, optimises and makes machine code, at every level of
    the call tree. That doubles the time, and the whole program is optimised afterwards anyway.
    """

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda *_: None)  # it has no machine code to tell

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def get_llvm_str(self) -> str:
        """Return the whole program."""
        program, linked, callees = self._final_module.clone(), set(), [*self._linking_libraries]
        while callees:
            if (callee := callees.pop()) not in linked:
                linked.add(callee)
                program.link_in(callee._get_module_for_linking(), preserve=True)
                callees += callee._linking_libraries if isinstance(callee, _Unlinked) else []
        return str(program)


# Numba's other passes serve arrays, closures and literals, which the engine does not have.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.AnnotateTypes,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _ToUnlinkedIr(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> list[PassManager]:
        pipeline = PassManager("engine")
        for each in _PASSES:
            pipeline.add_pass(each)
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Unlinked(self.state.targetctx.codegen(), function.__name__)
        return super().compile_extra(function)


# Nothing may raise or allocate: the machine code runs without Numba's runtime.
_BARE = {"error_model": "numpy", "_nrt": False, "pipeline_class": _ToUnlinkedIr}


def compiled(function: Function, forceinline: bool = False) -> Function:
    # Nothing calls these from Python, and their wrappers would double the time to compile.
    jit = numba.njit(
        no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=forceinline, **_BARE
    )
    dispatcher = jit(function)
    template_for = dispatcher.get_call_template

    def without_literals(arguments: Any, keywords: Any) -> Any:
        """Or each constant argument would have the function and its callees compiled again."""
        return template_for(tuple(map(types.unliteral, arguments)), keywords)

    dispatcher.get_call_template = without_literals
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """For one on every call's path that LLVM finds too long. They save a tenth of a short call."""
    return compiled(function, forceinline=True)


def export(function: Callable[..., int]) -> Any:
    """Compile `function` as a C function of 64-bit integers."""
    arguments = [types.int64] * function.__code__.co_argcount
    return numba.cfunc(types.int64(*arguments), **_BARE)(function)


def _primitive(result: Any, emit: Callable[..., Any]) -> Any:
    """Make an intrinsic of integer arguments, whose code is `emit(builder, *words)`."""

    def typer(_typing_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            words = cgutils.unpack_tuple(builder, values[0], len(arguments))
            value = emit(builder, *words)
            return context.get_dummy_value() if result is types.void else value

        return result(types.StarArgTuple.from_types([types.int64] * len(arguments))), generate

    return intrinsic(typer)


def _pointer(builder: Any, address: Any, pointee: Any = _WORD) -> Any:
    return builder.inttoptr(address, pointee.as_pointer())


def accessor(layout: type[Struct]) -> Callable[..., Struct]:
    """Make `at(address, index=0)`, which views memory as an element of an array of `layout`."""
    record = numba.from_dtype(np.dtype(layout))
    size = ctypes.sizeof(layout)

    def emit(builder: Any, address: Any, index: Any = None) -> Any:
        if index is not None:
            address = builder.add(address, builder.mul(index, _WORD(size)))
        return _pointer(builder, address, ir.ArrayType(ir.IntType(8), size))

    return cast(Callable[..., Struct], _primitive(record, emit))


def _address_of(_typing_context: Any, record: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.ptrtoint(values[0], _WORD)

    return types.int64(record), generate


def _element(builder: Any, address: Any, index: Any) -> Any:
    return builder.gep(_pointer(builder, address), [index])


def _load(builder: Any, address: Any, index: Any) -> Any:
    return builder.load(_element(builder, address, index))


def _store(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(value, _element(builder, address, index))


def _load_acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_pointer(builder, address), "acquire", WORD_BYTES)


def _store_release(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _pointer(builder, address), "release", WORD_BYTES)


def _stack_words(builder: Any) -> Any:
    return builder.ptrtoint(cgutils.alloca_once(builder, _WORD, size=2), _WORD)


def _bit_length(builder: Any, value: Any) -> Any:
    zero_is_undefined = cgutils.false_bit
    return builder.sub(_WORD(_WORD.width), builder.ctlz(value, zero_is_undefined))


def _call_symbol(builder: Any, name: str, result: Any, arguments: Any) -> Any:
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)


def _pause(builder: Any) -> None:
    if platform.machine() == "x86_64":
        _call_symbol(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])
    elif platform.machine() == "aarch64":
        _call_symbol(builder, "llvm.aarch64.hint", ir.VoidType(), [_C_INT(_ARM_YIELD_HINT)])


def _copy(builder: Any, target: Any, source: Any, nbytes: Any) -> None:
    byte = ir.IntType(8)
    cgutils.raw_memcpy(
        builder, _pointer(builder, target, byte), _pointer(builder, source, byte), nbytes, 1
    )


def _copy_line(builder: Any, target: Any, source: Any) -> Any:
    line = ir.VectorType(_WORD, COPY_BYTES // WORD_BYTES)
    content = builder.load(_pointer(builder, source, line), align=1)
    return builder.store(content, _pointer(builder, target, line), align=COPY_BYTES)


def _stream_line(builder: Any, target: Any, source: Any) -> None:
    stored = _copy_line(builder, target, source)
    stored.set_metadata("nontemporal", builder.module.add_metadata([_C_INT(1)]))


def _fence_streams(builder: Any) -> None:
    if platform.machine() == "x86_64":
        _call_symbol(builder, "llvm.x86.sse.sfence", ir.VoidType(), [])


def _call(builder: Any, function: Any, *arguments: Any) -> Any:
    prototype = ir.FunctionType(_WORD, [_WORD] * len(arguments))
    return builder.call(_pointer(builder, function, prototype), arguments)


def _call_for_int(builder: Any, function: Any, *arguments: Any) -> Any:
    return builder.sext(builder.trunc(_call(builder, function, *arguments), _C_INT), _WORD)


def c_function(name: str) -> Callable[..., int]:
    """Declare a function of libc or CPython whose arguments are all integers or pointers."""

    def emit(builder: Any, *arguments: Any) -> Any:
        return _call_symbol(builder, name, _WORD, arguments)

    return cast(Callable[..., int], _primitive(types.int64, emit))


address_of: Callable[[ctypes.Structure], int] = intrinsic(_address_of)
load: Callable[[int, int], int] = _primitive(types.int64, _load)  # (array, index)
store: Callable[[int, int, int], None] = _primitive(types.void, _store)  # (array, index, value)
load_acquire: Callable[[int], int] = _primitive(types.int64, _load_acquire)
store_release: Callable[[int, int], None] = _primitive(types.void, _store_release)
copy: Callable[[int, int, int], None] = _primitive(types.void, _copy)  # as memcpy
copy_line: Callable[[int, int], None] = _primitive(types.void, _copy_line)
stream_line: Callable[[int, int], None] = _primitive(types.void, _stream_line)
fence_streams: Callable[[], None] = _primitive(types.void, _fence_streams)
two_stack_words: Callable[[], int] = _primitive(types.int64, _stack_words)
bit_length: Callable[[int], int] = _primitive(types.int64, _bit_length)
pause: Callable[[], None] = _primitive(types.void, _pause)
# The 64-bit Linux ABIs pass a C int in a whole word, so these also serve where MPI takes one.
call: Callable[..., int] = _primitive(types.int64, _call)
call_for_int: Callable[..., int] = _primitive(types.int64, _call_for_int)


def build(module: str, function: str) -> Any:
    """The compile server calls this."""
    return export(getattr(importlib.import_module(module), function))


CLOCK_MONOTONIC = time.CLOCK_MONOTONIC
NANOSECONDS_PER_SECOND = 1_000_000_000

timespec_at = accessor(Timespec)
io_vector_at = accessor(IoVector)
clock_gettime = c_function("clock_gettime")
process_vm_readv = c_function("process_vm_readv")
sched_yield = c_function("sched_yield")


@compiled
def now() -> int:
    clock = timespec_at(two_stack_words())
    clock_gettime(CLOCK_MONOTONIC, address_of(clock))
    return clock.seconds * NANOSECONDS_PER_SECOND + clock.nanoseconds


@compiled
def read_across(pid: int, local: int, remote: int, nbytes: int) -> bool:
    """Have the kernel copy from another process. Return whether all of it was copied."""
    here = io_vector_at(two_stack_words())
    here.address = local
    here.nbytes = nbytes
    there = io_vector_at(two_stack_words())
    there.address = remote
    there.nbytes = nbytes
    return process_vm_readv(pid, address_of(here), 1, address_of(there), 1, 0) == nbytes
