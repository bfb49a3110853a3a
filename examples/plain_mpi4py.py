"""Heat in a square plate with one hot edge, by Jacobi iteration, in nothing but mpi4py and NumPy.

mpiexec -n 4 python examples/plain_mpi4py.py --points 48
"""

import argparse

import numpy as np
from mpi4py import MPI

HOT = 100.0
STEPS_PER_LINE = 250


def read_settings(comm):
    settings = None
    if comm.rank == 0:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--points", type=int, default=32, help="along each edge")
        parser.add_argument("--tolerance", type=float, default=1e-3, help="on a step's change")
        try:
            settings = parser.parse_args()
        except SystemExit as stop:  # the other ranks must hear of it too
            settings = stop
    settings = comm.bcast(settings)
    if isinstance(settings, SystemExit):
        raise settings
    return settings


def exchange_ghosts(grid, u):
    for axis, lines in enumerate((u, u.T)):
        before, after = grid.Shift(axis, 1)
        for sent, dest, ghost, source in ((1, before, -1, after), (-2, after, 0, before)):
            received = lines[ghost].copy()  # an edge of the plate keeps its value
            grid.Sendrecv(lines[sent].copy(), dest, recvbuf=received, source=source)
            lines[ghost] = received


def relax(grid, u):
    """Take one step, and return the largest change on any rank."""
    exchange_ghosts(grid, u)
    new = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
    change = np.array(np.abs(new - u[1:-1, 1:-1]).max(initial=0))
    u[1:-1, 1:-1] = new
    grid.Allreduce(MPI.IN_PLACE, change, op=MPI.MAX)
    return float(change)


def main():
    world = MPI.COMM_WORLD
    settings = read_settings(world)
    grid = world.Create_cart(MPI.Compute_dims(world.size, 2))
    rows, columns = (
        np.array_split(np.arange(settings.points), parts)[place]
        for parts, place in zip(grid.dims, grid.coords, strict=True)
    )

    def show(line):
        if grid.rank == 0:
            print(line)

    hot_edge = np.empty(settings.points)
    if grid.rank == 0:
        hot_edge[:] = HOT * np.sin(np.linspace(0, np.pi, settings.points + 2)[1:-1])
    grid.Bcast(hot_edge)
    u = np.zeros((len(rows) + 2, len(columns) + 2))
    inside = u[1:-1, 1:-1]
    if grid.coords[0] == 0:
        u[0, 1:-1] = hot_edge[columns]

    steps, change = 0, np.inf
    while change > settings.tolerance:
        change = relax(grid, u)
        mean = grid.allreduce(inside.sum()) / settings.points**2
        steps += 1
        if steps % STEPS_PER_LINE == 0:
            show(f"step {steps:5}: change {change:.3e}, mean temperature {mean:.6f}")
    show(f"converged after {steps} steps, with mean temperature {mean:.6f}")

    my_share, row_means = np.zeros((2, settings.points))
    my_share[rows] = inside.sum(axis=1) / settings.points
    grid.Reduce(my_share, row_means)
    show(f"every fourth row: {np.round(row_means[::4], 4)}")
    show(f"hottest on each rank: {grid.gather(round(float(inside.max(initial=0)), 4))}")
    grid.Free()


if __name__ == "__main__":
    main()
