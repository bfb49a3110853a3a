"""`reduction`: ops that users define."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from hpccoll_kernels.user_op import UserOp


def reduction(f: Callable[[Any, Any], Any]) -> UserOp:
    """Return an op for an associative, commutative `f(a, b)` on two elements.

    Numba compiles `f` when it is first used on each dtype, and its result is cast to that dtype.
    """
    if not callable(f):
        raise TypeError(f"f must be a function of two numbers, not {type(f).__name__}")
    if inspect.isfunction(f):
        try:
            inspect.signature(f).bind("a", "b")
        except TypeError as error:
            raise TypeError(f"f must be a function of two numbers: {error}") from None
    return _op_of(f)


# Calling `reduction(f)` in a loop then compiles nothing anew.
_op_of = lru_cache(UserOp)
