"""Numba intrinsics, most of which reach memory by address."""

from typing import Any

from llvmlite import ir
from numba import types

from hpccoll_kernels.exact.arithmetic import Function
from hpccoll_kernels.exact.tally import WORD_BYTES, Format
from hpccoll_kernels.steps import Definition, intrinsic

WORD = ir.IntType(64)
DOUBLE_WORD = ir.IntType(128)


def bits_loader(form: Format, alignment: int = 1, address_space: int = 0) -> Function:
    """Return `load(address)`, which gives an element's bits as `arithmetic` takes them."""

    @intrinsic
    def load(typing: Any, address: Any) -> Definition:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(*arguments, ir.IntType(form.width).as_pointer(address_space))
            bits = builder.load(pointer, align=alignment)
            if form.is_swapped:
                bits = builder.bswap(bits)
            return builder.sext(bits, WORD) if form.is_signed else builder.zext(bits, WORD)

        return types.int64(types.int64), emit

    return load


@intrinsic
def read(typing: Any, words: Any, index: Any) -> Definition:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words, index = arguments
        return builder.load(_pointer(builder, WORD, words, index))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def write(typing: Any, words: Any, index: Any, value: Any) -> Definition:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words, index, value = arguments
        builder.store(value, _pointer(builder, WORD, words, index))
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), emit


@intrinsic
def multiply_add(typing: Any, double_words: Any, index: Any, left: Any, right: Any) -> Definition:
    """Add the whole product of two int64s to an int128."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        double_words, index, *factors = arguments
        product = builder.mul(*(builder.sext(factor, DOUBLE_WORD) for factor in factors))
        pointer = _pointer(builder, DOUBLE_WORD, double_words, index)
        total = builder.add(builder.load(pointer, align=WORD_BYTES), product)
        builder.store(total, pointer, align=WORD_BYTES)
        return context.get_dummy_value()

    return types.none(*[types.int64] * 4), emit


@intrinsic
def rarely(typing: Any, condition: Any) -> Definition:
    """Return `condition`, and have its branch laid out of the loop's way."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flag = ir.IntType(1)
        signature = ir.FunctionType(flag, [flag, flag])
        expect = builder.module.declare_intrinsic("llvm.expect", [flag], signature)
        return builder.call(expect, [*arguments, flag(0)])

    return types.boolean(types.boolean), emit


def atomic_adder(address_space: int) -> Function:
    """Return `add(words, index, amount)`, for words that many threads add to at once."""

    @intrinsic
    def add(typing: Any, words: Any, index: Any, amount: Any) -> Definition:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            words, index, amount = arguments
            pointer = _pointer(builder, WORD, words, index, address_space)
            builder.atomic_rmw("add", pointer, amount, "monotonic")
            return context.get_dummy_value()

        return types.none(types.int64, types.int64, types.int64), emit

    return add


def _pointer(builder: Any, element: Any, array: Any, index: Any, address_space: int = 0) -> Any:
    return builder.gep(builder.inttoptr(array, element.as_pointer(address_space)), [index])
