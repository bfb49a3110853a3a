"""One collective at one size: its buffers, its contenders, and how a sample is timed."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from hpccoll import ProcessGroup
from hpccoll.arrays.dtypes import FLOAT32, HALVES, DType
from hpccoll.cli.bench import data, gpu

# A shorter call is timed in batches, since the clock and the barrier would blur a single one.
TIMED_ALONE_FROM_BYTES = 64 * 1024
BATCH_CALLS = 100


class Workload(NamedTuple):
    collective: str
    dtype: DType = FLOAT32
    op: str = "sum"
    algorithm: str | None = None
    use_empty: bool = False
    on_device: bool = False


class Contender(NamedTuple):
    x: Any
    call: Callable[[int], object]  # takes the root


class Trial:
    def __init__(self, group: ProcessGroup, workload: Workload, count: int) -> None:
        self._group = group
        self._workload = workload
        self._input = np.resize(data.contribution(group.rank, count, workload.dtype), count)
        if workload.on_device:
            self._input = gpu.upload(self._input)
        self.nbytes = self._input.nbytes
        self._calls = 1 if self.nbytes >= TIMED_ALONE_FROM_BYTES else BATCH_CALLS
        # MPI always gets an ordinary array, which may have huge pages where a shared one has not.
        ordinary = self._input.copy()
        x = group.empty(count, workload.dtype) if workload.use_empty else ordinary
        self.ours = Contender(x, _our_call(group, workload, x))
        self.mpi = Contender(ordinary, _mpi_call(group.comm, workload, ordinary))
        for root in range(group.size if workload.collective != "all_reduce" else 1):
            self.ours.call(root)  # each root has a plan of its own, made on first use

    def sample(self, contender: Contender, first_root: int) -> float:
        """Return this rank's seconds per call, on a freshly written buffer."""
        call = contender.call
        roots = [(first_root + index) % self._group.size for index in range(self._calls)]
        contender.x[...] = self._input
        if self._workload.on_device:
            gpu.synchronize()
        self._group.comm.Barrier()
        start = time.perf_counter()
        for root in roots:
            call(root)
        return (time.perf_counter() - start) / self._calls

    def count_wrong(self) -> int:
        """Run hpccoll's call once more, and return the wrong elements over all ranks."""
        group, workload, x = self._group, self._workload, self.ours.x
        root = group.size - 1
        x[...] = self._input
        self.ours.call(root)
        x = x.get() if workload.on_device else x
        if workload.collective == "broadcast":
            expected, roundings = data.contribution(root, x.size, x.dtype), 0
        elif workload.collective == "reduce" and group.rank != root:
            expected, roundings = data.contribution(group.rank, x.size, x.dtype), 0
        else:
            expected = data.reduction(workload.op, group.size, x.size, x.dtype)
            roundings = 1 if x.dtype in HALVES else 2 * group.size
        return int(group.comm.allreduce(data.count_wrong(x, expected, roundings)))


def slowest(comm: MPI.Intracomm, seconds: Any) -> Any:
    """Return, for each sample, the time of the rank that took longest."""
    times = np.array(seconds)
    comm.Allreduce(MPI.IN_PLACE, times, MPI.MAX)
    return times


def _our_call(group: ProcessGroup, workload: Workload, x: Any) -> Callable[[int], object]:
    op, algorithm = workload.op, workload.algorithm
    if workload.collective == "all_reduce":
        return lambda root: group.all_reduce(x, op, algorithm=algorithm)
    if workload.collective == "reduce":
        return lambda root: group.reduce(x, op, root=root, algorithm=algorithm)
    return lambda root: group.broadcast(x, root=root, algorithm=algorithm)


def _mpi_call(comm: MPI.Intracomm, workload: Workload, x: Any) -> Callable[[int], object]:
    op = getattr(MPI, workload.op.upper(), MPI.OP_NULL)
    in_place, rank = MPI.IN_PLACE, comm.rank
    if workload.collective == "all_reduce":
        return lambda root: comm.Allreduce(in_place, x, op)
    if workload.collective == "reduce":
        return lambda root: comm.Reduce(in_place if root == rank else x, x, op, root)
    message = x.view(np.uint16) if workload.dtype in HALVES else x
    return lambda root: comm.Bcast(message, root)
