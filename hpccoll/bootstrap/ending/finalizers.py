"""Runs the finalizers of the program's objects ahead of Python's shutdown.

Shelves, generators and `__del__` methods write their data only then. A rank that waits for the
others still needs the interpreter, but may be killed at any moment.
"""

import ctypes
import gc
import sys
import threading
import time
import traceback
import weakref
from types import ModuleType
from typing import Any

from hpccoll.bootstrap.ending import late_signals, open_files

Namespace = dict[Any, Any]

# The wait goes on using these.
NEEDED_PACKAGES = sys.stdlib_module_names | {
    *("hpccoll", "hpccoll_kernels", "mpi4py"),
    *("cupy", "llvmlite", "numba", "numpy", "torch"),
}
HOLD_NO_FILE = (ModuleType, str, bytes, int, float, type(None))
COLLECTION_SECONDS = 1.0  # for which other threads are kept from running


def run(failure: BaseException | None) -> None:
    """The program and its exit handlers have finished, with `failure` if any."""
    open_files.flush()
    # Python would stop the remaining threads here. One that uses a closed file fails quietly.
    threading.excepthook = lambda _failure: None
    _release_locals(failure, seen=set())
    gc.unfreeze()
    gc.collect()  # as Python does first, which puts owners ahead of what they own
    files = open_files.find_all()  # kept open, since any finalizer may write to them
    _finalize_contents([*_program_namespaces(), late_signals.handlers])
    late_signals.resend_missed()
    open_files.complete(finalizers_will_run=True)
    del files
    _release_main_objects()


def _release_locals(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    traceback.clear_frames(error.__traceback__)
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for linked in (error.__cause__, error.__context__, *members):
        _release_locals(linked, seen)


def _program_namespaces() -> list[Namespace]:
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    return [vars(module) for module in modules if not _is_needed(module)]


def _is_needed(module: ModuleType) -> bool:
    package, _, _ = str(vars(module).get("__name__")).partition(".")
    return package in NEEDED_PACKAGES


class _Contents:
    """Only the garbage collector can release it, since it refers to itself."""

    def __init__(self, namespaces: list[Namespace]) -> None:
        self.copies = [namespace.copy() for namespace in namespaces]
        self.cycle = self


def _finalize_contents(namespaces: list[Namespace]) -> None:
    """Finalize what only these refer to, and free nothing.

    The collector finds the garbage, calls back its weak references, finalizes it, and then spares
    what has become reachable again (PEP 442). So the finalizers find their globals in place.
    """
    contents = _Contents(namespaces)
    address = id(contents)  # a reference would keep it from being garbage

    switch_interval = sys.getswitchinterval()

    def put_back(_reference: object = None) -> None:
        copies = ctypes.cast(address, ctypes.py_object).value.copies
        for namespace, copy in zip(namespaces, copies, strict=True):
            namespace.update(copy)
        sys.setswitchinterval(switch_interval)

    reference = weakref.ref(contents, put_back)
    try:
        sys.setswitchinterval(COLLECTION_SECONDS)  # they would find their globals missing
        time.sleep(switch_interval)  # for those that are waiting for the GIL already
        for namespace in namespaces:
            namespace.clear()
        del contents
        gc.collect()
    finally:
        if reference() is not None:  # another thread was collecting
            put_back()


def _release_main_objects() -> None:
    """Extension types, such as HDF5's and dbm's, close their files only when they are freed."""
    namespace = getattr(sys.modules.get("__main__"), "__dict__", {})
    if late_signals.has_handlers() or _is_used_by_a_thread(namespace):
        return  # they may need any global
    for name in list(namespace):
        if not name.startswith("__") and _may_hold_a_file(namespace.get(name)):
            del namespace[name]
    gc.collect()


def _is_used_by_a_thread(namespace: Namespace) -> bool:
    tops = sys._current_frames()
    del tops[threading.get_ident()]
    frames = [frame for top in tops.values() for frame, _ in traceback.walk_stack(top)]
    return any(frame.f_globals is namespace for frame in frames)


def _may_hold_a_file(value: object) -> bool:
    return not callable(value) and not issubclass(type(value), HOLD_NO_FILE)
