"""`reduction`: ops that users define."""

import inspect
from collections.abc import Callable
from typing import Any

from hpccoll_kernels.user_op import UserOp


def reduction(f: Callable[[Any, Any], Any]) -> UserOp:
    """Return an op for an associative, commutative `f(a, b)` on two elements.

    The op keeps the values that `f`'s globals and closure have now. Numba compiles it when it is
    first used on each dtype, and its result is cast to that dtype.
    """
    if not callable(f):
        raise TypeError(f"f must be a function of two numbers, not {type(f).__name__}")
    if inspect.isfunction(f):
        try:
            inspect.signature(f).bind("a", "b")
        except TypeError as error:
            raise TypeError(f"f must be a function of two numbers: {error}") from None
    return UserOp(f)
