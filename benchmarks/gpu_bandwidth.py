"""Compares an all-reduce of `empty()` arrays with a device-to-device copy, on one shared GPU.

mpiexec -n 2 python benchmarks/gpu_bandwidth.py

Bandwidth counts every byte that any rank reads or writes. In a two-shot on p ranks, each rank reads
p chunks and writes one, and then copies p - 1: together, 3p - 1 times the array.
"""

import statistics
import time

import cupy
import numpy as np
from gpu_kernel import DTYPE, NBYTES, SAMPLES, seconds

import hpccoll
from hpccoll.cli.bench.trial import describe_gpus, slowest

TARGET_SHARE = 0.7


def all_reduce_seconds(world: hpccoll.ProcessGroup, x: cupy.ndarray) -> float:
    x.fill(1)
    cupy.cuda.Device().synchronize()
    world.barrier()
    start = time.perf_counter()
    world.all_reduce(x, algorithm="two_shot")
    return time.perf_counter() - start


def main() -> None:
    world = hpccoll.init(device="cuda")
    x = world.empty(NBYTES // DTYPE.itemsize, DTYPE, device="cuda")
    all_reduce_seconds(world, x)  # compiles
    samples = slowest(world.comm, [all_reduce_seconds(world, x) for _ in range(SAMPLES)])
    if not (x == world.size).all():
        raise SystemExit("the all-reduce's result is wrong")
    gpus = describe_gpus(world)
    world.barrier()  # the copy has the GPU to itself
    if world.rank == 0:
        out = cupy.empty_like(x)
        copy = statistics.median(
            seconds(lambda: out.data.copy_from_device_async(x.data, NBYTES)) for _ in range(SAMPLES)
        )
        ours = float(np.median(samples))
        our_rate, copy_rate = (3 * world.size - 1) * NBYTES / ours, 2 * NBYTES / copy
        print(f"# {NBYTES >> 20} MiB from empty(), {gpus}")
        print(f"all-reduce {ours * 1e6:8.1f} us {our_rate / 1e9:8.0f} GB/s")
        print(f"      copy {copy * 1e6:8.1f} us {copy_rate / 1e9:8.0f} GB/s")
        print(f"     share {our_rate / copy_rate:.0%}; on one GPU the target is {TARGET_SHARE:.0%}")
    world.barrier()


if __name__ == "__main__":
    main()
