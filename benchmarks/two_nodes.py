"""Times an all-reduce between two nodes of two ranks on a 1 Gbit/s link, as Markdown rows.

It makes the nodes and starts the jobs itself, which takes root's rights:

python benchmarks/two_nodes.py
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import hpccoll

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support import launch, two_nodes

MESSAGE_BYTES = 32 * 2**20
FLOOR_SECONDS = MESSAGE_BYTES * 8 / two_nodes.SHAPED_BITS_PER_SECOND
PATTERN_LENGTH = 1021  # a prime, so that a misplaced segment shows
JOB_SECONDS = 600
PLACEMENTS = {each.name: each for each in (two_nodes.BLOCK, two_nodes.ROUND_ROBIN)}
COLUMNS = ("placement", "call", "ms", "x floor", "wire out", "wire back", "hidden")

Array = NDArray[np.float32]
Contender = Callable[[Array], object]


class Sample(NamedTuple):
    seconds: float  # of the slowest rank
    sent: float  # by this rank's node, over the message's bytes
    received: float


class Sampler:
    """Runs all-reduces on fresh data, and checks each result."""

    def __init__(self, world: hpccoll.ProcessGroup, repeats: int) -> None:
        self._world = world
        self._repeats = repeats
        count = MESSAGE_BYTES // np.dtype(np.float32).itemsize
        self._pattern = (np.arange(count) % PATTERN_LENGTH).astype(np.float32)
        self._x = np.empty_like(self._pattern)

    def medians(self, *contenders: Contender) -> list[Sample]:
        """The contenders take turns, so that each meets every state of the machine."""
        _warm_up, *rounds = (
            [self._sample(contender) for contender in contenders] for _ in range(1 + self._repeats)
        )
        return [Sample(*median) for median in np.median(rounds, axis=0)]

    def _sample(self, contender: Contender) -> Sample:
        world = self._world
        np.add(self._pattern, world.rank, out=self._x)
        before = two_nodes.bytes_on_link()
        world.barrier()
        start = time.perf_counter()
        contender(self._x)
        seconds = world.all_reduce(time.perf_counter() - start, "max")
        sent, received = np.subtract(two_nodes.bytes_on_link(), before) / MESSAGE_BYTES
        if not np.array_equal(self._x, self._pattern * world.size + sum(range(world.size))):
            raise RuntimeError(f"{contender} gave a wrong result")
        return Sample(seconds, sent, received)


def measure(placement: str, repeats: int) -> None:
    """What each rank runs. MPI is imported late, since the launching process must not start it."""
    from mpi4py import MPI

    from hpccoll.bootstrap.launchers import library_name

    world = hpccoll.init()
    sampler = Sampler(world, repeats)

    def report(call: str, sample: Sample, hidden: str = "-") -> None:
        times = f"{sample.seconds * 1e3:.0f}", f"{sample.seconds / FLOOR_SECONDS:.2f}"
        wire = f"{sample.sent:.3f}", f"{sample.received:.3f}"
        if world.rank == 0:
            print_row(placement, call, *times, *wire, hidden)

    ours, theirs = sampler.medians(
        world.all_reduce, lambda x: world.comm.Allreduce(MPI.IN_PLACE, x)
    )
    report("all_reduce", ours)
    report(f"Allreduce of {library_name()}", theirs)

    with hpccoll.ProcessGroup(world.comm, hpccoll.CollectiveConfig(progress_thread=True)) as group:
        (blocking,) = sampler.medians(group.all_reduce)
        report("all_reduce with progress_thread", blocking)

        def sleep_meanwhile(x: Array) -> None:
            work = group.all_reduce(x, async_op=True)
            time.sleep(blocking.seconds)
            work.wait()

        (overlapped,) = sampler.medians(sleep_meanwhile)
        hidden = (2 * blocking.seconds - overlapped.seconds) / blocking.seconds
        report("the same, async, with an equal sleep", overlapped, f"{hidden:.0%}")


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def launch_jobs(placements: list[str], repeats: int) -> None:
    with two_nodes.two_nodes(shaped=True) as rig:
        print(f"{MESSAGE_BYTES // 2**20} MiB of float32; the floor is {FLOOR_SECONDS * 1e3:.0f} ms")
        print_row(*COLUMNS)
        print_row(*["---"] * len(COLUMNS))
        for name in placements:
            placement = PLACEMENTS[name]
            arguments = [__file__, "--as-rank-in", name, "--repeats", repeats]
            with rig.placing(placement):
                job = launch.mpiexec(
                    placement.ranks, *arguments, timeout=JOB_SECONDS, capture=False
                )
            if job.status != 0:
                raise launch.JobError(f"the job in {name} placement ended with status {job.status}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--placements", nargs="+", choices=PLACEMENTS, default=list(PLACEMENTS))
    parser.add_argument("--repeats", type=int, default=9, help="samples behind each median")
    parser.add_argument("--as-rank-in", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.as_rank_in:
        measure(options.as_rank_in, options.repeats)
        return
    try:
        launch_jobs(options.placements, options.repeats)
    except (two_nodes.RigUnavailableError, launch.JobError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
