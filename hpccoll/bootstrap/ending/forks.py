"""Lets a forked child exit as Python would, but without finalizing its parent's MPI.

mpi4py finalizes MPI once the interpreter has shut down, and has no switch for that after its
import. It does ask MPI_Initialized first, so in an exiting child that call is made to do nothing.
"""

import atexit
import ctypes
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpi4py import MPI

from hpccoll.bootstrap.ending import finalizers, program_end

ALL_STREAMS = 0  # the null pointer, to fflush
POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


class _AfterExitHandlers:
    """Python releases a handler's argument once all have run, or when it discards them."""

    is_exiting = False

    def note_exit(self) -> None:
        self.is_exiting = True

    def __del__(self) -> None:
        if self.is_exiting:
            _hide_mpi_from_mpi4py()
            # Python's shutdown may close a file before the compressed stream that writes to it.
            finalizers.close_compressed()


def detach_from_mpi() -> None:
    """Call it in the child."""
    if MPI.Is_finalized() or not MPI.Is_initialized():
        return
    atexit.unregister(MPI.Finalize)
    atexit.register(_AfterExitHandlers.note_exit, _AfterExitHandlers())
    _skip_inherited_c_handlers()


def _skip_inherited_c_handlers() -> None:
    """Those of MPI's network libraries would release devices and files that the parent uses."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's, whose handlers are given the status
        libc.on_exit(libc._exit, None)
        program_end.call_at_c_exit("fflush", ALL_STREAMS)


def _hide_mpi_from_mpi4py() -> None:
    """Rebind MPI_Initialized, in mpi4py alone, to a function that leaves the flag at false."""
    libc = ctypes.CDLL(None)
    # A preloaded profiler's definition comes before MPI's own.
    library = libc if hasattr(libc, "MPI_Initialized") else ctypes.CDLL(MPI.__file__)
    for slot in _slots_holding(_address_of(library.MPI_Initialized)):
        page = ctypes.c_void_p(slot - slot % mmap.PAGESIZE)
        if libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE) == 0:
            ctypes.c_void_p.from_address(slot).value = _address_of(libc.getpid)


def _slots_holding(pointer: int | None) -> Iterator[int]:
    """Search the data of mpi4py's extension module, which includes its global offset table."""
    extension = os.path.realpath(MPI.__file__)
    for mapping in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        addresses, permissions, *_ = mapping.split()
        if extension in mapping and permissions in ("r--p", "rw-p"):
            start, end = (int(address, 16) for address in addresses.split("-"))
            words = memoryview(ctypes.string_at(start, end - start)).cast("P")
            yield from (
                start + i * POINTER_BYTES for i, word in enumerate(words) if word == pointer
            )


def _address_of(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value
