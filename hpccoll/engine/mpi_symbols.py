"""Finds the C functions that mpi4py's own calls reach."""

import ctypes
from functools import cache

from mpi4py import MPI

from hpccoll.engine.dynamic_linker import file_holding, files_loaded_after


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
