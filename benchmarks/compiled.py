"""Compares an 8-byte all-reduce from compiled code with mpi4py's `Allreduce` from Python.

mpiexec -n 2 python benchmarks/compiled.py
"""

import numba
import numpy as np
from duel import duel, print_row
from mpi4py import MPI

import hpccoll
from hpccoll.bootstrap.launchers import library_name

CALLS = 1000


@numba.njit
def compiled_loop(group: hpccoll.ProcessGroup, x: np.ndarray, out: np.ndarray) -> None:
    for _ in range(CALLS):
        group.all_reduce(x, out=out)


def python_loop(comm: MPI.Comm, x: np.ndarray, out: np.ndarray) -> None:
    for _ in range(CALLS):
        comm.Allreduce(x, out)


def main() -> None:
    world = hpccoll.init()
    x, out = np.ones(1), np.zeros(1)
    compiled_loop(world, x, out)
    if out[0] != world.size:
        raise SystemExit("the compiled all-reduce is wrong")
    loops = [lambda _: compiled_loop(world, x, out), lambda _: python_loop(world.comm, x, out)]
    print_row(library_name(), [[seconds / CALLS for seconds in duel(loops, samples=201)]])


if __name__ == "__main__":
    main()
