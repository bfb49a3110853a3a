"""Compares an accelerated communicator with the plain one, call by call.

mpiexec -n 2 python benchmarks/accelerate.py [--quick]
"""

import argparse
import array
import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from duel import Contender, calls_per_sample, duel, print_row
from host import SIZES
from mpi4py import MPI

import hpccoll
from hpccoll.bootstrap.launchers import library_name
from hpccoll.cli.bench.trial import BATCH_CALLS
from hpccoll.config.values import parse_size
from hpccoll.interop.mpi4py.setup import FIRST_USE

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
Case = Callable[[MPI.Intracomm, Any, Any], Contender]


def counts_of(x: Any) -> list[int]:
    return [len(x) // SIZE] * SIZE


def rooted(name: str) -> Case:
    def case(comm: MPI.Intracomm, x: Any, out: Any) -> Contender:
        method = getattr(comm, name)
        sendbuf = [x, counts_of(x)] if name == "Scatterv" else x
        recvbuf = [out, counts_of(out)] if name == "Gatherv" else out
        return lambda n: method(sendbuf, recvbuf, root=n % SIZE)

    return case


def plain(name: str, arguments: Callable[[Any, Any], tuple[Any, ...]] = lambda *both: both) -> Case:
    def case(comm: MPI.Intracomm, x: Any, out: Any) -> Contender:
        given = arguments(x, out)
        getattr(comm, name)(*given)  # after which the communicator may have another such method
        method = getattr(comm, name)
        return lambda _: method(*given)

    return case


# For each, whether the input and the output have a block for every rank.
BUFFER_CASES: dict[str, tuple[Case, bool, bool]] = {
    "Allreduce": (plain("Allreduce"), False, False),
    "Allreduce in place": (
        plain("Allreduce", lambda _, out: (MPI.IN_PLACE, [out, MPI.DOUBLE], MPI.MAX)),
        False,
        False,
    ),
    "Reduce": (rooted("Reduce"), False, False),
    "Bcast": (lambda comm, _x, out: lambda n: comm.Bcast(out, n % SIZE), False, False),
    "Allgather": (plain("Allgather"), False, True),
    "Alltoall": (plain("Alltoall"), True, True),
    "Scan": (plain("Scan"), False, False),
    "Exscan": (plain("Exscan"), False, False),
    "Reduce_scatter": (plain("Reduce_scatter", lambda x, out: (x, out, counts_of(x))), True, False),
    "Reduce_scatter_block": (plain("Reduce_scatter_block"), True, False),
    "Gather": (rooted("Gather"), False, True),
    "Gatherv": (rooted("Gatherv"), False, True),
    "Scatter": (rooted("Scatter"), True, False),
    "Scatterv": (rooted("Scatterv"), True, False),
    "Allgatherv": (plain("Allgatherv", lambda x, out: (x, [out, counts_of(out)])), False, True),
    "Alltoallv": (plain("Alltoallv", lambda *both: [[y, counts_of(y)] for y in both]), True, True),
    "MINLOC": (
        plain("Allreduce", lambda x, out: ([x, MPI.TWOINT], [out, MPI.TWOINT], MPI.MINLOC)),
        False,
        False,
    ),
}
OBJECTS = {"float": 0.5, "int": 3, "float64": np.float64(0.5), "list": [1], "long list": [1] * 99}
OBJECT_CASES: dict[str, Case] = {
    "allreduce": lambda comm, obj, _: lambda _: comm.allreduce(obj),
    "reduce": lambda comm, obj, _: lambda n: comm.reduce(obj, root=n % SIZE),
    "bcast": lambda comm, obj, _: lambda n: comm.bcast(obj, n % SIZE),
    "allgather": lambda comm, obj, _: lambda _: comm.allgather(obj),
    "gather": lambda comm, obj, _: lambda n: comm.gather(obj, n % SIZE),
    "scatter": lambda comm, obj, _: lambda n: comm.scatter([obj] * SIZE, n % SIZE),
}
PENCIL_EDGES = (32, 48, 64, 96, 128)


def kinds_of_buffer() -> dict[str, Any]:
    """Each holds one number."""
    kinds = {
        "ndarray": np.zeros(1),
        "subclass": np.zeros(1).view(np.recarray),
        "array.array": array.array("d", [0]),
        "type code": [bytearray(8), 1, "d"],
        "long double": np.zeros(1, np.longdouble),
    }
    with contextlib.suppress(ImportError):
        import torch

        kinds["torch"] = torch.zeros(1)
    return kinds


def slabs(shape: list[int], axis: int) -> list[MPI.Datatype]:
    """Cut an array of complex numbers along `axis`, as mpi4py-fft does."""
    datatypes = []
    for indices in np.array_split(range(shape[axis]), SIZE):
        part, start = list(shape), [0] * len(shape)
        part[axis], start[axis] = len(indices), indices[0]
        datatypes.append(MPI.C_DOUBLE_COMPLEX.Create_subarray(shape, part, start).Commit())
    return datatypes


def compare_pencils(comms: list[MPI.Intracomm], edge: int, whole: int, samples: int) -> list[float]:
    """The axis `whole` is divided among the ranks, in exchange for the one before it."""
    before, after = [edge] * 3, [edge] * 3
    before[whole - 1] = after[whole] = len(np.array_split(range(edge), SIZE)[RANK])
    values = np.random.default_rng(RANK).normal(size=before).astype(complex)
    x, out, places = values.copy(), np.empty(after, complex), ([1] * SIZE, [0] * SIZE)
    sent, received = [x, places, slabs(before, whole)], [out, places, slabs(after, whole - 1)]

    def rewrite() -> None:
        np.copyto(x, values)
        out.fill(-1)

    contenders = [plain("Alltoallw")(comm, sent, received) for comm in comms]
    check_alike(contenders, rewrite, out, f"Alltoallw of {edge}^3")
    return duel(contenders, calls=calls_per_sample(x.nbytes), samples=samples, prepare=rewrite)


def check_alike(
    contenders: list[Contender], rewrite: Callable[[], None], out: Any, name: str
) -> None:
    results = []
    for contender in contenders:
        rewrite()
        contender(0)
        results.append(out.copy())
    if not np.array_equal(*results):
        raise SystemExit(f"{name} gave another result than MPI's")


def compare_buffers(
    comms: list[MPI.Intracomm], name: str, nbytes: int, samples: int
) -> list[float]:
    case, sends_blocks, receives_blocks = BUFFER_CASES[name]
    count = nbytes // np.dtype(float).itemsize
    rng = np.random.default_rng(RANK)
    values = rng.integers(1000, size=count * (SIZE if sends_blocks else 1)).astype(float)
    x, out = values.copy(), np.empty(count * (SIZE if receives_blocks else 1))
    contenders = [case(comm, x, out) for comm in comms]

    def rewrite() -> None:
        """Or a call would pay to take `out` back from the core that the one before left it with."""
        np.copyto(x, values)
        np.negative(values[:count], out=out.reshape(-1, count))  # random, and not the result

    check_alike(contenders, rewrite, out, f"{name} of {nbytes} bytes")
    calls = calls_per_sample(nbytes)
    return duel(contenders, calls=calls, samples=samples, prepare=rewrite)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two sizes, and few samples")
    sizes, samples = (SIZES[:2], 5) if parser.parse_args().quick else (SIZES, 21)
    comms = [hpccoll.accelerate(MPI.COMM_WORLD), MPI.COMM_WORLD]
    for _ in range(FIRST_USE):
        comms[0].Barrier()
        comms[0].allreduce(0)

    def heading(columns: Any) -> None:
        if RANK == 0:
            print(f"\n{library_name()}: speed-up (hpccoll's microseconds)")
            print("| call |", " | ".join(columns), "| mean | worst |")

    def compare(case: Case, obj: Any = None, on: list[MPI.Intracomm] = comms) -> list[float]:
        contenders = [case(comm, obj, None) for comm in on]
        return duel(contenders, calls=BATCH_CALLS, samples=samples)

    heading(sizes)
    for name in BUFFER_CASES:
        print_row(name, [compare_buffers(comms, name, parse_size(s), samples) for s in sizes])
    edges = PENCIL_EDGES[: len(sizes)]
    heading(f"{edge}^3" for edge in edges)
    for whole in (1, 2):
        pairs = [compare_pencils(comms, edge, whole, samples) for edge in edges]
        print_row(f"Alltoallw of axes {whole - 1} and {whole}", pairs)
    heading(OBJECTS)
    for name, case in OBJECT_CASES.items():
        print_row(name, [compare(case, obj) for obj in OBJECTS.values()])

    def reducing(op: MPI.Op) -> Case:
        return plain("Allreduce", lambda x, _: (MPI.IN_PLACE, x, op))

    kinds, own_op = kinds_of_buffer(), MPI.Op.Create(lambda *_: None, commute=True)
    alone = [hpccoll.accelerate(MPI.COMM_SELF), MPI.COMM_SELF]
    heading(kinds)
    for name, case, on in [
        ("any buffer, MPI.SUM", reducing(MPI.SUM), comms),
        ("passed on, own op", reducing(own_op), comms),
        ("passed on, one rank", reducing(MPI.SUM), alone),
    ]:
        print_row(name, [compare(case, x, on) for x in kinds.values()])
    heading(["no data"])
    print_row("Barrier", [compare(lambda comm, *_: lambda _: comm.Barrier())])


if __name__ == "__main__":
    main()
