"""The steps that kernels are made of, as Numba intrinsics on packs of neighbouring elements."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import extending, types

from hpccoll_kernels import user_steps
from hpccoll_kernels.lanes import Lanes, vector_type
from hpccoll_kernels.reduction import Reduction
from hpccoll_kernels.user_op import UserOp

# Numba calls an intrinsic with the types of its arguments, to get a signature and an emitter.
Definition = tuple[Any, Callable[..., Any]]
intrinsic: Callable[[Callable[..., Definition]], Callable[..., Any]] = extending.intrinsic


class Steps(NamedTuple):
    load: Callable[..., Any]  # (array address, element index) -> partial result
    combine: Callable[..., Any]  # (partial result, partial result) -> partial result
    finish: Callable[..., Any]  # (partial result, divisor) -> bits
    store: Callable[..., Any]  # (array address, element index, bits)


class PackType(types.Type):  # type: ignore[misc]
    """Lets compiled code keep an LLVM vector in a variable."""

    def __init__(self, dtype: np.dtype[Any], length: int) -> None:
        self.vector = vector_type(dtype, length)
        super().__init__(f"Pack({length} x {dtype})")


@extending.register_model(PackType)
class PackModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, pack: PackType) -> None:
        super().__init__(manager, pack, pack.vector)


def steps_for(reduction: Reduction, pack_length: int, lanes: type[Lanes]) -> Steps:
    """Define the steps on `pack_length` elements at a time, in the instructions of `lanes`."""
    source, target = reduction.source, reduction.target
    lane_count = pack_length * source.components
    partial_type = PackType(source.accumulator, lane_count)
    bits_type = PackType(target.bits, lane_count)

    @intrinsic
    def load(typing: Any, array: Any, index: Any) -> Definition:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            array, index = arguments
            address = element_address(builder, array, index, source.itemsize)
            return source.decode(lanes.load(builder, address, source.bits, lane_count)).value

        return partial_type(types.int64, types.int64), emit

    @intrinsic
    def combine(typing: Any, left: Any, right: Any) -> Definition:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            if isinstance(reduction.op, UserOp):
                return user_steps.combine(context, builder, reduction.op, source, *arguments)
            left, right = (lanes(builder, value, source.accumulator) for value in arguments)
            return reduction.operator.combine(left, right).value

        return partial_type(partial_type, partial_type), emit

    @intrinsic
    def finish(typing: Any, total: Any, divisor: Any) -> Definition:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            total, divisor = arguments
            totals = lanes(builder, total, source.accumulator)
            return reduction.finish(totals, lanes.from_scalars(builder, [divisor], np.int64)).value

        return bits_type(partial_type, types.int64), emit

    @intrinsic
    def store(typing: Any, array: Any, index: Any, bits: Any) -> Definition:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            array, index, bits = arguments
            address = element_address(builder, array, index, target.itemsize)
            lanes(builder, bits, target.bits).store(address)
            return context.get_dummy_value()

        return types.none(types.int64, types.int64, bits_type), emit

    return Steps(load, combine, finish, store)


def element_address(builder: Any, array: Any, index: Any, itemsize: int) -> Any:
    return builder.add(array, builder.mul(index, index.type(itemsize)))
