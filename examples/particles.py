"""Particle-in-cell steps on a periodic grid: push, migrate, and deposit the charge.

    mpiexec -n 4 python examples/particles.py

A particle shares its charge among the four grid points around it, some of which may be ghosts. An
accumulating halo adds those to their owners. The program fails unless charge is conserved and the
density matches that of one process.
"""

import itertools
import sys

import numpy as np

import hpccoll

CELLS = (24, 17)
PARTICLES = 5000
STEPS = 10
TOLERANCE = 1e-12  # sums in another order round differently
PARTICLE = np.dtype([("position", float, 2), ("velocity", float, 2), ("charge", float)])


def initial_particles():
    dice = np.random.default_rng(0)
    particles = np.zeros(PARTICLES, PARTICLE)
    particles["position"] = dice.random((PARTICLES, 2)) * CELLS
    particles["velocity"] = dice.normal(scale=3, size=(PARTICLES, 2))
    particles["charge"] = dice.uniform(0.5, 1.5, PARTICLES)
    return particles


def push(particles):
    particles["position"] += particles["velocity"]


def cells_of(particles):
    return np.floor(particles["position"]).astype(int) % CELLS


def migrate(world, mesh, particles):
    owners = mesh.owner(CELLS, cells_of(particles))
    counts = np.bincount(owners, minlength=world.size)
    return world.all_to_all(particles[owners.argsort(kind="stable")], send_counts=counts)


def deposit(particles, density, origin):
    """`origin` is the grid point at `density[0, 0]`. Points beyond its end wrap round."""
    cells, fractions = cells_of(particles) - origin, particles["position"] % 1
    for corner in itertools.product((0, 1), repeat=2):
        weights = np.where(corner, fractions, 1 - fractions).prod(axis=1)
        points = (cells + corner) % density.shape
        np.add.at(density, tuple(points.T), weights * particles["charge"])


def main():
    world = hpccoll.init()
    everything = initial_particles()
    particles = everything[world.rank :: world.size].copy()
    charge = everything["charge"].sum()
    with hpccoll.Mesh(world, {"y": -1, "x": -1}) as mesh:
        block = mesh.local_slices(CELLS)
        density = np.pad(np.zeros(CELLS)[block], 1)
        add_ghosts = mesh.halo(density, periodic=True, accumulate="sum")
        for _ in range(STEPS):
            push(particles)
            particles = migrate(world, mesh, particles)
            density[...] = 0
            deposit(particles, density, [each.start - 1 for each in block])
            owned = add_ghosts.run()[1:-1, 1:-1]
            if not abs(world.exact_sum(owned) / charge - 1) <= TOLERANCE:
                sys.exit("charge is not conserved")

    expected = np.zeros(CELLS)
    for _ in range(STEPS):
        push(everything)
    deposit(everything, expected, (0, 0))
    error = world.all_reduce(np.abs(owned - expected[block]).max() / expected.max(), "max")
    count = world.all_reduce(len(particles))
    if world.rank == 0:
        print(f"{count} particles after {STEPS} steps, error {error:.1e}")
    if not error <= TOLERANCE:
        sys.exit("the density differs from one process's")


if __name__ == "__main__":
    main()
