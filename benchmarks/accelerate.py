"""Compares an accelerated communicator with the plain one, call by call.

mpiexec -n 2 python benchmarks/accelerate.py [--quick]
"""

import argparse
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

SIZE = MPI.COMM_WORLD.size
Case = Callable[[MPI.Intracomm, Any, Any], Contender]

# For each, whether the input and the output have a block for every rank.
BUFFER_CASES: dict[str, tuple[Case, bool, bool]] = {
    "Allreduce": (lambda comm, x, out: lambda _: comm.Allreduce(x, out), False, False),
    "Allreduce in place": (
        lambda comm, _x, out: lambda _: comm.Allreduce(MPI.IN_PLACE, [out, MPI.DOUBLE], MPI.MAX),
        False,
        False,
    ),
    "Reduce": (lambda comm, x, out: lambda n: comm.Reduce(x, out, root=n % SIZE), False, False),
    "Bcast": (lambda comm, _x, out: lambda n: comm.Bcast(out, n % SIZE), False, False),
    "Allgather": (lambda comm, x, out: lambda _: comm.Allgather(x, out), False, True),
    "Alltoall": (lambda comm, x, out: lambda _: comm.Alltoall(x, out), True, True),
}
OBJECTS = {"float": 0.5, "int": 3, "float64": np.float64(0.5), "list": [1], "long list": [1] * 99}


def compare_buffers(
    comms: list[MPI.Intracomm], name: str, nbytes: int, samples: int
) -> list[float]:
    case, sends_blocks, receives_blocks = BUFFER_CASES[name]
    count = nbytes // np.dtype(float).itemsize
    rng = np.random.default_rng(MPI.COMM_WORLD.rank)
    values = rng.integers(1000, size=count * (SIZE if sends_blocks else 1)).astype(float)
    x, out = values.copy(), np.empty(count * (SIZE if receives_blocks else 1))
    contenders = [case(comm, x, out) for comm in comms]

    def rewrite() -> None:
        """Or a call would pay to take `out` back from the core that the one before left it with."""
        np.copyto(x, values)
        np.negative(values, out=out.reshape(-1, values.size))  # random, and not the result

    results = []
    for contender in contenders:
        rewrite()
        contender(0)
        results.append(out.copy())
    if not np.array_equal(*results):
        raise SystemExit(f"{name} of {nbytes} bytes gave another result than MPI's")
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
        if MPI.COMM_WORLD.rank == 0:
            print(f"\n{library_name()}: speed-up (hpccoll's microseconds)")
            print("| call |", " | ".join(columns), "| mean | worst |")

    def compare(case: Case, obj: Any = None) -> list[float]:
        contenders = [case(comm, obj, None) for comm in comms]
        return duel(contenders, calls=BATCH_CALLS, samples=samples)

    heading(sizes)
    for name in BUFFER_CASES:
        print_row(name, [compare_buffers(comms, name, parse_size(s), samples) for s in sizes])
    heading(OBJECTS)
    pickling: dict[str, Case] = {
        "allreduce": lambda comm, obj, _: lambda _: comm.allreduce(obj),
        "bcast": lambda comm, obj, _: lambda n: comm.bcast(obj, n % SIZE),
    }
    for name, case in pickling.items():
        print_row(name, [compare(case, obj) for obj in OBJECTS.values()])
    heading(["no data"])
    print_row("Barrier", [compare(lambda comm, *_: lambda _: comm.Barrier())])


if __name__ == "__main__":
    main()
