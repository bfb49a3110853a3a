"""Where the compiled engine's functions are, and MPI's."""

import ctypes
import importlib
from functools import cache
from pathlib import Path
from typing import Any

from mpi4py import MPI

from hpccoll.engine.layout import Mpi
from hpccoll_kernels import native

_HERE = Path(__file__).parent
SOURCES = (_HERE / "compiled", _HERE / "trace_format.py", *sorted(_HERE.glob("*layout.py")))


def address_of(module: str, function: str) -> int:
    """Return a function of the package `compiled`, as C code."""

    def build() -> Any:
        from hpccoll.engine.compiled import machine

        source = importlib.import_module(f"{machine.__package__}.{module}")
        return machine.export(getattr(source, function))

    return native.load(f"{module}_{function}", SOURCES, build)


def run_address() -> int:
    return address_of("loop", "run")


def transfers_address() -> int:
    return address_of("transfers", "advance")


@cache
def _mpi_function(name: str) -> int:
    # A look-up in mpi4py's extension module also searches the MPI library that it is linked to.
    function = ctypes.CDLL(MPI.__file__)[name]
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def mpi_bindings(comm: MPI.Intracomm, status_address: int) -> Mpi:
    return Mpi(
        isend=_mpi_function("MPI_Isend"),
        issend=_mpi_function("MPI_Issend"),
        irecv=_mpi_function("MPI_Irecv"),
        test=_mpi_function("MPI_Test"),
        iprobe=_mpi_function("MPI_Iprobe"),
        comm=comm.handle,
        byte=MPI.BYTE.handle,
        any_source=MPI.ANY_SOURCE,
        status=status_address,
    )
