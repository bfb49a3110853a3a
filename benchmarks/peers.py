"""Compares all-reduce with a local `np.add`, and with Open MPI at its best.

mpiexec -n 2 python benchmarks/peers.py --by-distance

A case whose peer is not installed is left out.
"""

import os
from collections.abc import Iterator

# Open MPI reads it as it starts. Alone, it changes no choice of algorithm.
os.environ["OMPI_MCA_coll_tuned_use_dynamic_rules"] = "1"  # noqa: SIM112

import numpy as np
from mpi4py import MPI
from open_mpi import SETTINGS, tuned_communicators
from rounds import Comparison, check, checked_trial, compare, new_parser
from speedups import SIZES, Samples

import hpccoll
from hpccoll.cli.bench.trial import Workload, mpi_call

ALL_REDUCE = Workload("all_reduce")
FROM_1_MIB = SIZES[SIZES.index("1 MiB") :]


def against_add(world: hpccoll.ProcessGroup) -> Iterator[Comparison]:
    """Both ranks add at once, in place, on ordinary arrays."""
    for size in FROM_1_MIB:
        trial = checked_trial(world, ALL_REDUCE._replace(use_empty=True), size)
        x = trial.mpi.x
        y = x.copy()
        add = trial.mpi._replace(call=lambda _root, x=x, y=y: np.add(x, y, out=x))
        yield Comparison("np.add", size, trial, [add])


def against_tuned_open_mpi(world: hpccoll.ProcessGroup) -> Iterator[Comparison]:
    """At each size, the setting with the lowest median counts."""
    comms = tuned_communicators(world.comm)
    for size in SIZES:
        trial = checked_trial(world, ALL_REDUCE, size)
        x, out, _ = trial.mpi
        peers = []
        for name, comm in comms.items():
            peers.append(trial.mpi._replace(call=mpi_call(comm, "all_reduce", x, out, "sum")))
            check(trial, peers[-1], f"Open MPI's {name}")
        yield Comparison("open_mpi_best", size, trial, peers)


def print_best_settings(samples: Samples) -> None:
    for series, by_size in samples.items():
        for size, seconds in by_size.items():
            if series.case == "open_mpi_best" and seconds:
                times = dict(zip(SETTINGS, np.median(seconds, axis=0)[1:], strict=True))
                best = min(times, key=times.get)
                gain = times["default"] / times[best]
                print(f"{size}, cores {series.cores}: {best}, {gain:.2f} times the default's speed")


CASES = {"np.add": against_add, "open_mpi_best": against_tuned_open_mpi}


def main() -> None:
    options = new_parser(__doc__, CASES, seconds=10).parse_args()
    world = hpccoll.init()
    if world.size != 2 or world.num_nodes != 1:
        raise SystemExit("this needs two ranks on one node")
    comparisons = []
    for case in options.cases:
        if case != "open_mpi_best" or MPI.get_vendor()[0] == "Open MPI":
            comparisons += CASES[case](world)
        elif world.rank == 0:
            print(f"{case} is left out, since its peer is not installed")
    if not comparisons:
        raise SystemExit("there is nothing to compare with")
    samples = compare(world, comparisons, options)
    if world.rank == 0:
        print_best_settings(samples)


if __name__ == "__main__":
    main()
