"""Reduction kernels for the CPU, as C functions."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hpccoll_kernels import native
from hpccoll_kernels.reduction import Reduction
from hpccoll_kernels.user_op import UserOp

__all__ = ["can_raise", "reduction_kernel"]

_user_kernels: list[Any] = []  # machine code lives only as long as these


@cache
def reduction_kernel(op: str, source: np.dtype[Any], target: np.dtype[Any]) -> int:
    """Return the address of this C function, or raise `TypeError` if `op` does not suit the types.

        int64_t kernel(const int64_t *sources, int64_t source_count,
                       const int64_t *targets, int64_t target_count,
                       int64_t count, int64_t divisor);

    `sources` and `targets` each list the addresses of one or more arrays of `count` elements. The
    kernel folds the sources from the left and writes the result to every target. A target may be
    one of the sources, but must not partly overlap one. Only "mean" uses `divisor`.

    It returns 1. If a user's function raises, it prints the exception, leaves the targets half
    written, and returns 0. The thread's floating-point mode has no effect on it, and is kept.
    """
    if op in ("minloc", "maxloc"):
        fields = (f"{kind.name}_at_{offset}" for kind, offset, *_ in (source.fields or {}).values())
        name = "_".join([op, *fields, f"of_{source.itemsize}"])
        return native.load(name, [Path(__file__).parent], "hpccoll_kernels.pairs:build", op, source)
    reduction = Reduction.of(op, source, target)
    if isinstance(op, UserOp):
        build = f"{__name__}.kernel:build_for_user"
        _user_kernels.append(op.compile(source.name, build, reduction))
        return int(_user_kernels[-1].address)
    build = f"{__name__}.kernel:build"
    return native.load(reduction.name, [Path(__file__).parent], build, reduction)


@cache
def can_raise(reduction: Reduction) -> bool:
    """Return whether a user's op has a path to an exception that the optimiser cannot rule out."""
    assert isinstance(reduction.op, UserOp)
    return bool(
        reduction.op.compile(reduction.source.name, f"{__name__}.kernel:can_raise", reduction)
    )
