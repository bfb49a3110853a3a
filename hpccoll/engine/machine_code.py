"""Where the compiled engine's functions are, and MPI's."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

from mpi4py import MPI

from hpccoll.engine.layout import Mpi
from hpccoll_kernels import native

_HERE = Path(__file__).parent
SOURCES = (_HERE / "compiled", _HERE / "trace_format.py", *sorted(_HERE.glob("*layout.py")))


def run_address() -> int:
    def build() -> Any:
        from hpccoll.engine.compiled import loop, machine

        return machine.export(loop.run)

    return native.load("engine", SOURCES, build)


def entry_address(name: str) -> int:
    def build() -> Any:
        from hpccoll.engine.compiled import entry, machine

        return machine.export(getattr(entry, name))

    return native.load(name, SOURCES, build)


@cache
def _mpi_function(name: str) -> int:
    # A look-up in mpi4py's extension module also searches the MPI library that it is linked to.
    function = ctypes.CDLL(MPI.__file__)[name]
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def mpi_bindings(comm: MPI.Intracomm, status_address: int) -> Mpi:
    return Mpi(
        isend=_mpi_function("MPI_Isend"),
        irecv=_mpi_function("MPI_Irecv"),
        test=_mpi_function("MPI_Test"),
        iprobe=_mpi_function("MPI_Iprobe"),
        comm=comm.handle,
        byte=MPI.BYTE.handle,
        any_source=MPI.ANY_SOURCE,
        status=status_address,
    )
