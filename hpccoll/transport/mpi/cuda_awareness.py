"""Whether the loaded MPI takes device pointers. Guessing yes would crash, so unknown means no."""

import ctypes
import os
from functools import cache

from mpi4py import MPI

from hpccoll.transport.mpi import symbols

# Libraries that have no query, or whose query ignores the variable that switches support on.
SWITCH_OF_LIBRARY = {
    "CRAY MPICH": "MPICH_GPU_SUPPORT_ENABLED",
    "MVAPICH2": "MV2_USE_CUDA",
    "INTEL(R) MPI": "I_MPI_OFFLOAD",
}
# Earlier versions answer for their build, even when their transport cannot take device memory.
FIRST_TRUTHFUL_OPEN_MPI = (5,)


@cache
def mpi_is_cuda_aware() -> bool:
    banner = MPI.Get_library_version().upper()
    for library, variable in SWITCH_OF_LIBRARY.items():
        if library in banner:
            switch = os.environ.get(variable, "").strip()
            return switch.isdigit() and int(switch) > 0
    name, version = MPI.get_vendor()
    if name == "Open MPI" and version < FIRST_TRUTHFUL_OPEN_MPI:
        return False
    query = symbols.address_of("MPIX_Query_cuda_support")
    return bool(query) and ctypes.CFUNCTYPE(ctypes.c_int)(query)() == 1
