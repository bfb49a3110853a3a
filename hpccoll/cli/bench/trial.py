"""What can be benchmarked, and how a call is made, timed and checked against NumPy.

Importing it does not start MPI, so a command can first check its options and pick a GPU.
"""

import importlib
import time
from collections.abc import Callable
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hpccoll import ProcessGroup
from hpccoll.arrays.dtypes import COMPLEXES, FLOAT32, HALVES, INTEGERS, DType
from hpccoll.schedules.collectives import ALL_REDUCE, COLLECTIVES, EXCLUSIVE_SCAN, Collective, Part
from hpccoll.schedules.steps import others_share

if TYPE_CHECKING:
    from mpi4py import MPI

# A shorter call is timed in batches, since the clock and the barrier would blur a single one.
TIMED_ALONE_FROM_BYTES = 64 * 1024
BATCH_CALLS = 100

FUSED_ARRAY_BYTES = 1024  # all_reduce_many gets the message as arrays of this size

Timed: TypeAlias = Callable[[int], object]  # a call as users would write it, which takes the root

# Inputs repeat with this period, so any rank can cheaply remake all of them. It is a prime, so a
# misplaced chunk never lines up.
PERIOD = 65_521
# Around 1, so that neither sums nor products cancel or overflow.
FLOAT_RANGE = (0.5, 1.5)

UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
    "land": np.logical_and,
    "lor": np.logical_or,
}


