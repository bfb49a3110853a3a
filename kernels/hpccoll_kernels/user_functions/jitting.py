"""Hands a snapshot's functions to Numba."""

import contextlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numba
from numba import extending
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

from hpccoll_kernels.user_functions.decorations import UNDECORATED
from hpccoll_kernels.user_functions.revival import Revival
from hpccoll_kernels.user_functions.snapshot import FrozenFunction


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
        if frozen.overloads:
            return function
        if not is_for_cpu:  # for any other kind of function, Numba would ask the driver for a GPU
            return extending.register_jitable(function)
        if frozen is root:
            return numba.njit(function, error_model=error_model)
        if frozen.jit is UNDECORATED and not _calls_itself(frozen):
            return extending.register_jitable(function)  # an overload may call it from Python
        return numba.njit(function, locals=frozen.jit.local_types, **frozen.jit.options)

    revival = Revival(decorate)
    function = revival.of(root)
    _add_overloads(revival)
    for frozen, dispatcher in revival.functions.items():
        if is_for_cpu and frozen.jit.signatures:
            for signature in frozen.jit.signatures:
                dispatcher.compile(signature)
            dispatcher.disable_compile()
    return lambda a, b: function(a, b)


def _calls_itself(frozen: FrozenFunction) -> bool:
    return any(value is frozen for value in (*frozen.globals.values(), *frozen.cells.values()))


def _add_overloads(revival: Revival) -> None:
    done: set[FrozenFunction] = set()
    while pending := [frozen for frozen in revival.functions if frozen not in done]:
        for frozen in pending:
            done.add(frozen)
            for chooser, options in frozen.overloads:
                extending.overload(revival.of(frozen), **options)(revival.of(chooser))
