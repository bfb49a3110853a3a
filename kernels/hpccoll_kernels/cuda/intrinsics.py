"""All the inline PTX: what NVVM would not emit by itself, or not reliably."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from hpccoll_kernels.cuda.packs import ACCESS_BYTES
from hpccoll_kernels.lanes import Lanes, vector_type

GLOBAL_ADDRESS_SPACE = 1
WARP_THREADS = 32
WHOLE_WARP = 2**WARP_THREADS - 1
WORD = np.dtype(np.uint32)
WORDS_PER_ACCESS = ACCESS_BYTES // WORD.itemsize


class ElementLanes(Lanes):
    """Lanes at an address that is aligned only for their dtype."""

    address_space = GLOBAL_ADDRESS_SPACE

    def __mul__(self, other: Self | float) -> Self:
        if not isinstance(other, Lanes) or not self._is_float:
            return super().__mul__(other)
        # A multiplication that names its rounding is never fused with an addition.
        if self.dtype == np.float32:
            return self._each_lane("mul.rn.f32 $0, $1, $2;", "=f,f,f", self.dtype, other)
        return self._each_lane("mul.rn.f64 $0, $1, $2;", "=d,d,d", self.dtype, other)

    def widen_float16(self) -> Self:
        return self._each_lane("cvt.f32.f16 $0, $1;", "=f,h", np.float32)

    def round_to_float16(self) -> Self:
        return self._each_lane("cvt.rn.f16.f32 $0, $1;", "=h,f", np.uint16)

    def from_partner(self, distance: int) -> Self:
        """Swap with the thread whose number differs in that bit. The whole warp must take part."""
        ptx = f"shfl.sync.bfly.b32 $0, $1, {distance}, {WARP_THREADS - 1}, {WHOLE_WARP:#x};"
        # Naming memory keeps the compiler from moving this into a branch that splits the warp.
        return self.view(WORD)._each_lane(ptx, "=r,r,~{memory}", WORD).view(self.dtype)

    def _each_lane(self, ptx: str, constraints: str, dtype: DTypeLike, *others: Lanes) -> Self:
        result_type = vector_type(dtype, 1).element
        by_lane = zip(self.scalars(), *(other.scalars() for other in others), strict=True)
        results = [_emit(self.builder, ptx, constraints, result_type, lane) for lane in by_lane]
        return self.from_scalars(self.builder, results, dtype)


class PackLanes(ElementLanes):
    """Lanes that fill whole, aligned 128-bit accesses."""

    @classmethod
    def load(cls, builder: Any, address: Any, dtype: np.dtype[Any], length: int) -> Self:
        ptx = "ld.global.v4.u32 {$0, $1, $2, $3}, [$4];"
        result_type = ir.LiteralStructType([vector_type(WORD, 1).element] * WORDS_PER_ACCESS)
        words = []
        for place in _access_addresses(builder, address, length * dtype.itemsize):
            access = _emit(builder, ptx, "=r,=r,=r,=r,l,~{memory}", result_type, [place])
            words += [builder.extract_value(access, word) for word in range(WORDS_PER_ACCESS)]
        return cls.from_scalars(builder, words, WORD).view(dtype)

    def store(self, address: Any) -> None:
        ptx = "st.global.v4.u32 [$0], {$1, $2, $3, $4};"
        words = iter(self.view(WORD).scalars())
        for place in _access_addresses(self.builder, address, len(self) * self.dtype.itemsize):
            operands = [place, *(next(words) for _ in range(WORDS_PER_ACCESS))]
            _emit(self.builder, ptx, "l,r,r,r,r,~{memory}", ir.VoidType(), operands)


def _access_addresses(builder: Any, address: Any, size: int) -> list[Any]:
    return [builder.add(address, address.type(offset)) for offset in range(0, size, ACCESS_BYTES)]


def _emit(
    builder: Any, ptx: str, constraints: str, result_type: Any, operands: Sequence[Any]
) -> Any:
    signature = ir.FunctionType(result_type, [operand.type for operand in operands])
    return builder.asm(signature, ptx, constraints, operands, side_effect="memory" in constraints)
