"""Holds one node's namespaces open until its standard input closes, then empties them.

The namespaces have no names, so the kernel removes them, with their interfaces and mounts, when
their last process ends. The input closes however the rig's owner ends, even by SIGKILL.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

READY = "ready"
CLONE_NEWNS, CLONE_NEWUTS, CLONE_NEWNET = 0x0002_0000, 0x0400_0000, 0x4000_0000
POLL_SECONDS = 0.01


def network_namespace(pid):
    """None once the process has ended, or if it is not ours to look at."""
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        return None


def processes_in(namespace):
    pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
    return {pid for pid in pids if network_namespace(pid) == namespace}


def enter_new_namespaces():
    libc = ctypes.CDLL(None, use_errno=True)  # os.unshare needs Python 3.12
    if libc.unshare(CLONE_NEWNS | CLONE_NEWUTS | CLONE_NEWNET) != 0:
        sys.exit(f"making namespaces needs CAP_SYS_ADMIN: {os.strerror(ctypes.get_errno())}")


def end_other_processes():
    """The namespace is this process's own making, so only the rig has put processes in it."""
    namespace = os.readlink("/proc/self/ns/net")
    while others := processes_in(namespace) - {os.getpid()}:
        for pid in others:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(POLL_SECONDS)


def main():
    enter_new_namespaces()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        print(READY, flush=True)
        sys.stdin.read()
    finally:
        end_other_processes()


if __name__ == "__main__":
    main()
