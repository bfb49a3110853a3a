"""Times every collective against the loaded MPI's on 4, 8 and 16 ranks, as far as there are cores.

python benchmarks/many_ranks.py

It needs no network. The limit for an all-reduce is the time that all ranks take to add two of their
own arrays at once.
"""

import argparse
import os
import sys
from pathlib import Path

from catalogue import ONLY_MOVING, REDUCING

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support import launch

RANKS = (4, 8, 16)
SIZES = ("8 B", "1 KiB", "8 KiB", "64 KiB", "1 MiB", "16 MiB")
SAMPLING_SECONDS = 20
LONGEST_JOB_SECONDS = 95  # so that all end within five minutes


def measure(seconds: float) -> None:
    """On each rank of a job."""
    import numpy as np
    from rounds import Comparison, checked_trial, compare

    import hpccoll
    from hpccoll.cli.bench.trial import Workload

    world, comparisons = hpccoll.init(), []
    for name in (*REDUCING, *ONLY_MOVING):
        for size in SIZES:
            trial = checked_trial(world, Workload(name), size)
            comparisons.append(Comparison(name, size, trial, [trial.mpi]))
            if name == "all_reduce":
                x, y = trial.mpi.x, trial.mpi.x.copy()
                add = trial.mpi._replace(call=lambda _root, x=x, y=y: np.add(x, y, out=x))
                comparisons.append(
                    Comparison("the limit: np.add over all_reduce", size, trial, [add])
                )
    barrier = checked_trial(world, Workload("barrier"), "0 B")
    comparisons.append(Comparison("barrier", "no data", barrier, [barrier.mpi]))
    compare(world, comparisons, argparse.Namespace(seconds=seconds, by_distance=False, save=None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", help="these, whatever the cores")
    parser.add_argument("--seconds", type=float, default=SAMPLING_SECONDS, help="for each job")
    parser.add_argument("--in-job", action="store_true", help=argparse.SUPPRESS)
    options, cores = parser.parse_args(), len(os.sched_getaffinity(0))
    if options.in_job:
        return measure(options.seconds)
    rank_counts = options.ranks or [ranks for ranks in RANKS if ranks <= cores]
    if not rank_counts:
        raise SystemExit(f"this needs {min(RANKS)} cores, and has {cores}; --ranks shares them")
    timeout = LONGEST_JOB_SECONDS - SAMPLING_SECONDS + options.seconds
    for ranks in rank_counts:
        print(f"{ranks} ranks on {min(ranks, cores)} cores", flush=True)
        arguments = (__file__, "--in-job", "--seconds", options.seconds)
        if status := launch.mpiexec(ranks, *arguments, timeout=timeout, capture=False).status:
            raise SystemExit(status)
    return None


if __name__ == "__main__":
    main()
