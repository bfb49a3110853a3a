"""Compares a halo exchange of a 128^3 float64 block with mpi4py's Sendrecv on subarray types.

mpiexec -n 2 python benchmarks/halo.py
"""

import numpy as np
from duel import duel, print_row
from mpi4py import MPI

import hpccoll
from hpccoll.bootstrap.launchers import library_name

OWNED = 128
AXES = ("z", "y", "x")
SHAPE = (OWNED + 2,) * len(AXES)
CALLS = 10
# For each way along an axis: the plane that is sent, and the plane that is filled.
PLANES = {1: (OWNED, 0), -1: (1, OWNED + 1)}


def face(axis: int, plane: int, spanning: list[int]) -> MPI.Datatype:
    """It includes the ghosts of the axes in `spanning`, which is how corners get across."""
    starts = [0 if other in spanning else 1 for other in range(len(AXES))]
    lengths = [length - 2 * start for length, start in zip(SHAPE, starts, strict=True)]
    starts[axis], lengths[axis] = plane, 1
    return MPI.DOUBLE.Create_subarray(SHAPE, lengths, starts).Commit()


def compare(world: hpccoll.ProcessGroup, divided: str, periodic: bool) -> list[float]:
    sizes = {axis: world.size if axis == divided else 1 for axis in AXES}
    u = np.random.default_rng(world.rank).random(SHAPE)
    cart = MPI.Intracomm(world.comm).Create_cart(list(sizes.values()), [periodic] * len(AXES))
    shifts = []
    for axis in range(len(AXES)):
        spanning = list(range(axis)) if periodic else []
        for step, (sent, filled) in PLANES.items():
            source, dest = cart.Shift(axis, step)
            if (source, dest) != (MPI.PROC_NULL,) * 2:
                edge, ghosts = ([u, 1, face(axis, plane, spanning)] for plane in (sent, filled))
                shifts.append((edge, dest, 0, ghosts, source))

    def theirs(_number: int) -> None:
        for shift in shifts:
            cart.Sendrecv(*shift)

    with hpccoll.Mesh(world, sizes) as mesh:
        plan = mesh.halo(u, periodic=periodic)
        original = u.copy()
        theirs(0)
        expected = u.copy()
        u[...] = original
        if not np.array_equal(plan.run(), expected) or np.array_equal(original, expected):
            raise SystemExit(f"the two exchanges differ, with {divided} divided")
        return duel([lambda _number: plan.run(), theirs], calls=CALLS)


def main() -> None:
    world = hpccoll.init()
    if world.rank == 0:
        print(f"{library_name()}: speed-up (hpccoll's microseconds), by the axis that is divided")
        print("| edges |", " | ".join(AXES), "| mean | worst |")
    for name, periodic in (("not periodic", False), ("periodic", True)):
        print_row(name, [compare(world, axis, periodic) for axis in AXES])


if __name__ == "__main__":
    main()
