"""Solve Poisson's equation by conjugate gradients, with the same bits on any number of ranks.

    mpiexec -n 4 python examples/poisson.py

It solves -laplacian(u) = f on the unit square, with u = 0 on the boundary, and fails unless the
solution is close to the analytic one. A stencil rounds the same way wherever its cell lies, so only
the dot products could depend on how the grid is divided, and `exact_dot` does not.
"""

import hashlib
import sys

import numpy as np

import hpccoll

POINTS = (61, 47)  # inside the boundary; few numbers of ranks divide them evenly
STEP_Y, STEP_X = (1 / (count + 1) for count in POINTS)
RESIDUAL_REDUCTION = 1e-10
MOST_ITERATIONS = 1000
LARGEST_ERROR = 5e-5  # the stencil is of second order, and this is its error on such a grid
OWNED = np.s_[1:-1, 1:-1]


def problem(block):
    """Return f and the analytic solution. Products round alike everywhere, as `sin` may not."""
    rows, columns = np.mgrid[block]
    y, x = (rows + 1) * STEP_Y, (columns + 1) * STEP_X
    along_y, along_x = y - y * y * y * y, x - x * x * x
    return 12 * y * y * along_x + 6 * x * along_y, along_y * along_x


def negative_laplacian(u):
    twice = 2 * u[OWNED]
    along_y = (twice - u[:-2, 1:-1] - u[2:, 1:-1]) / STEP_Y**2
    along_x = (twice - u[1:-1, :-2] - u[1:-1, 2:]) / STEP_X**2
    return along_y + along_x


def solve(f, world, mesh):
    """Return this rank's block of the solution, and the number of iterations."""
    u, residual = np.zeros_like(f), f.copy()
    direction = np.pad(residual, 1)  # ghosts on the boundary are never written, so they stay 0
    halo = mesh.halo(direction, corners=False)
    squared_norm = world.exact_dot(residual, residual)
    goal = squared_norm * RESIDUAL_REDUCTION**2
    for iteration in range(1, MOST_ITERATIONS + 1):
        halo.run()
        image = negative_laplacian(direction)
        step = squared_norm / world.exact_dot(direction[OWNED], image)
        u += step * direction[OWNED]
        residual -= step * image
        previous, squared_norm = squared_norm, world.exact_dot(residual, residual)
        if squared_norm <= goal:
            return u, iteration
        direction[OWNED] = residual + squared_norm / previous * direction[OWNED]
    sys.exit(f"no convergence in {MOST_ITERATIONS} iterations")


def main():
    world = hpccoll.init()
    with hpccoll.Mesh(world, {"y": -1, "x": -1}) as mesh:
        block = mesh.local_slices(POINTS)
        f, analytic = problem(block)
        u, iterations = solve(f, world, mesh)

    error = world.all_reduce(np.abs(u - analytic).max(), "max")
    blocks = world.gather_object((block, u))
    if world.rank == 0:
        whole = np.empty(POINTS)
        for place, values in blocks:
            whole[place] = values
        digest = hashlib.sha256(whole).hexdigest()[:16]
        print(f"{iterations} iterations, error {error:.2e}, digest {digest}")
    if not error <= LARGEST_ERROR:
        sys.exit("the solution differs from the analytic one")


if __name__ == "__main__":
    main()
