"""The system calls that Python's own library lacks, or wraps in a way that does not fit."""

import ctypes
import errno
import mmap
import os
import weakref
from functools import cache

from hpccoll.native.layout import IoVector

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_MAP_FAILED = -1
_MFD_CLOEXEC = 1


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def memfd_create(name: bytes) -> int:
    """Pythons that were built against an old C library, as conda's are, have none in `os`."""
    try:
        descriptor: int = _libc.memfd_create(name, _MFD_CLOEXEC)
    except AttributeError:
        raise os_error(errno.ENOSYS) from None
    if descriptor < 0:
        raise os_error(ctypes.get_errno())
    return descriptor


def namespaces() -> tuple[str, ...]:
    """Name this process's PID and user namespaces, unless /proc is hidden."""
    try:
        return tuple(os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "user"))
    except (FileNotFoundError, PermissionError):
        return ()


class Mapping:
    """A shared mapping of a file. Unlike `mmap.mmap`, it holds no file descriptor."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        length = ctypes.c_size_t(nbytes)
        offset = ctypes.c_int64(0)
        self.address: int = _libc.mmap(
            None, length, protection, mmap.MAP_SHARED, descriptor, offset
        )
        if self.address == _MAP_FAILED:
            raise os_error(ctypes.get_errno())
        unmap = weakref.finalize(self, _libc.munmap, ctypes.c_void_p(self.address), length)
        unmap.atexit = False  # other exit handlers may still use it

    def discard(self, offset: int, nbytes: int) -> None:
        """Give a range's pages back to the system, in every process that maps them."""
        start = ctypes.c_void_p(self.address + offset)
        _libc.madvise(start, ctypes.c_size_t(nbytes), mmap.MADV_REMOVE)


@cache
def has_split_last_level_cache() -> bool:
    """AMD's cores share it in small clusters. A virtual machine hides that, but not the make."""
    try:
        with open("/proc/cpuinfo") as lines:
            return "AuthenticAMD" in next((line for line in lines if "vendor_id" in line), "")
    except OSError:
        return False


def can_reach(pid: int, address: int, expected: bytes) -> bool:
    """Return whether this process may read another's memory, which holds `expected`."""
    seen = ctypes.create_string_buffer(len(expected))
    here = ctypes.byref(IoVector(ctypes.addressof(seen), len(expected)))
    there = ctypes.byref(IoVector(address, len(expected)))
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    _libc.process_vm_readv(pid, here, one, there, one, no_flags)
    return seen.raw == expected  # in another PID namespace, the number names a stranger
