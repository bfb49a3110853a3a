"""Times calls while many requests, or many of the program's own messages, are outstanding.

mpiexec -n 2 python benchmarks/outstanding.py
"""

import time
from collections.abc import Callable

import numpy as np
from duel import duel
from mpi4py import MPI
from speedups import markdown_table

import hpccoll
from hpccoll.bootstrap.launchers import library_name

FEW, MANY = 100, 10_000
UNRECEIVED = 32_000
SAMPLES = 5
CALLS = 1000
MICROSECONDS = 1e6

Start = Callable[[np.ndarray, int], hpccoll.Work]  # takes the request's array and its number


def time_requests(world: hpccoll.ProcessGroup, start: Start, count: int) -> tuple[float, float]:
    """Return the seconds to post a request and to finish one. Rank 1 posts after rank 0."""
    arrays = list(np.full((count, 1), float(world.rank)))
    if world.rank == 1:
        world.comm.Barrier()
    began = time.perf_counter()
    works = [start(array, number) for number, array in enumerate(arrays)]
    posted = time.perf_counter()
    if world.rank == 0:
        world.comm.Barrier()
    released = time.perf_counter()
    for work in works:
        work.wait()
    finished = time.perf_counter()
    if any(array[0] != 1 for array in arrays):
        raise SystemExit("a result is wrong")
    return (posted - began) / count, (finished - released) / count


def request_rows(world: hpccoll.ProcessGroup) -> list[tuple[str, float, float]]:
    def message(array: np.ndarray, tag: int) -> hpccoll.Work:
        transfer = world.recv if world.rank == 0 else world.send
        return transfer(array, 1 - world.rank, tag=tag, async_op=True)

    starts: dict[str, Start] = {
        "all_reduce": lambda array, _: world.all_reduce(array, async_op=True),
        "recv, one tag": lambda array, _: message(array, 0),
        "recv, a tag each": message,
    }
    rows = []
    for name, start in starts.items():
        samples = [[time_requests(world, start, n) for n in (FEW, MANY)] for _ in range(SAMPLES)]
        posting, finishing = np.median(samples, axis=0).T
        rows += [(f"post {name}", *posting), (f"finish {name}", *finishing)]
    return rows


def time_barriers(comm: MPI.Intracomm, unreceived: int) -> float:
    """The messages are on the communicator that makes the calls."""
    peer, nothing = 1 - comm.rank, bytearray()
    sends = [comm.Isend(nothing, peer) for _ in range(unreceived)]
    (seconds,) = duel([lambda _: comm.Barrier()], calls=CALLS, samples=SAMPLES)
    for _ in range(unreceived):
        comm.Recv(nothing, peer)
    MPI.Request.Waitall(sends)
    return seconds


def barrier_rows() -> list[tuple[str, float, float]]:
    comms = {
        "accelerated Barrier": hpccoll.accelerate(MPI.COMM_WORLD.Dup()),
        "MPI's Barrier": MPI.COMM_WORLD.Dup(),
    }
    return [
        (name, time_barriers(comm, 0), time_barriers(comm, UNRECEIVED))
        for name, comm in comms.items()
    ]


def main() -> None:
    world = hpccoll.init()
    rows = [
        [name, f"{few * MICROSECONDS:.2f}", f"{many * MICROSECONDS:.2f}", f"{many / few:.2f}"]
        for name, few, many in request_rows(world) + barrier_rows()
    ]
    if world.rank == 0:
        print(f"{library_name()}: {FEW} or {MANY} requests; 0 or {UNRECEIVED} unreceived messages")
        print(markdown_table(["call", "us with few", "us with many", "ratio"], rows))


if __name__ == "__main__":
    main()
