"""Sparse conjugate gradients on an irregular partition, with the same bits on any number of ranks.

    mpiexec -n 3 python examples/sparse_cg.py

The matrix is the Laplacian of a triangulated cloud of points, plus a diagonal. The program fails
unless its solution matches SciPy's. A row's entries keep their order wherever the row lies, so only
the dot products could depend on the partition, and `exact_dot` does not. Needs SciPy.
"""

import hashlib
import sys

import numpy as np
from scipy import sparse, spatial
from scipy.sparse.linalg import spsolve

import hpccoll

POINTS = 3000
SHIFT = 0.05  # of the diagonal, which makes the matrix definite
RESIDUAL_REDUCTION = 1e-12
MOST_ITERATIONS = 1000
LARGEST_ERROR = 1e-9


def problem():
    """Return the points, the matrix and the right-hand side. A real code would read its part."""
    dice = np.random.default_rng(0)
    points = dice.random((POINTS, 2))
    starts, neighbours = spatial.Delaunay(points).vertex_neighbor_vertices
    edges = sparse.csr_array((np.ones(len(neighbours)), neighbours, starts))
    matrix = sparse.diags_array(edges.sum(axis=1) + SHIFT) - edges
    return points, matrix.tocsr(), dice.random(POINTS)


def local_rows(matrix, owned):
    """Return the rows, with columns for the owned ids and then the needed ones, and those ids."""
    rows = matrix[owned]
    needed = np.setdiff1d(rows.indices, owned)
    ids = np.concatenate([owned, needed])
    column_of = np.zeros(POINTS, int)
    column_of[ids] = np.arange(len(ids))
    shape = (len(owned), len(ids))
    return sparse.csr_array((rows.data, column_of[rows.indices], rows.indptr), shape), needed


def solve(world, rows, ghosts, b):
    """Return this rank's part of the solution, and the number of iterations."""
    x, residual = np.zeros_like(b), b.copy()
    with_ghosts = np.zeros(rows.shape[1])
    direction = with_ghosts[: len(b)]
    direction[:] = residual
    halo = ghosts.halo(with_ghosts)
    squared_norm = world.exact_dot(residual, residual)
    goal = squared_norm * RESIDUAL_REDUCTION**2
    for iteration in range(1, MOST_ITERATIONS + 1):
        image = rows @ halo.run()
        step = squared_norm / world.exact_dot(direction, image)
        x += step * direction
        residual -= step * image
        previous, squared_norm = squared_norm, world.exact_dot(residual, residual)
        if squared_norm <= goal:
            return x, iteration
        direction[:] = residual + squared_norm / previous * direction
    sys.exit(f"no convergence in {MOST_ITERATIONS} iterations")


def main():
    world = hpccoll.init()
    points, matrix, b = problem()
    _, nearest_centre = spatial.KDTree(points[: world.size]).query(points)
    owned = np.flatnonzero(nearest_centre == world.rank)
    rows, needed = local_rows(matrix, owned)
    x, iterations = solve(world, rows, hpccoll.Ghosts(world, owned, needed), b[owned])

    whole = np.empty(POINTS)
    whole[world.all_gather(owned, counts="auto")] = world.all_gather(x, counts="auto")
    error = np.abs(whole - spsolve(matrix, b)).max()
    if world.rank == 0:
        digest = hashlib.sha256(whole).hexdigest()[:16]
        print(f"{iterations} iterations, error {error:.2e}, digest {digest}")
    if not error <= LARGEST_ERROR:
        sys.exit("the solution differs from SciPy's")


if __name__ == "__main__":
    main()
