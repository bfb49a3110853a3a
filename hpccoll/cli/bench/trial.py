"""One collective at one size: its buffers, its contenders, and how a sample is timed."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from hpccoll import ProcessGroup
from hpccoll.arrays.dtypes import FLOAT32, DType
from hpccoll.cli.bench import calls, data, gpu
from hpccoll.cli.bench.collectives import BENCHMARKS
from hpccoll.cli.bench.data import Checker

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
    out: Any
    call: Callable[[int], object]  # takes the root


class Trial:
    def __init__(self, group: ProcessGroup, workload: Workload, count: int) -> None:
        """`count` is that of the larger array, as in nccl-tests."""
        self._group = group
        self._workload = workload
        self._benchmark = benchmark = BENCHMARKS[workload.collective]
        self.count = benchmark.usable_count(count, group.size)
        self.nbytes = self.count * workload.dtype.itemsize
        self._calls = 1 if self.nbytes >= TIMED_ALONE_FROM_BYTES else BATCH_CALLS
        inputs, outputs = benchmark.lengths(self.count, group.size)
        self._input = np.resize(data.contribution(group.rank, inputs, workload.dtype), inputs)
        blank = np.zeros(outputs, workload.dtype)
        if workload.on_device:
            self._input, blank = gpu.upload(self._input), gpu.upload(blank)

        # MPI always gets ordinary arrays, which may have huge pages where shared ones have not.
        ordinary = self._input.copy(), blank
        arrays = ordinary
        if workload.use_empty:
            arrays = group.empty(inputs, workload.dtype), group.empty(outputs, workload.dtype)
        our_call = calls.ours(group, workload.collective, *arrays, workload.op, workload.algorithm)
        self.ours = Contender(*arrays, our_call)
        self.mpi = Contender(
            *ordinary, calls.mpi(group.comm, workload.collective, *ordinary, workload.op)
        )
        self.ours.x[...] = self._input
        for root in range(group.size if benchmark.has_root else 1):
            our_call(root)  # each root has a program of its own, made on first use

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

    def algorithm(self) -> str:
        name = self._workload.collective
        if self._benchmark.collective is None:
            return "none"
        x = [self.ours.x] if name == "all_reduce_many" else self.ours.x
        op = {"op": self._workload.op} if self._benchmark.has_op else {}
        return self._group.explain(name, x, algorithm=self._workload.algorithm, **op).algorithm

    def count_wrong(self, contender: Contender) -> int:
        """Run the call once more, and return the wrong elements over all ranks."""
        group, workload = self._group, self._workload
        x, out, call = contender
        root = group.size - 1
        x[...] = self._input
        out[...] = 0
        call(root)
        if workload.on_device:
            x, out = x.get(), out.get()
        checker = Checker(group.rank, group.size, root, workload.op, x)
        return sum(group.comm.allgather(checker.count_wrong(workload.collective, out)))


def slowest(comm: MPI.Intracomm, seconds: Any) -> Any:
    """Return, for each sample, the time of the rank that took longest."""
    times = np.array(seconds)
    comm.Allreduce(MPI.IN_PLACE, times, MPI.MAX)
    return times
