"""Runs the program's finalizers and writes out its files, before the process can be killed.

Shelves, generators and `__del__` methods write their data only then. A rank that waits for the
others still needs the interpreter, but may be killed at any moment.

Python's own shutdown is not enough even when it runs: it skips whatever a live thread refers to.
"""

import contextlib
import ctypes
import gc
import io
import os
import stat
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from hpccoll.bootstrap.ending import program_end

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
    flush()
    # Python would stop the remaining threads here. One that uses a closed file fails quietly.
    threading.excepthook = lambda _failure: None
    _release_locals(failure, seen=set())
    gc.unfreeze()
    gc.collect()  # as Python does first, which puts owners ahead of what they own
    files = find_all()  # kept open, since any finalizer may write to them
    _finalize_contents([*_program_namespaces(), program_end.handlers])
    program_end.resend_missed()
    complete(finalizers_will_run=True)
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
    if program_end.has_handlers() or _is_used_by_a_thread(namespace):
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


BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
# These are unreadable until they are closed. An archive may lie in a compressed stream.
ARCHIVES = {"zipfile": "ZipFile", "tarfile": "TarFile"}
COMPRESSED = {
    "gzip": "GzipFile",
    "bz2": "BZ2File",
    "lzma": "LZMAFile",
    "compression.zstd": "ZstdFile",
}


def flush() -> None:
    """The program can go on using its files."""
    for stream in (sys.stdout, sys.stderr):
        with _skipping_unusable():
            stream.flush()
    for file in _instances_of(BUFFERED):
        with _skipping_unusable():
            if _is_written_to_disk(file):
                file.flush()
    ctypes.CDLL(None).fflush(None)


def find_all() -> list[Any]:
    """Return the files that this module can write out."""
    return _instances_of((*BUFFERED, io.FileIO, *_loaded(ARCHIVES), *_loaded(COMPRESSED)))


def complete(*, finalizers_will_run: bool) -> None:
    """Also close the files that need a trailer, unless a finalizer may have more to write."""
    _close(_loaded(ARCHIVES), finalizers_will_run)
    close_compressed(finalizers_will_run)


def close_compressed(finalizers_will_run: bool = True) -> None:
    flush()
    if _close(_loaded(COMPRESSED), finalizers_will_run):
        flush()  # the files under them


def _close(classes: tuple[type, ...], finalizers_will_run: bool) -> bool:
    """Return whether there were any such files."""
    unfinished = _instances_of(classes) if classes else []
    if not unfinished:
        return False
    left_open = _held_for_finalizers() if finalizers_will_run else set()
    for file in unfinished:
        if id(file) not in left_open:
            with _skipping_unusable():
                file.close()
    return True


def _loaded(classes: dict[str, str]) -> tuple[type, ...]:
    modules = {name: sys.modules.get(name) for name in classes}
    return tuple(getattr(module, classes[name]) for name, module in modules.items() if module)


def _instances_of(classes: tuple[type, ...]) -> list[Any]:
    objects = gc.get_objects()
    # `isinstance` would read `__class__`, which runs the code of proxies and lazy modules.
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, classes)}
    return [each for each in objects if type(each) in kinds]


def _is_written_to_disk(file: io.IOBase) -> bool:
    """Flushing a pipe or a socket could block."""
    return file.writable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode)


def _held_for_finalizers() -> set[int]:
    """Return the ids of the attributes of objects whose `__del__` has yet to run, bar files."""
    objects = gc.get_objects()
    files = (io.IOBase, *_loaded(ARCHIVES))
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    owners = {kind for kind in kinds if kind.__dictoffset__ and not issubclass(kind, files)}
    waiting = [each for each in objects if type(each) in owners and not gc.is_finalized(each)]
    held = [value for each in waiting for value in vars(each).values()]
    held += [text.buffer for text in held if type(text) is io.TextIOWrapper]
    return set(map(id, held))


@contextlib.contextmanager
def _skipping_unusable() -> Iterator[None]:
    """One file that is closed, half made or on a full disk must not cost the others their data."""
    try:
        yield
    except TimeoutError:  # from a signal handler
        raise
    except (AttributeError, NotImplementedError, OSError, ValueError):
        pass
