"""Hands a snapshot's functions to Numba."""

import contextlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numba
from numba import extending
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

from hpccoll_kernels.user_functions.snapshot import UNDECORATED, FrozenFunction, Revival


@contextlib.contextmanager
def jit_enabled() -> Iterator[None]:
    """An op must become machine code even under NUMBA_DISABLE_JIT. Other settings apply to it."""
    with global_compiler_lock:
        config.reload_config()  # or the compiler would, if the environment has changed
        was_disabled = config.DISABLE_JIT
        try:
            config.DISABLE_JIT = 0
            yield
        finally:
            config.DISABLE_JIT = was_disabled


def compilable(root: Any, is_for_cpu: bool, error_model: str) -> Callable[[Any, Any], Any]:
    """Return a Python function of two numbers that calls a snapshot's `root`."""

    def decorate(function: FunctionType, frozen: FrozenFunction) -> Any:
        if frozen.overloads or frozen.is_chooser:
            return function
        if not is_for_cpu:
            return _for_gpu(function, frozen, is_root=frozen is root)
        if frozen is root:
            return numba.njit(function, error_model=error_model)
        if frozen.jit is UNDECORATED and not _calls_itself(frozen):
            return extending.register_jitable(function)  # an overload may call it from Python
        return numba.njit(function, locals=frozen.jit.local_types, **frozen.jit.options)

    revival = Revival(decorate)
    function: Callable[[Any, Any], Any] = revival.of(root)
    _add_overloads(revival)
    for frozen, dispatcher in revival.functions.items():
        if is_for_cpu and frozen.jit.signatures:
            for signature in frozen.jit.signatures:
                dispatcher.compile(signature)
            dispatcher.disable_compile()
    if isinstance(root, FrozenFunction) and not (is_for_cpu or root.defaults or root.overloads):
        return function
    return lambda a, b: function(a, b)


def _for_gpu(function: FunctionType, frozen: FrozenFunction, is_root: bool) -> Any:
    from numba import cuda

    if is_root and not frozen.defaults:
        return function
    # Numba would ask the driver for a GPU to compile a device function that it does not inline.
    return cuda.jit(function, device=True, inline="never" if _calls_itself(frozen) else "always")


def _calls_itself(frozen: FrozenFunction) -> bool:
    return any(value is frozen for value in (*frozen.globals.values(), *frozen.cells.values()))


def _add_overloads(revival: Revival) -> None:
    done: set[FrozenFunction] = set()
    while pending := [frozen for frozen in revival.functions if frozen not in done]:
        for frozen in pending:
            done.add(frozen)
            for chooser, options in frozen.overloads:
                extending.overload(revival.of(frozen), **options)(revival.of(chooser))
