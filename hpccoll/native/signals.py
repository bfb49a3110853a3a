"""Defers Python's signal handlers while hpccoll's own Python code runs.

A handler may raise, or call hpccoll, between any two bytecodes of the main thread, and queues and
locks cannot be kept whole at all of those. Blocking the signals would not help: another thread
would take them, and Python would still run the handlers here. So for the length of a call each
handler is replaced by one that only notes its signal. Compiled code needs none of this.
"""

import _signal  # type: ignore[import-not-found]  # `signal` adds microseconds to each look-up
import _thread
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeAlias, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Handler: TypeAlias = Callable[[int, FrameType | None], object]

SIGNALS = tuple(_signal.valid_signals())
SIGACTION_BYTES = 256  # more than any libc's struct
AFTER_FINALIZER_SECONDS = 0.005

_sigaction = ctypes.PyDLL(None).sigaction


class _Deferral:
    """The main thread's state."""

    def __init__(self) -> None:
        self.is_active = False
        self.is_interruptible = False
        self.pending: dict[int, Callable[[], object]] = {}
        self._handlers: list[object] = []
        self._substitutes: list[_Substitute] = []

    def begin(self) -> None:
        handlers = list(map(_signal.getsignal, SIGNALS))
        if handlers != self._handlers:
            numbered = zip(SIGNALS, handlers, strict=True)
            self._substitutes = [_Substitute(*each) for each in numbered if callable(each[1])]
            self._handlers = handlers
        for substitute in self._substitutes:
            substitute.replace(substitute.handler, substitute)
        self.is_active = True

    def end(self) -> None:
        """Clear `is_active` first, with no call in between at which a handler could raise."""
        try:
            for substitute in self._substitutes:
                substitute.replace(substitute, substitute.handler)
        finally:
            # Taken all at once: from here on a handler may run, and make calls of its own.
            pending, self.pending = self.pending, {}
            _run_in_order(pending)


def _run_in_order(handlers: dict[int, Callable[[], object]]) -> None:
    if handlers:
        try:
            handlers.pop(min(handlers))()
        finally:
            _run_in_order(handlers)


class _Substitute:
    """Outside a deferral it calls the program's handler, so one left behind does no harm."""

    def __init__(self, number: int, handler: Handler) -> None:
        self.handler: Handler = handler.handler if isinstance(handler, _Substitute) else handler
        self._number = number
        self._action = ctypes.create_string_buffer(SIGACTION_BYTES)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _deferral.is_active:
            _deferral.pending[number] = functools.partial(self.handler, number, frame)
        else:
            self.handler(number, frame)

    def replace(self, old: Handler, new: Handler) -> None:
        """Keep the kernel's settings: `siginterrupt`, and any handler that C code has installed."""
        if _signal.getsignal(self._number) is old:
            _sigaction(self._number, None, self._action)
            _signal.signal(self._number, new)
            _sigaction(self._number, self._action, None)


_deferral = _Deferral()
os.register_at_fork(after_in_child=_deferral.__init__)  # type: ignore[misc]


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def deferred(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run handlers only where `function` waits, and when it ends."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if _deferral.is_active or not is_main_thread():
            return function(*args, **kwargs)
        try:
            _deferral.begin()
            _deferral.is_interruptible = True
            return function(*args, **kwargs)
        finally:
            _deferral.is_active = False
            _deferral.end()

    return call


def deferred_to_end(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run handlers only when `function` ends, as if it were written in C."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not is_main_thread():
            return function(*args, **kwargs)
        was_interruptible, _deferral.is_interruptible = _deferral.is_interruptible, False
        try:
            return function(*args, **kwargs)
        finally:
            _deferral.is_interruptible = was_interruptible

    return deferred(call)


def finalize(function: Callable[[], Any]) -> None:
    """Python drops what a finalizer raises, so signals that come during one are sent again."""
    _finalize(function, is_outermost=not _deferral.is_active and is_main_thread())


@deferred_to_end
def _finalize(function: Callable[[], Any], is_outermost: bool) -> None:
    function()
    while is_outermost and _deferral.pending:
        number, _ = _deferral.pending.popitem()
        threading.Timer(AFTER_FINALIZER_SECONDS, _thread.interrupt_main, [number]).start()


def are_due() -> bool:
    """Return whether the calling wait should make way for handlers."""
    return bool(_deferral.pending) and _deferral.is_interruptible and is_main_thread()


def run_handlers() -> None:
    """The caller holds no lock, and leaves nothing half updated."""
    try:
        _deferral.is_active = False
        _deferral.end()
    finally:
        _deferral.begin()
        _deferral.is_interruptible = True
