"""Writes out the program's open files, in a process that may be killed before Python closes them.

Python's own shutdown is not enough even when it runs: it skips whatever a live thread refers to.
"""

import contextlib
import ctypes
import gc
import io
import os
import stat
import sys
from collections.abc import Iterator
from typing import Any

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
