"""Remakes the published comparison with the loaded MPI, as Markdown rows.

mpiexec -n 2 python benchmarks/host.py --by-distance
mpiexec -n 16 python benchmarks/host.py
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np

import hpccoll
from hpccoll.cli.bench.trial import Trial, Workload, slowest
from hpccoll.config.units import parse_size
from hpccoll.group.launchers import library_name

SIZES = ("8 B", "1 KiB", "8 KiB", "64 KiB", "1 MiB", "4 MiB", "16 MiB", "64 MiB")
FROM_64_KIB = SIZES[SIZES.index("64 KiB") :]
CASES = {
    "all_reduce": (Workload("all_reduce"), True, SIZES),
    "reduce": (Workload("reduce"), True, SIZES),
    "broadcast": (Workload("broadcast"), True, SIZES),
    "all_reduce_empty": (Workload("all_reduce", use_empty=True), True, FROM_64_KIB),
    "all_reduce_no_shm": (Workload("all_reduce"), False, SIZES),
    "all_gather": (Workload("all_gather"), True, SIZES),
    "all_to_all": (Workload("all_to_all"), True, SIZES),
    "reduce_scatter": (Workload("reduce_scatter"), True, SIZES),
    "all_reduce_many": (Workload("all_reduce_many"), True, ("200 KiB",)),
}
SAMPLES_PER_VISIT = 4
FEWEST_SAMPLES = 7

Samples = dict[tuple[str, str, str], list[np.ndarray]]  # by case, core distance and size


def measure(world: hpccoll.ProcessGroup, options: argparse.Namespace) -> Samples:
    """Go round all cases until time is up, so that each meets every state of the machine."""
    distance: Callable[[], str] = lambda: "any"  # noqa: E731
    if options.by_distance:
        from core_distance import CoreDistance

        distance = CoreDistance(world).name
    mpi_only = hpccoll.ProcessGroup(world.comm, hpccoll.CollectiveConfig(shared_memory=False))
    trials = {}
    for case in options.cases:
        workload, shared_memory, sizes = CASES[case]
        for size in sizes:
            count = parse_size(size) // workload.dtype.itemsize
            trial = trials[case, size] = Trial(
                world if shared_memory else mpi_only, workload, count
            )
            if wrong := trial.count_wrong():
                raise SystemExit(f"{case} of {size} has {wrong} wrong elements")

    samples: Samples = defaultdict(list)
    deadline = time.monotonic() + options.seconds
    visits = 0
    while (
        world.broadcast(time.monotonic() < deadline) or visits * SAMPLES_PER_VISIT < FEWEST_SAMPLES
    ):
        for (case, size), trial in trials.items():
            trial.sample(trial.ours, 0)  # brings the buffers back into the cache
            trial.sample(trial.mpi, 0)
            for root in range(visits * SAMPLES_PER_VISIT, (visits + 1) * SAMPLES_PER_VISIT):
                before = distance()
                pair = [trial.sample(contender, root) for contender in (trial.ours, trial.mpi)]
                if distance() == before:
                    samples[case, before, size].append(slowest(world.comm, pair))
        visits += 1
    return samples


def print_table(samples: Samples, ranks: int) -> None:
    print(f"{library_name()}, {ranks} ranks: speed-up (hpccoll's microseconds)")
    print("| case | cores |", " | ".join(SIZES), "| mean | worst |")
    for case, distance in sorted({key[:2] for key in samples}):
        cells, speedups = [], []
        for size in SIZES if case != "all_reduce_many" else CASES[case][2]:
            pairs = samples.get((case, distance, size), [])
            if len(pairs) < FEWEST_SAMPLES:
                cells.append("-")
                continue
            ours, theirs = np.median(pairs, axis=0) * 1e6
            speedups.append(theirs / ours)
            cells.append(f"{theirs / ours:.2f} ({ours:.{1 if ours < 100 else 0}f})")
        if speedups:
            totals = f"{statistics.geometric_mean(speedups):.2f} | {min(speedups):.2f}"
            print(f"| {case} | {distance} |", " | ".join(cells), f"| {totals} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=60, help="how long to keep sampling")
    parser.add_argument("--by-distance", action="store_true", help="split by near and far cores")
    options = parser.parse_args()
    world = hpccoll.init()
    samples = measure(world, options)
    if world.rank == 0:
        print_table(samples, world.size)


if __name__ == "__main__":
    main()
