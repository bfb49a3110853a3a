"""The proof: a short and a long all-reduce, whose results are known without communicating."""

import numpy as np
from mpi4py import MPI

from hpccoll.cli.doctor.findings import Findings, describe_error, failure, ok
from hpccoll.config import CollectiveConfig
from hpccoll.errors import HpccollError
from hpccoll.group.process_group import ProcessGroup

# The long one takes many segments, and divides evenly into none.
COUNTS = (7, 2**19 + 3)
# Sums of products of whole numbers this small are exact in float64, in any order.
FACTOR_LIMIT = 1000
SEED = 0

WRONG_REMEDY = (
    "Do not trust results from these nodes. Run again with HPCCOLL_SHARED_MEMORY=off, with an "
    "empty HPCCOLL_CACHE_DIR and with another MPI, and report which of them helps."
)
ERROR_REMEDY = (
    "Check the ranks that it names, the network between the nodes, and that all nodes run the "
    "same installation. On a slow or crowded machine, raise --timeout."
)


def check(comm: MPI.Intracomm, config: CollectiveConfig) -> Findings:
    try:
        with ProcessGroup(comm, config) as group:
            wrong = [count for count in COUNTS if not _is_right(group, count)]
            links = group._state.endpoint.links.describe(on_device=False)
    except HpccollError as error:
        yield failure(describe_error(error), ERROR_REMEDY)
        return
    for count in wrong:
        yield failure(f"the sum of {count:,} float64 elements is wrong", WRONG_REMEDY)
    if not wrong:
        counts = " and ".join(f"{count:,}" for count in COUNTS)
        route = f", over {links}" if comm.size > 1 else ", on one rank alone"
        yield ok(f"right for {counts} float64 elements{route}")


def _is_right(group: ProcessGroup, count: int) -> bool:
    """Each rank gives its own multiple of one pattern, so the cost does not grow with the job."""
    random = np.random.default_rng(SEED)
    pattern = random.integers(1, FACTOR_LIMIT, count).astype(np.float64)
    weights = random.integers(1, FACTOR_LIMIT, group.size)
    result = group.all_reduce(pattern * weights[group.rank])
    return np.array_equal(result, pattern * weights.sum())
