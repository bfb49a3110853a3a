"""Where the compiled engine's functions are, and MPI's."""

from pathlib import Path

from mpi4py import MPI

from hpccoll.engine import mpi_symbols
from hpccoll.engine.layout import Mpi
from hpccoll.engine.polling import endless_request
from hpccoll_kernels import native

_HERE = Path(__file__).parent
SOURCES = (_HERE / "compiled", _HERE / "trace_format.py", *sorted(_HERE.glob("*layout.py")))
BUILD = f"{__package__}.compiled.exports:build"


def address_of(module: str, function: str) -> int:
    """Return a function of the package `compiled`, as C code."""
    source = f"{__package__}.compiled.{module}"
    return native.load(f"{module}_{function}", SOURCES, BUILD, source, function)


def run_address() -> int:
    return address_of("loop", "run")


def transfers_address() -> int:
    return address_of("transfers", "advance")


def mpi_bindings(comm: MPI.Intracomm, status_address: int) -> Mpi:
    return Mpi(
        isend=mpi_symbols.address_of("MPI_Isend"),
        issend=mpi_symbols.address_of("MPI_Issend"),
        irecv=mpi_symbols.address_of("MPI_Irecv"),
        test=mpi_symbols.address_of("MPI_Test"),
        iprobe=mpi_symbols.address_of("MPI_Iprobe"),
        get_status=mpi_symbols.address_of("MPI_Request_get_status"),
        comm=comm.handle,
        byte=MPI.BYTE.handle,
        endless_request=endless_request().handle,
        status=status_address,
    )
