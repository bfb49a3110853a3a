"""LLVM vectors that read like NumPy arrays: arithmetic on them emits the instructions for it.

This lets an operator be written once, as an array expression, for the CPU and the GPU. The vectors
are explicit because LLVM's own vectoriser gives up on operands that may alias, as they do in place.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

BITS_PER_BYTE = 8
LANE_INDEX = ir.IntType(32)


def vector_type(dtype: DTypeLike, length: int) -> Any:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        element = ir.FloatType() if dtype == np.float32 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype.kind == "b" else BITS_PER_BYTE * dtype.itemsize)
    return ir.VectorType(element, length)


class Lanes:
    """A vector of booleans, integers, float32 or float64. Unlike NumPy, it never promotes."""

    address_space = 0

    def __init__(self, builder: Any, value: Any, dtype: DTypeLike) -> None:
        self.builder = builder
        self.value = value
        self.dtype = np.dtype(dtype)

    @classmethod
    def load(cls, builder: Any, address: Any, dtype: np.dtype[Any], length: int) -> Self:
        pointer = builder.inttoptr(
            address, vector_type(dtype, length).as_pointer(cls.address_space)
        )
        return cls(builder, builder.load(pointer, align=dtype.alignment), dtype)

    def store(self, address: Any) -> None:
        pointer = self.builder.inttoptr(address, self.value.type.as_pointer(self.address_space))
        self.builder.store(self.value, pointer, align=self.dtype.alignment)

    def __len__(self) -> int:
        return int(self.value.type.count)

    def __add__(self, other: Self | float) -> Self:
        return self._apply("fadd" if self._is_float else "add", other)

    def __sub__(self, other: Self | float) -> Self:
        return self._apply("fsub" if self._is_float else "sub", other)

    def __mul__(self, other: Self | float) -> Self:
        return self._apply("fmul" if self._is_float else "mul", other)

    def __truediv__(self, other: Self | float) -> Self:
        return self._apply("fdiv", other)

    def __and__(self, other: Self | int) -> Self:
        return self._apply("and_", other)

    def __or__(self, other: Self | int) -> Self:
        return self._apply("or_", other)

    def __xor__(self, other: Self | int) -> Self:
        return self._apply("xor", other)

    def __lshift__(self, other: int) -> Self:
        return self._apply("shl", other)

    def __rshift__(self, other: int) -> Self:
        return self._apply("ashr" if self._is_signed else "lshr", other)

    def __lt__(self, other: Self | float) -> Self:
        return self._compare("<", other)

    def __gt__(self, other: Self | float) -> Self:
        return self._compare(">", other)

    def __getitem__(self, selection: slice) -> Self:
        return self._shuffle(self, range(len(self))[selection])

    def equals(self, other: Self | float) -> Self:
        return self._compare("==", other)

    def differs_from(self, other: Self | float) -> Self:
        return self._compare("!=", other)

    def select(self, if_true: Self | float, if_false: Self) -> Self:
        """Choose by these booleans, like `numpy.where`."""
        chosen = self.builder.select(self.value, if_false._operand(if_true), if_false.value)
        return self._wrap(chosen, if_false.dtype)

    def interleave(self, other: Self) -> Self:
        order = [index for lane in range(len(self)) for index in (lane, len(self) + lane)]
        return self._shuffle(other, order)

    def view(self, dtype: DTypeLike) -> Self:
        """Reinterpret the bits, which changes the length if the item size differs."""
        length = len(self) * self.dtype.itemsize // np.dtype(dtype).itemsize
        return self._wrap(self.builder.bitcast(self.value, vector_type(dtype, length)), dtype)

    def astype(self, dtype: DTypeLike) -> Self:
        """Convert from booleans or integers."""
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            convert = self.builder.sitofp if self._is_signed else self.builder.uitofp
        elif dtype.itemsize < self.dtype.itemsize:
            convert = self.builder.trunc
        else:
            convert = self.builder.sext if self._is_signed else self.builder.zext
        return self._wrap(convert(self.value, vector_type(dtype, len(self))), dtype)

    def repeat(self, length: int) -> Self:
        """Copy a single lane into `length` of them."""
        return self._shuffle(self, [0] * length)

    def widen_float16(self) -> "Lanes":
        """Convert float16 bit patterns to float32. Each kind of processor has its own way."""
        raise NotImplementedError

    def round_to_float16(self) -> "Lanes":
        """Convert float32 to the bit patterns of the nearest float16, ties to even."""
        raise NotImplementedError

    def scalars(self) -> list[Any]:
        lanes = range(len(self))
        return [self.builder.extract_element(self.value, LANE_INDEX(lane)) for lane in lanes]

    @classmethod
    def from_scalars(cls, builder: Any, scalars: Sequence[Any], dtype: DTypeLike) -> Self:
        vector = vector_type(dtype, len(scalars))(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            vector = builder.insert_element(vector, scalar, LANE_INDEX(lane))
        return cls(builder, vector, dtype)

    @property
    def _is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def _is_signed(self) -> bool:
        return self.dtype.kind == "i"

    def _wrap(self, value: Any, dtype: DTypeLike) -> Self:
        return type(self)(self.builder, value, dtype)

    def _operand(self, other: Self | float) -> Any:
        if isinstance(other, Lanes):
            return other.value
        return self.value.type([np.array(other, self.dtype).item()] * len(self))

    def _apply(self, instruction: str, other: Self | float) -> Self:
        emit = getattr(self.builder, instruction)
        return self._wrap(emit(self.value, self._operand(other)), self.dtype)

    def _compare(self, relation: str, other: Self | float) -> Self:
        if not self._is_float:
            emit = self.builder.icmp_signed if self._is_signed else self.builder.icmp_unsigned
        elif relation == "!=":  # the one relation that holds for a NaN
            emit = self.builder.fcmp_unordered
        else:
            emit = self.builder.fcmp_ordered
        return self._wrap(emit(relation, self.value, self._operand(other)), np.bool_)

    def _shuffle(self, other: Self, order: Sequence[int]) -> Self:
        mask = ir.VectorType(LANE_INDEX, len(order))(list(order))
        return self._wrap(self.builder.shuffle_vector(self.value, other.value, mask), self.dtype)
