"""Compares a stage-to-stage transfer with mpi4py's Send and Recv.

mpiexec -n 2 python benchmarks/transfers.py
"""

import numpy as np
from duel import calls_per_sample, duel, print_row
from host import SIZES

import hpccoll
from hpccoll.bootstrap.launchers import library_name
from hpccoll.config.values import parse_size
from hpccoll.pipeline import recv_from_prev_pipeline_rank_, send_to_next_pipeline_rank


def values_of(rank: int, nbytes: int) -> np.ndarray:
    return np.random.default_rng(rank).random(nbytes // 4, np.float32)


def compare(group: hpccoll.ProcessGroup, nbytes: int) -> list[float]:
    """The ranks take turns to send."""
    comm, rank, peer = group.comm, group.rank, 1 - group.rank
    values = values_of(rank, nbytes)
    x, out = values.copy(), np.zeros_like(values)

    def ours(number: int) -> None:
        if number % 2 == rank:
            send_to_next_pipeline_rank(x, group)
        else:
            recv_from_prev_pipeline_rank_(out, group)

    def theirs(number: int) -> None:
        if number % 2 == rank:
            comm.Send(x, peer)
        else:
            comm.Recv(out, peer)

    for number in range(4):
        out[...] = 0
        ours(number)
        if number % 2 == peer and not np.array_equal(out, values_of(peer, nbytes)):
            raise SystemExit(f"a transfer of {nbytes} bytes arrived wrong")
    calls = calls_per_sample(nbytes)
    return duel([ours, theirs], calls=calls, prepare=lambda: np.copyto(x, values))


def main() -> None:
    world = hpccoll.init()
    mpi_only = hpccoll.ProcessGroup(world.comm, hpccoll.CollectiveConfig(shared_memory=False))
    if world.rank == 0:
        print(f"{library_name()}: speed-up (hpccoll's microseconds)")
        print("| link |", " | ".join(SIZES), "| mean | worst |")
    for name, group in (("shared memory", world), ("MPI", mpi_only)):
        print_row(name, [compare(group, parse_size(size)) for size in SIZES])


if __name__ == "__main__":
    main()
