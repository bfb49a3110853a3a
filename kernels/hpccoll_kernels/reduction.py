"""Checks a request for a reduction, and names the kernel that serves it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hpccoll_kernels import elements
from hpccoll_kernels.elements import Element
from hpccoll_kernels.lanes import Lanes
from hpccoll_kernels.operators import Operator
from hpccoll_kernels.user_op import UserOp

SIGN_DEPENDENT_OPS = ("min", "max")


@dataclass(frozen=True)
class Reduction:
    op: str
    source: Element
    target: Element

    @classmethod
    def of(cls, op: str, source_dtype: np.dtype[Any], target_dtype: np.dtype[Any]) -> Self:
        """Requests that always give the same bits get equal reductions, and so share a kernel."""
        source, target = elements.element_of(source_dtype), elements.element_of(target_dtype)
        if op not in source.operators and not isinstance(op, UserOp):
            choices = ", ".join(source.operators)
            raise TypeError(f"{op!r} is not defined for {source.name}; choose from {choices}")
        if source != target and not _is_half_and_float32(source, target):
            raise TypeError(f"cannot reduce {source.name} into {target.name}")

        if isinstance(op, UserOp):
            return cls(op, source, target)
        if source.accumulator.kind == "i" and op not in SIGN_DEPENDENT_OPS:
            source = target = elements.element_of(source.bits)
        synonyms = [name for name, each in source.operators.items() if each is source.operators[op]]
        return cls(synonyms[0], source, target)

    @property
    def name(self) -> str:
        return f"{self.op}_{self.source.name}_to_{self.target.name}"

    @property
    def operator(self) -> Operator:
        """A user's op combines in its own way, but finishes as a sum does."""
        return self.source.operators["sum" if isinstance(self.op, UserOp) else self.op]

    def finish(self, total: Lanes, divisor: Lanes) -> Lanes:
        """Turn a total and a one-lane integer divisor into the bits to store."""
        divisors = divisor.astype(total.dtype).repeat(len(total))
        return self.target.encode(self.operator.finish(total, divisors))


def _is_half_and_float32(source: Element, target: Element) -> bool:
    return any({source, target} == {half, elements.FLOAT32} for half in elements.HALVES)
