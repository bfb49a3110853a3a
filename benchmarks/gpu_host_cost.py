"""Times the host's part of a warm all-reduce on a GPU array, behind a driver that does nothing.

mpiexec -n 2 python benchmarks/gpu_host_cost.py

It needs numba-cuda, but no GPU. The tests' stand-in driver sets the group up and counts one call's
driver calls, and then functions that return at once take its place. The arrays are the stand-in's,
whose `get_current_stream` is Python where CuPy's is compiled.
"""

import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import hpccoll
from hpccoll.cli.bench.trial import slowest
from hpccoll.native.gpu_layout import CUDA_SUCCESS, THROUGH_HOST_BYTES, Driver, GpuState

CALLS_PER_SAMPLE = 200
SAMPLES = 25
CALLS_UNTIL_WARM = 2
DTYPE = np.dtype("float32")
SIZES = {"16 B": 16, "4 KiB": 4 << 10, "256 KiB": 256 << 10, "4 MiB": 4 << 20}


def simulated_driver() -> Any:
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    from device_support.backends import SimulatedGpu

    return SimulatedGpu().driver


@contextmanager
def doing_nothing(state: GpuState) -> Iterator[None]:
    import numba

    context = state.context

    @numba.cfunc("int32()")  # the caller takes its arguments off the stack, so any may be passed
    def succeed() -> int:
        return CUDA_SUCCESS

    @numba.cfunc("int32(CPointer(int64))")
    def get_context(result: Any) -> int:
        result[0] = context
        return CUDA_SUCCESS

    original = Driver.from_buffer_copy(state.driver)
    for name, *_ in Driver._fields_:
        setattr(state.driver, name, (get_context if name == "cuCtxGetCurrent" else succeed).address)
    try:
        yield
    finally:
        state.driver = original


def microseconds(world: hpccoll.ProcessGroup, x: Any) -> float:
    def sample() -> float:
        world.barrier()
        start = time.perf_counter()
        for _ in range(CALLS_PER_SAMPLE):
            world.all_reduce(x)
        return (time.perf_counter() - start) / CALLS_PER_SAMPLE

    return 1e6 * float(statistics.median(slowest(world.comm, [sample() for _ in range(SAMPLES)])))


def driver_calls(world: hpccoll.ProcessGroup, driver: Any, x: Any) -> int:
    """A call that has to wait for its peer makes its context current again, so take the fewest."""
    counts = []
    for _ in range(CALLS_UNTIL_WARM + SAMPLES):
        driver.calls.clear()
        world.all_reduce(x)
        counts.append(driver.calls.total())
    return int(max(world.comm.allgather(min(counts[CALLS_UNTIL_WARM:]))))


def main() -> None:
    driver = simulated_driver()
    world = hpccoll.init(device="cuda")
    world.comm.Barrier()
    driver.stop_working()
    zeros = sys.modules["cupy"].zeros
    arrays = {size: zeros(nbytes // DTYPE.itemsize, DTYPE) for size, nbytes in SIZES.items()}
    calls = {size: driver_calls(world, driver, x) for size, x in arrays.items()}
    with doing_nothing(world._state.endpoint.gpu.state):
        times = {size: microseconds(world, x) for size, x in arrays.items()}
    if world.rank == 0:
        print(f"Simulated: {world.size} ranks, behind a driver that does nothing")
        print("| size | route | host us | driver calls |")
        for size, nbytes in SIZES.items():
            route = "through the host" if nbytes <= THROUGH_HOST_BYTES else "CUDA IPC"
            print(f"| {size} | {route} | {times[size]:.1f} | {calls[size]} |")


if __name__ == "__main__":
    main()
