"""Remakes the published comparison with the loaded MPI, as Markdown rows.

mpiexec -n 2 python benchmarks/host.py --by-distance
mpiexec -n 16 python benchmarks/host.py
"""

from rounds import Comparison, checked_trial, compare, new_parser
from speedups import SIZES

import hpccoll
from hpccoll.cli.bench.trial import Workload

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


def main() -> None:
    options = new_parser(__doc__, CASES, seconds=30).parse_args()
    world = hpccoll.init()
    mpi_only = hpccoll.ProcessGroup(world.comm, hpccoll.CollectiveConfig(shared_memory=False))
    comparisons = []
    for case in options.cases:
        workload, shared_memory, sizes = CASES[case]
        for size in sizes:
            trial = checked_trial(world if shared_memory else mpi_only, workload, size)
            comparisons.append(Comparison(case, size, trial, [trial.mpi]))
    compare(world, comparisons, options)


if __name__ == "__main__":
    main()
