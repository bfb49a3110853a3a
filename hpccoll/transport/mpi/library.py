"""The loaded MPI: the C functions that mpi4py's calls reach, and whether they take GPU memory."""

import ctypes
import os
from collections.abc import Iterator
from functools import cache

from mpi4py import MPI

from hpccoll.native.layout import Mpi
from hpccoll.native.mpi import endless_request

_libc = ctypes.CDLL(None)
_RTLD_DI_LINKMAP = 2


class _SymbolInfo(ctypes.Structure):
    """The C library's `Dl_info`."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("file_address", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("symbol_address", ctypes.c_void_p),
    )


class _LinkMap(ctypes.Structure):
    """The start of the C library's `link_map`, a list of files in the order of their loading."""

    _fields_ = (
        ("offset", ctypes.c_void_p),
        ("file", ctypes.c_char_p),
        ("dynamic_section", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


def file_holding(address: int) -> str:
    info = _SymbolInfo()
    _libc.dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    return os.fsdecode(info.file)


def files_loaded_after(library: ctypes.CDLL) -> Iterator[str]:
    own = ctypes.POINTER(_LinkMap)()
    _libc.dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(own))
    entry = own.contents
    while entry.next:
        entry = _LinkMap.from_address(entry.next)
        yield os.fsdecode(entry.file)


@cache
def address_of(name: str) -> int:
    """Search as the dynamic linker did for mpi4py: the process first, then its MPI library.

    So a preloaded PMPI profiler sees our calls. What the process has loaded since is passed over:
    it may be another MPI, or a serial program's stubs, and mpi4py is not bound to it.
    Returns 0 if there is no such function.
    """
    extension = ctypes.CDLL(MPI.__file__)
    in_process = _look_up(ctypes.CDLL(None), name)
    if in_process and file_holding(in_process) not in files_loaded_after(extension):
        return in_process
    return _look_up(extension, name)  # this also searches the libraries that it is linked to


def _look_up(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0


def mpi_bindings(comm: MPI.Intracomm, status_address: int) -> Mpi:
    return Mpi(
        isend=address_of("MPI_Isend"),
        issend=address_of("MPI_Issend"),
        irecv=address_of("MPI_Irecv"),
        test=address_of("MPI_Test"),
        iprobe=address_of("MPI_Iprobe"),
        get_status=address_of("MPI_Request_get_status"),
        comm=comm.handle,
        byte=MPI.BYTE.handle,
        endless_request=endless_request().handle,
        status=status_address,
    )


# Libraries that have no query, or whose query ignores the variable that switches support on.
SWITCH_OF_LIBRARY = {
    "CRAY MPICH": "MPICH_GPU_SUPPORT_ENABLED",
    "MVAPICH2": "MV2_USE_CUDA",
}
# Earlier versions answer for their build, even when their transport cannot take device memory.
FIRST_TRUTHFUL_OPEN_MPI = (5,)


@cache
def mpi_is_cuda_aware() -> bool | None:
    """Return None if it does not say. Guessing yes would crash."""
    banner = MPI.Get_library_version().upper()
    for library, variable in SWITCH_OF_LIBRARY.items():
        if library in banner:
            switch = os.environ.get(variable, "").strip()
            return switch.isdigit() and int(switch) > 0
    name, version = MPI.get_vendor()
    if name == "Open MPI" and version < FIRST_TRUTHFUL_OPEN_MPI:
        return None
    query = address_of("MPIX_Query_cuda_support")
    return ctypes.CFUNCTYPE(ctypes.c_int)(query)() == 1 if query else None
