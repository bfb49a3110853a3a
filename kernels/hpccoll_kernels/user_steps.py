"""Combines two packs with a user's function, one element at a time."""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cpu import CPUContext

from hpccoll_kernels.elements import BOOL, Element
from hpccoll_kernels.user_functions.jitting import compilable
from hpccoll_kernels.user_op import UserOp

_INDEX = ir.IntType(32)


def scalar_type(element: Element) -> Any:
    """Return the type in which the function sees an element. For half types that is float32."""
    if element is BOOL:
        return types.boolean
    is_complex = element.components > 1
    return getattr(types, element.name if is_complex else element.accumulator.name)


@cache
def _compilable(op: UserOp, is_for_cpu: bool, is_integral: bool) -> Callable[[Any, Any], Any]:
    # A division by zero gives an infinity or a NaN, as on a GPU. Integers have neither.
    return compilable(op.snapshot.root, is_for_cpu, "python" if is_integral else "numpy")


def combine(context: Any, builder: Any, op: UserOp, element: Element, left: Any, right: Any) -> Any:
    kind = scalar_type(element)
    is_integral = element.accumulator.kind != "f"
    function = _compilable(op, isinstance(context, CPUContext), is_integral)

    def read(pack: Any, first_lane: int) -> Any:
        lanes = range(first_lane, first_lane + element.components)
        parts = [builder.extract_element(pack, _INDEX(lane)) for lane in lanes]
        if element is BOOL:
            return builder.icmp_unsigned("!=", parts[0], parts[0].type(0))
        if element.components == 1:
            return parts[0]
        number = context.make_complex(builder, kind)
        number.real, number.imag = parts
        return number._getvalue()

    def parts_of(value: Any) -> list[Any]:
        if element is BOOL:
            return [builder.zext(value, left.type.element)]
        if element.components == 1:
            return [value]
        number = context.make_complex(builder, kind, value)
        return [number.real, number.imag]

    total = left
    for first_lane in range(0, left.type.count, element.components):
        operands = [read(pack, first_lane) for pack in (left, right)]
        value = context.compile_internal(builder, function, kind(kind, kind), operands)
        for lane, part in enumerate(parts_of(value), first_lane):
            total = builder.insert_element(total, part, _INDEX(lane))
    return total
