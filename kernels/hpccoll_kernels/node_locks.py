"""Locks among one user's processes on a node: names in the abstract socket namespace.

Unlike a file lock, one works beside any file system and spans exactly one node. Nothing is ever
sent, and a lock is released when its process ends.
"""

import errno
import hashlib
import os
import socket
from typing import Self

from hpccoll_kernels.os_errors import ignoring_os_errors


class NodeLock:
    def __init__(self, name: str) -> None:
        digest = hashlib.sha256(os.fsencode(name)).hexdigest()
        self._address = f"\0hpccoll-{os.geteuid()}-{digest}"
        self._socket: socket.socket | None = None

    @classmethod
    def of_job(cls, name: str) -> Self:
        """Return a lock among a job's ranks on this node, which have one launcher as parent."""
        return cls(f"{name} under {os.getppid()}")

    def try_to_take(self) -> bool:
        """Return whether the caller may go ahead, as all may where the system gives no socket."""
        try:
            self._socket = self._socket or socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            if not self._socket.getsockname():
                self._socket.bind(self._address)
        except OSError as error:
            if error.errno is None:
                raise
            return error.errno != errno.EADDRINUSE
        return True

    def is_held(self) -> bool:
        with ignoring_os_errors(), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            probe.connect(self._address)
            return True
        return False

    def release(self) -> None:
        if self._socket is not None:
            self._socket.close()
