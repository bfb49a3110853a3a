"""Checks predicted times against measured ones, on one node and on a 1 Gbit/s link.

The model's parameters come from separate, simpler measurements. It starts the jobs itself, and
making the two nodes takes root's rights:

python benchmarks/pricing_error.py
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import hpccoll
from hpccoll.cli.explain import Ranking
from hpccoll.schedules import registry
from hpccoll.schedules.cost import Link, Machine

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support import launch, two_nodes

KIB, MIB = 2**10, 2**20
SIZES = {
    "one-node": (8, 4 * KIB, 64 * KIB, MIB, 16 * MIB),
    "two-nodes": (8, 64 * KIB, MIB, 4 * MIB),
}
COLLECTIVES = ("all_reduce", "reduce", "broadcast")
RANKS = 2
CALIBRATION_BYTES = 2 * MIB
BATCH_BYTES = 256 * KIB  # shorter calls are timed in batches of about this much
LONGEST_BATCH = 50
REPEATS = 5
JOB_SECONDS = 300


def seconds_per_call(world: hpccoll.ProcessGroup, call: Callable[[], object], nbytes: int) -> float:
    """The median, over the repeats, of the slowest rank's time."""
    batch = min(max(BATCH_BYTES // nbytes, 1), LONGEST_BATCH)
    call()
    samples = []
    for _ in range(REPEATS):
        world.barrier()
        start = time.perf_counter()
        for _ in range(batch):
            call()
        samples.append(world.all_reduce(time.perf_counter() - start, "max") / batch)
    return float(statistics.median(samples))


def calibrate(world: hpccoll.ProcessGroup) -> Machine:
    """A barrier is one latency, a long message there and back gives the bandwidth."""
    x, y = np.ones((2, CALIBRATION_BYTES // 4), np.float32)
    peer = 1 - world.rank

    def there_and_back() -> None:
        if world.rank == 0:
            world.send(x, peer)
        world.recv(x, peer)
        if world.rank == 1:
            world.send(x, peer)

    latency = seconds_per_call(world, world.barrier, nbytes=1)
    one_way = seconds_per_call(world, there_and_back, x.nbytes) / 2
    adding = seconds_per_call(world, lambda: np.add(x, y, out=x), x.nbytes)
    link = Link(latency, x.nbytes / one_way)
    return Machine(link, link, x.nbytes / adding)  # two ranks use only one of the levels


def alternating_roots(call: Callable[..., object]) -> None:
    """With one root, the calls of a batch would overlap."""
    for root in range(RANKS):
        call(root=root)


def errors(world: hpccoll.ProcessGroup, layout: str, machine: Machine) -> Iterator[float]:
    """Print each comparison, and yield the factor by which the prediction is off."""
    nodes = 1 if layout == "one-node" else RANKS
    for collective in COLLECTIVES:
        ranking = Ranking(collective, nodes, RANKS // nodes)
        for nbytes in SIZES[layout]:
            x = np.zeros(nbytes // 4, np.float32)
            predictions = {entry.name: entry.seconds for entry in ranking.entries(nbytes, machine)}
            for name in registry.names(collective):
                call = partial(getattr(world, collective), x, algorithm=name)
                if collective == "all_reduce":
                    measured = seconds_per_call(world, call, nbytes)
                else:
                    each_root = partial(alternating_roots, call)
                    measured = seconds_per_call(world, each_root, nbytes) / RANKS
                ratio = predictions[name] / measured
                if world.rank == 0:
                    times = f"{predictions[name] * 1e6:.1f} | {measured * 1e6:.1f}"
                    print(f"| {collective} | {name} | {nbytes} | {times} | {ratio:.2f} |")
                yield max(ratio, 1 / ratio)


def measure(layout: str) -> None:
    world = hpccoll.init()
    machine = calibrate(world)
    if world.rank == 0:
        print(
            f"{layout}: latency {machine.local.latency * 1e6:.2f} us, "
            f"bandwidth {machine.local.bandwidth / 1e9:.3f} GB/s, "
            f"reduction {machine.reduce_bandwidth / 1e9:.1f} GB/s"
        )
        print("| collective | algorithm | bytes | predicted us | measured us | ratio |")
        print("|---|---|---|---|---|---|")
    factors = list(errors(world, layout, machine))
    if world.rank == 0:
        print(
            f"{layout}: over {len(factors)} cases, the prediction is off by a factor of "
            f"{statistics.median(factors):.2f} at the median and {max(factors):.2f} at worst\n",
            flush=True,
        )


def launch_job(layout: str) -> None:
    arguments = [__file__, "--as-rank-in", layout]
    start = partial(launch.mpiexec, RANKS, *arguments, timeout=JOB_SECONDS, capture=False)
    if layout == "one-node":
        job = start()
    else:
        one_each = two_nodes.Placement("one each", (1, 1))
        with two_nodes.two_nodes(shaped=True) as rig, rig.placing(one_each):
            job = start()
    if job.status != 0:
        raise launch.JobError(f"the {layout} job ended with status {job.status}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--as-rank-in", choices=SIZES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank_in:
        measure(options.as_rank_in)
        return
    try:
        for layout in options.layouts:
            launch_job(layout)
    except (two_nodes.RigUnavailableError, launch.JobError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
