"""Compares a ghost exchange of scattered doubles with `take`, `Irecv` and `Isend`.

mpiexec -n 2 python benchmarks/ghosts.py [--set-up]
"""

import argparse
import time
import tracemalloc

import numpy as np
from duel import calls_per_sample, duel, print_row
from mpi4py import MPI

import hpccoll
from hpccoll.bootstrap.launchers import library_name

COUNTS = (64, 512, 4096, 32768, 262144)
OWNED_PER_GHOST = 10
IDS = (10**6, 10**7)


def compare(world: hpccoll.ProcessGroup, count: int) -> list[float]:
    """Each rank needs random rows of the next one's."""
    comm, owned = world.comm, OWNED_PER_GHOST * count
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    rows = np.sort(np.random.default_rng(0).choice(owned, count, replace=False))
    x = np.random.default_rng(world.rank).random(owned + count)
    halo = hpccoll.Ghosts(world, owned, after * owned + rows).halo(x)
    packed, ghosts = np.empty(count), x[owned:]

    def theirs(_number: int) -> None:
        receive = comm.Irecv(ghosts, after)
        x.take(rows, out=packed, mode="clip")  # the default mode would copy once more
        MPI.Request.Waitall([receive, comm.Isend(packed, before)])

    ours = halo.run().copy()
    ghosts[:] = 0
    theirs(0)
    if not np.array_equal(ours, x):
        raise SystemExit(f"the two exchanges of {count} doubles differ")
    return duel([lambda _: halo.start().wait(), theirs], calls=calls_per_sample(packed.nbytes))


def print_set_up(world: hpccoll.ProcessGroup, count: int) -> None:
    """Ids are in random order, so their owners have to be looked up."""
    dice = np.random.default_rng(world.rank)
    owned = dice.permutation(count) * world.size + world.rank
    needed = dice.integers(count * world.size, size=count // OWNED_PER_GHOST)
    x = np.zeros(len(owned) + len(needed))
    world.barrier()
    tracemalloc.start()
    start = time.perf_counter()
    hpccoll.Ghosts(world, owned, needed).halo(x)
    seconds = world.all_reduce(time.perf_counter() - start, "max")
    peak = world.all_reduce(tracemalloc.get_traced_memory()[1], "max")
    tracemalloc.stop()
    if world.rank == 0:
        print(f"| {count:,} | {seconds:.2f} | {peak / count:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set-up", action="store_true", help="time the making of a plan instead")
    is_set_up, world = parser.parse_args().set_up, hpccoll.init()
    if is_set_up:
        hpccoll.Ghosts(world, [world.rank], [0]).halo(np.zeros(2))  # loads the code
        if world.rank == 0:
            print("| ids a rank | seconds | peak bytes an id |")
        for count in IDS:
            print_set_up(world, count)
        return
    if world.rank == 0:
        print(f"{library_name()}: speed-up (hpccoll's microseconds), by the number of doubles")
        print("| exchange |", " | ".join(map(str, COUNTS)), "| mean | worst |")
    print_row("`start` and `wait`", [compare(world, count) for count in COUNTS])


if __name__ == "__main__":
    main()
