"""Remakes the published comparison with the loaded MPI, as Markdown rows.

mpiexec -n 2 python benchmarks/host.py --by-distance
"""

from catalogue import ONLY_MOVING, REDUCING
from rounds import Comparison, checked_trial, compare, new_parser
from speedups import SIZES

import hpccoll
from hpccoll.cli.bench.trial import Workload

FROM_64_KIB = SIZES[SIZES.index("64 KiB") :]
CASES = {
    **{name: (Workload(name), True, SIZES) for name in (*REDUCING, *ONLY_MOVING)},
    **{
        f"{name}_empty": (Workload(name, use_empty=True), True, FROM_64_KIB)
        for name in ("all_reduce", *ONLY_MOVING)
    },
    "all_reduce_no_shm": (Workload("all_reduce"), False, SIZES),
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
