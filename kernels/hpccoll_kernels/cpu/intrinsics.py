"""What the CPU kernel needs from LLVM that the GPU's does not."""

from typing import Any, Self

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from hpccoll_kernels import halves
from hpccoll_kernels.lanes import Lanes
from hpccoll_kernels.steps import Definition, intrinsic

CACHE_LINE_BYTES = 64
PREFETCH_DISTANCE_BYTES = 768


class CpuLanes(Lanes):
    @classmethod
    def load(cls, builder: Any, address: Any, dtype: np.dtype[Any], length: int) -> Self:
        # LLVM shuffles the loads of a long vector, which slows the hardware's own prefetching.
        for line in range(length * dtype.itemsize // CACHE_LINE_BYTES):
            ahead = PREFETCH_DISTANCE_BYTES + line * CACHE_LINE_BYTES
            _prefetch(builder, builder.add(address, address.type(ahead)))
        return super().load(builder, address, dtype, length)

    def widen_float16(self) -> Lanes:
        if not _has_float16_instructions():
            return halves.widen_float16(self)
        narrow = self.builder.bitcast(self.value, ir.VectorType(ir.HalfType(), len(self)))
        wide = self.builder.fpext(narrow, ir.VectorType(ir.FloatType(), len(self)))
        return self._wrap(wide, np.float32)

    def round_to_float16(self) -> Lanes:
        if not _has_float16_instructions():
            return halves.round_to_float16(self)
        narrow = self.builder.fptrunc(self.value, ir.VectorType(ir.HalfType(), len(self)))
        return self._wrap(narrow, np.float16).view(np.uint16)


def _has_float16_instructions() -> bool:
    """Without them, LLVM would convert by calling a library that we do not link."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features.split(",")


def _prefetch(builder: Any, address: Any) -> None:
    """Ask for a cache line. An address past the end of an array is harmless."""
    pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
    prefetch = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
    for_reading, into_nearest_cache, as_data = flag(0), flag(3), flag(1)
    line = builder.inttoptr(address, pointer)
    builder.call(prefetch, [line, for_reading, into_nearest_cache, as_data])


@intrinsic
def keep_loops_rolled(typing: Any) -> Definition:
    """Stop LLVM from unrolling the calling function's loops."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.function.attributes.add("optsize")
        builder.function.attributes.add("noinline")  # inlining would shed the first attribute
        return context.get_dummy_value()

    return types.none(), emit


def record_at(dtype: Any) -> Any:
    """Make an intrinsic that views the memory at an address as a record of `dtype`."""
    record = numba.from_dtype(dtype)

    def typer(_typing_context: Any, _address: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(record))

        return record(types.int64), generate

    return intrinsic(typer)


def mover(nbytes: int) -> Any:
    """Make an intrinsic that copies `nbytes` from its second address to its first."""
    pointer = ir.VectorType(ir.IntType(8), nbytes).as_pointer()

    def typer(_typing_context: Any, _target: Any, _source: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            target, source = (builder.inttoptr(address, pointer) for address in values)
            builder.store(builder.load(source, align=1), target, align=1)
            return context.get_dummy_value()

        return types.void(types.int64, types.int64), generate

    return intrinsic(typer)
