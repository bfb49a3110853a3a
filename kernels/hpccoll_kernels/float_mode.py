"""Runs Python code in IEEE 754's default mode: round to nearest, and keep subnormals.

A thread's mode is changed by `torch.set_flush_denormal`, `fesetround`, or loading a library that
was built with -ffast-math. `float_control.py` does the same for compiled code.
"""

import ctypes
from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

FE_DFL_ENV = ctypes.c_void_p(-1)
ENVIRONMENT_WORDS = 8  # more than any Linux's `fenv_t`

# Variables, so that Python does the arithmetic on them each time.
_ONE, _SUBNORMAL, _NEGLIGIBLE = 1.0, 5e-324, 1e-300


def is_default() -> bool:
    rounds_to_nearest = _ONE + _NEGLIGIBLE == _ONE - _NEGLIGIBLE
    return rounds_to_nearest and _SUBNORMAL + _SUBNORMAL > 0


def in_default_mode(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate `function`. Its caller's mode is the same afterwards."""

    @wraps(function)
    def call(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        if is_default():
            return function(*arguments, **options)
        libm, saved = _libm(), (ctypes.c_int64 * ENVIRONMENT_WORDS)()
        libm.fegetenv(saved)
        try:
            libm.fesetenv(FE_DFL_ENV)
            return function(*arguments, **options)
        finally:
            libm.fesetenv(saved)

    return call


@cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL(None)  # Python is linked to it
