"""Times the CUDA reduction kernel against a device-to-device copy and `cupy.add`.

Bandwidth counts every byte read and written: three arrays for a sum, two for a copy.
"""

import statistics
from collections.abc import Callable

import cupy
import numpy as np

from hpccoll_kernels.cuda import reduce

NBYTES = 256 * 1024 * 1024
SAMPLES = 30
LAUNCHES_PER_SAMPLE = 10  # keeps the GPU busy, so that launch overhead is not timed
DTYPE = np.dtype("float32")


def seconds(launch: Callable[[], object]) -> float:
    start, stop = cupy.cuda.Event(), cupy.cuda.Event()
    launch()
    start.record()
    for _ in range(LAUNCHES_PER_SAMPLE):
        launch()
    stop.record()
    stop.synchronize()
    return cupy.cuda.get_elapsed_time(start, stop) / 1e3 / LAUNCHES_PER_SAMPLE


def main() -> None:
    count = NBYTES // DTYPE.itemsize
    generator = cupy.random.default_rng(0)
    a, b, out = (generator.random(count, dtype=DTYPE) for _ in range(3))
    sources = [a.data.ptr, b.data.ptr]

    def ours() -> None:
        reduce("sum", DTYPE, DTYPE, sources, out.data.ptr, count, divisor=1, stream=0)

    ours()
    if not cupy.array_equal(out, a + b):
        raise SystemExit("the kernel's result is wrong")
    contenders = {
        "hpccoll": (ours, 3),
        "cupy.add": (lambda: cupy.add(a, b, out=out), 3),
        "copy": (lambda: out.data.copy_from_device_async(a.data, NBYTES), 2),
    }
    samples = [[seconds(launch) for launch, _ in contenders.values()] for _ in range(SAMPLES)]
    print(f"# float32 sum of two arrays of {NBYTES >> 20} MiB")
    for (name, (_, arrays)), times in zip(contenders.items(), np.transpose(samples), strict=True):
        median = statistics.median(times)
        print(f"{name:>10} {median * 1e6:8.1f} us {arrays * NBYTES / median / 1e9:8.0f} GB/s")


if __name__ == "__main__":
    main()
