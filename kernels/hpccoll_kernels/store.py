"""The compile cache's files: safe for many ranks at once, on any file system or on none."""

import contextlib
import hashlib
import os
import stat
import threading
import time
from collections.abc import Callable
from pathlib import Path

from hpccoll_kernels import cache_folder, notices
from hpccoll_kernels.cache_folder import DIRECTORY_VARIABLE, UntrustedError, directory
from hpccoll_kernels.node_locks import NodeLock
from hpccoll_kernels.os_errors import ignoring_os_errors

__all__ = ["DIRECTORY_VARIABLE", "REMEDY", "directory", "fetch"]

CHECKSUM_BYTES = hashlib.sha256().digest_size
LONGEST_WAIT_SECONDS = 60.0  # after this, a compiler that holds the lock is presumed stuck
PRIVATE_FILE = 0o600
DRAFT_NAME_BYTES = 8
REMEDY = f"Set {DIRECTORY_VARIABLE} to a folder that only you can write to, parents included."

_makers: set[int] = set()  # the threads that are making a file


def fetch(file_name: str, make: Callable[[], bytes], waits: bool = True) -> bytes:
    """Return the cached content of `file_name`. If there is none, one process per node makes it.

    The others wait for that one, or else get no bytes.
    """
    with contextlib.ExitStack() as stack:
        entry = _find_entry(file_name, stack)
        if entry is None:
            return make()
        if content := entry.read():
            return content
        # A signal handler must not wait for a lock that the code it interrupted may hold.
        thread = threading.get_ident()
        if thread not in _makers and entry.is_writable():
            stack.callback(_makers.discard, thread)
            _makers.add(thread)
            lock = NodeLock(str(entry.path))
            stack.callback(lock.release)
            if not (waits or lock.try_to_take()):
                return b""
            if content := _wait_for(entry, lock):
                return content
        content = make()
        entry.publish(content)
        return content


class _Entry:
    """A file of the cache, in the open `folder`."""

    def __init__(self, path: Path, folder: int) -> None:
        self.path = path
        self._folder = folder

    def read(self) -> bytes | None:
        stored = b""
        try:
            with ignoring_os_errors(), open(self.path.name, "rb", opener=self._open) as file:
                status = os.fstat(file.fileno())
                cache_folder.check_private(self.path, status)
                stored = file.read() if stat.S_ISREG(status.st_mode) else b""
        except UntrustedError as error:
            message = f"{error}, so it is compiled anew. Keep the compile cache's files private."
            notices.say_once("untrusted file", message)
        checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
        return content if self._checksum(content) == checksum else None

    def is_writable(self) -> bool:
        return os.access(os.curdir, os.W_OK, dir_fd=self._folder)

    def publish(self, content: bytes) -> None:
        draft = f"{self.path.name}.{os.urandom(DRAFT_NAME_BYTES).hex()}"
        try:
            # A full disk costs the next run a compilation, and must not fail this one.
            with ignoring_os_errors():
                with open(draft, "xb", opener=self._open) as file:
                    os.fchmod(file.fileno(), PRIVATE_FILE)  # whatever the umask
                    file.write(self._checksum(content) + content)
                os.replace(draft, self.path.name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        finally:
            with ignoring_os_errors():
                os.unlink(draft, dir_fd=self._folder)

    def _open(self, name: str, flags: int) -> int:
        """Follow no link, and wait for no pipe."""
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
        return os.open(name, flags, PRIVATE_FILE, dir_fd=self._folder)

    def _checksum(self, content: bytes) -> bytes:
        """It covers the name, so that a file is valid as no other."""
        return hashlib.sha256(os.fsencode(self.path.name) + b"\0" + content).digest()


def _find_entry(file_name: str, stack: contextlib.ExitStack) -> _Entry | None:
    """Return None if there is no cache to use. `stack` closes its folder."""
    folder = directory()
    try:
        with ignoring_os_errors():
            descriptor = stack.enter_context(cache_folder.opened(folder))
            return _Entry(folder.absolute() / file_name, descriptor)
    except UntrustedError as error:
        message = f"the compile cache is not used, so every run compiles: {error}. {REMEDY}"
        notices.say_once("untrusted folder", message)
    return None


def _wait_for(entry: _Entry, lock: NodeLock) -> bytes | None:
    """Sleep until another process has made the file, or it is this one's turn to."""
    deadline = time.monotonic() + LONGEST_WAIT_SECONDS
    while not lock.try_to_take() and time.monotonic() < deadline:
        time.sleep(notices.POLL_SECONDS)
        if content := entry.read():
            return content
    return entry.read()
