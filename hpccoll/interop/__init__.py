"""Speeds up programs that are written for mpi4py. Importing it does not start MPI."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from mpi4py import MPI

Comm = TypeVar("Comm", bound="MPI.Comm")


def accelerate(comm: Comm) -> Comm:
    """Return a communicator of `comm`'s class, on the same handle, with faster collectives.

    It takes over the blocking collectives, with mpi4py's meaning, once they have been used enough
    to repay the set-up. So do the communicators derived from it. This call is local, but all ranks
    must then make those calls through an accelerated communicator.
    """
    from hpccoll.interop.mpi4py import communicator, setup

    setup.read_config()  # a bad one is reported now, and not in some later collective
    return communicator.accelerated(comm)