class Benchmark(NamedTuple):
    """A call that can be timed. Sizes and bus factors are nccl-tests'."""

    collective: Collective | None  # whose algorithms it runs; None for a point-to-point call
    has_data: bool = True

    @property
    def has_op(self) -> bool:
        return self.has_data and self.collective is not None and self.collective.has_op

    @property
    def has_root(self) -> bool:
        return self.collective is not None and self.collective.has_root

    @property
    def has_blocks(self) -> bool:
        return self.collective is not None and self.collective.has_counts

    def bus_factor(self, size: int) -> float:
        """Scales a rate to what a link must carry, so that group sizes can be compared."""
        if self.collective is ALL_REDUCE:
            return 2 * others_share(size)
        return others_share(size) if self.has_blocks else 1

    def usable_count(self, count: int, size: int) -> int:
        """Round up to equal blocks, which MPI's plain calls need."""
        if not self.has_data:
            return 0
        return -(-count // size) * size if self.has_blocks else count

    def lengths(self, count: int, size: int) -> tuple[int, int]:
        """Those of the input and the output. A collective without blocks works in place."""
        if self.collective is None:
            return count, count
        if not self.has_blocks:
            return count, 0
        length = {Part.ALL_BLOCKS: count, Part.OWN_BLOCK: count // size}
        return length[self.collective.reads], length[self.collective.writes]


BENCHMARKS = {
    **{
        collective.name: Benchmark(collective)
        for collective in sorted(COLLECTIVES.values(), key=lambda each: each.has_counts)
        if collective is not EXCLUSIVE_SCAN  # which is an option of scan
    },
    "all_reduce_many": Benchmark(ALL_REDUCE),
    "barrier": Benchmark(ALL_REDUCE, has_data=False),
    "sendrecv": Benchmark(None),
}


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
    call: Timed


class Trial:
    """One collective at one size: its buffers, its contenders, and how a sample is timed."""

    def __init__(self, group: ProcessGroup, workload: Workload, count: int) -> None:
        """`count` is that of the larger array, as in nccl-tests."""
        self._group = group
        self._workload = workload
        self._benchmark = benchmark = BENCHMARKS[workload.collective]
        self.count = benchmark.usable_count(count, group.size)
        self.nbytes = self.count * workload.dtype.itemsize
        self._calls = 1 if self.nbytes >= TIMED_ALONE_FROM_BYTES else BATCH_CALLS
        inputs, outputs = benchmark.lengths(self.count, group.size)
        self._input = np.resize(_contribution(group.rank, inputs, workload.dtype), inputs)
        blank = np.zeros(outputs, workload.dtype)
        if workload.on_device:
            self._input, blank = _cupy().asarray(self._input), _cupy().asarray(blank)

        # MPI always gets ordinary arrays, which may have huge pages where shared ones have not.
        ordinary = self._input.copy(), blank
        arrays = ordinary
        if workload.use_empty:
            empty = partial(group.empty, device="cuda" if workload.on_device else "cpu")
            arrays = empty(inputs, workload.dtype), empty(outputs, workload.dtype)
        call = our_call(group, workload.collective, *arrays, workload.op, workload.algorithm)
        self.ours = Contender(*arrays, call)
        self.mpi = Contender(
            *ordinary, mpi_call(group.comm, workload.collective, *ordinary, workload.op)
        )
        self.ours.x[...] = self._input
        for root in range(group.size if benchmark.has_root else 1):
            call(root)  # each root has a program of its own, made on first use

    def sample(self, contender: Contender, first_root: int) -> float:
        """Return this rank's seconds per call, on freshly written buffers."""
        call = contender.call
        roots = [(first_root + index) % self._group.size for index in range(self._calls)]
        # Or it would pay to take `out` back from a core that the other contender left it with.
        contender.out[...] = 1
        contender.x[...] = self._input
        if self._workload.on_device:
            _cupy().cuda.Device().synchronize()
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
        checker = _Checker(group.rank, group.size, root, workload.op, x)
        return sum(group.comm.allgather(checker.count_wrong(workload.collective, out)))


def slowest(comm: "MPI.Intracomm", seconds: Any) -> Any:
    """Return, for each sample, the time of the rank that took longest."""
    from mpi4py import MPI

    times = np.array(seconds)
    comm.Allreduce(MPI.IN_PLACE, times, MPI.MAX)
    return times


def _cut_up(collective: str, x: Any) -> list[Any]:
    step = FUSED_ARRAY_BYTES // x.dtype.itemsize
    starts = range(0, x.size, step) if collective == "all_reduce_many" else ()
    return [x[start : start + step] for start in starts]


def our_call(
    group: ProcessGroup, collective: str, x: Any, out: Any, op: str, algorithm: str | None
) -> Timed:
    arrays = _cut_up(collective, x)
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    calls: dict[str, Timed] = {
        "all_reduce": lambda root: group.all_reduce(x, op, algorithm=algorithm),
        "reduce": lambda root: group.reduce(x, op, root=root, algorithm=algorithm),
        "broadcast": lambda root: group.broadcast(x, root=root, algorithm=algorithm),
        "scan": lambda root: group.scan(x, op, algorithm=algorithm),
        "all_gather": lambda root: group.all_gather(x, out=out, algorithm=algorithm),
        "gather": lambda root: group.gather(x, root=root, out=out, algorithm=algorithm),
        "scatter": lambda root: group.scatter(x, root=root, out=out, algorithm=algorithm),
        "reduce_scatter": lambda root: group.reduce_scatter(x, op, out=out, algorithm=algorithm),
        "all_to_all": lambda root: group.all_to_all(x, out=out, algorithm=algorithm),
        "all_reduce_many": lambda root: group.all_reduce_many(arrays, op, algorithm=algorithm),
        "barrier": lambda root: group.barrier(algorithm=algorithm),
        "sendrecv": lambda root: group.sendrecv(x, after, out, before),
    }
    return calls[collective]


def mpi_call(comm: "MPI.Intracomm", collective: str, x: Any, out: Any, op_name: str) -> Timed:
    from mpi4py import MPI

    if x.dtype in HALVES:  # MPI can only move them
        x, out = x.view(np.uint16), out.view(np.uint16)
    op = getattr(MPI, op_name.upper(), MPI.OP_NULL)
    arrays = _cut_up(collective, x)
    in_place, rank = MPI.IN_PLACE, comm.rank
    after, before = (rank + 1) % comm.size, (rank - 1) % comm.size

    def one_by_one(_root: int) -> None:
        for array in arrays:
            comm.Allreduce(in_place, array, op)

    calls: dict[str, Timed] = {
        "all_reduce": lambda root: comm.Allreduce(in_place, x, op),
        "reduce": lambda root: comm.Reduce(in_place if root == rank else x, x, op, root),
        "broadcast": lambda root: comm.Bcast(x, root),
        "scan": lambda root: comm.Scan(in_place, x, op),
        "all_gather": lambda root: comm.Allgather(x, out),
        "gather": lambda root: comm.Gather(x, out, root),
        "scatter": lambda root: comm.Scatter(x, out, root),
        "reduce_scatter": lambda root: comm.Reduce_scatter_block(x, out, op),
        "all_to_all": lambda root: comm.Alltoall(x, out),
        "all_reduce_many": one_by_one,
        "barrier": lambda root: comm.Barrier(),
        "sendrecv": lambda root: comm.Sendrecv(x, after, recvbuf=out, source=before),
    }
    return calls[collective]


def _contribution(rank: int, count: int, dtype: DType) -> NDArray[Any]:
    """Return one period of a rank's input."""
    generator = np.random.default_rng(rank)
    length = min(count, PERIOD)
    if dtype.kind == "b":
        return generator.random(length) < 0.5
    if dtype in INTEGERS:
        return np.frombuffer(generator.bytes(length * dtype.itemsize), dtype)
    values = generator.uniform(*FLOAT_RANGE, length)
    if dtype in COMPLEXES:
        return (values + 1j * generator.uniform(*FLOAT_RANGE, length)).astype(dtype)
    return values.astype(dtype)


def _reduction(op: str, size: int, count: int, dtype: DType) -> NDArray[Any]:
    """Return one period of the result, in double precision where it is inexact."""
    exact = dtype if dtype in INTEGERS else np.result_type(dtype, np.float64)
    inputs = (_contribution(rank, count, dtype).astype(exact) for rank in range(size))
    result: NDArray[Any] = reduce(UFUNCS[op], inputs)
    if op in ("land", "lor"):
        return result.astype(bool).astype(exact)
    return result / size if op == "mean" else result


def _count_wrong(
    result: NDArray[Any], expected: NDArray[Any], roundings: int, start: int = 0
) -> int:
    """Count the elements that are further from `expected` than `roundings` can explain.

    `result` begins at element `start` of an array that repeats `expected`.
    """
    expected = np.roll(expected, -start)
    wrong = 0
    for first in range(0, result.size, PERIOD):
        period = result[first : first + PERIOD].astype(expected.dtype)
        wanted = expected[: period.size]
        if result.dtype in INTEGERS:
            is_right = period == wanted
        else:
            tolerance = roundings * float(np.spacing(np.ones(1, result.dtype).real)[0])
            is_right = np.isclose(period, wanted, rtol=tolerance, atol=0)
        wrong += int(np.count_nonzero(~is_right))
    return wrong


class _Checker:
    """Counts the wrong elements that a call has left on this rank."""

    def __init__(self, rank: int, size: int, root: int, op: str, x: NDArray[Any]) -> None:
        self._rank = rank
        self._size = size
        self._root = root
        self._op = op
        self._x = x

    def count_wrong(self, collective: str, out: NDArray[Any]) -> int:
        rank, size, x = self._rank, self._size, self._x
        if collective in ("reduce", "gather") and rank != self._root:
            return self._not_from(rank, x)
        match collective:
            case "broadcast":
                return self._not_from(self._root, x)
            case "scatter":
                return self._not_from(self._root, out, rank * out.size)
            case "sendrecv":
                return self._not_from((rank - 1) % size, out)
            case "all_gather" | "gather" | "all_to_all":
                start = rank * out.size // size if collective == "all_to_all" else 0
                blocks = enumerate(np.split(out, size))
                return sum(self._not_from(peer, block, start) for peer, block in blocks)
            case "reduce_scatter":
                return self._not_reduced(size, out, rank * out.size)
            case "scan":
                return self._not_reduced(rank + 1, x)
            case _:
                return self._not_reduced(size, x)

    def _not_from(self, rank: int, result: NDArray[Any], start: int = 0) -> int:
        expected = _contribution(rank, self._x.size, result.dtype)
        return _count_wrong(result, expected, 0, start)

    def _not_reduced(self, ranks: int, result: NDArray[Any], start: int = 0) -> int:
        expected = _reduction(self._op, ranks, self._x.size, result.dtype)
        roundings = 1 if result.dtype in HALVES else 2 * ranks
        return _count_wrong(result, expected, roundings, start)


def _cupy() -> Any:
    return importlib.import_module("cupy")


def describe_gpus(world: ProcessGroup) -> str:
    """Say so when ranks share GPUs: they then take turns, and no link between GPUs is timed."""
    cuda = _cupy().cuda
    properties = cuda.runtime.getDeviceProperties(cuda.Device().id)
    gpus = len(set(world.comm.allgather((world.node, cuda.Device().pci_bus_id))))
    relation = "sharing" if gpus < world.size else "on"
    return f"{world.size} ranks {relation} {gpus} x {properties['name'].decode()}"
