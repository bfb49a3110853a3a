"""Solves a least-squares problem again and again with pylops-mpi. `programs.py` times it.

mpiexec -n 2 python benchmarks/least_squares.py --steps 200
"""

import argparse
import sys

import numpy as np
import pylops
import pylops_mpi
from mpi4py import MPI

ROWS, COLUMNS = 400, 200  # of each rank's block
STEPS_PER_SOLVE = 100
TOLERANCE = 1e-8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS_PER_SOLVE)
    solves, world = max(parser.parse_args().steps // STEPS_PER_SOLVE, 1), MPI.COMM_WORLD
    rng = np.random.default_rng(world.rank)
    operator = pylops_mpi.MPIBlockDiag([pylops.MatrixMult(rng.normal(size=(ROWS, COLUMNS)))])
    truth = pylops_mpi.DistributedArray(COLUMNS * world.size)
    for _ in range(solves):
        truth[:] = rng.normal(size=COLUMNS)
        start = truth.zeros_like()
        found, *_ = pylops_mpi.cgls(operator, operator @ truth, start, niter=STEPS_PER_SOLVE, tol=0)
        if not (found - truth).norm() < TOLERANCE:
            sys.exit("that is not the solution")


if __name__ == "__main__":
    main()
