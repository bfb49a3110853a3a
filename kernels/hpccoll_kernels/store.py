"""The compile cache's files: safe for many ranks at once, on any file system or on none."""

import contextlib
import errno
import hashlib
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

DIRECTORY_VARIABLE = "HPCCOLL_CACHE_DIR"
CHECKSUM_BYTES = hashlib.sha256().digest_size
LONGEST_WAIT_SECONDS = 60.0  # after this, a compiler that holds the lock is presumed stuck
POLL_SECONDS = 0.02


def directory() -> Path:
    if chosen := os.environ.get(DIRECTORY_VARIABLE):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "hpccoll")


def fetch(file_name: str, make: Callable[[], bytes]) -> bytes:
    """Return the cached content of `file_name`. If there is none, one process per node makes it."""
    path = directory() / file_name
    if content := _read(path):
        return content
    if not _is_writable(path.parent):
        return make()
    with _node_lock(path):
        if content := _read(path):
            return content
        content = make()
        _publish(path, content)
        return content


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def _publish(path: Path, content: bytes) -> None:
    # A full disk costs the next run a compilation, and must not fail this one.
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(path)


@contextlib.contextmanager
def _node_lock(path: Path) -> Iterator[None]:
    """Hold a name in the abstract socket namespace, where nothing is ever sent.

    Unlike a file lock it works beside any file system, and spans exactly one node.
    """
    name = b"\0hpccoll-" + hashlib.sha256(os.fsencode(path)).hexdigest().encode()
    deadline = time.monotonic() + LONGEST_WAIT_SECONDS
    with socket.socket(socket.AF_UNIX) as holder:
        while _is_taken(holder, name) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        yield


def _is_taken(holder: socket.socket, name: bytes) -> bool:
    try:
        holder.bind(name)
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False
