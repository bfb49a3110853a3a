"""The two GPUs that the device tests run on: a real one, or the stand-in."""

import contextlib
import functools
import os

import numpy as np

from device_support import little_cupy
from device_support.driver import StandInDriver
from hpccoll.bootstrap.launchers import launcher_local_rank
from hpccoll.native import cuda
from hpccoll_kernels.cuda import launch
from hpccoll_kernels.exact import cuda as exact_launch
from hpccoll_kernels.rows import cuda as row_kernels

IS_SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
SLOW_KERNEL_CYCLES = 200_000_000  # about a tenth of a second
SCALAR_PARAMETERS = 6  # of the reduction kernel


class SimulatedGpu:
    def __init__(self, device_count=1):
        from kernel_support import simulator

        simulator.install()
        self.driver = driver = StandInDriver(launcher_local_rank() or 0, device_count)
        self.cupy = little_cupy.install(driver)
        cuda.find_driver = lambda: driver.address_of

        class Runtime(simulator.SimulatedRuntime):
            def function(self, reduction, capacity):
                return driver.add_kernel(
                    self.launcher(reduction, capacity), capacity + SCALAR_PARAMETERS
                )

        def queueing_launcher(formats):
            def launch(threads, stream, arguments):
                run = simulator.exact_launcher(formats)
                driver.enqueue(stream, lambda: run(threads, stream, arguments))

            return launch

        def queued(kernel, *arguments):
            # The kernel follows tables, and a real pool reuses no block ahead of queued work.
            kept = driver.all_memory()
            driver.enqueue(arguments[-1], lambda _kept=kept: kernel(*arguments))

        launch.runtime, exact_launch.launcher = Runtime, queueing_launcher
        for name in row_kernels.__all__:
            setattr(row_kernels, name, functools.partial(queued, getattr(row_kernels, name)))

    def put(self, array):
        return self.cupy.asarray(array.copy())

    def get(self, array):
        """Read without waiting for any stream."""
        return array.memory.copy()

    @contextlib.contextmanager
    def slowly_writing(self, array, values):
        with self.cupy.cuda.Stream() as stream:
            self.driver.enqueue(stream.ptr, lambda: np.copyto(array.memory, values))
            yield


class RealGpu:
    def __init__(self):
        import cupy

        self.cupy = cupy
        self._reader = cupy.cuda.Stream(non_blocking=True)
        self._spin = cupy.RawKernel(
            """extern "C" __global__ void spin(long long cycles) {
                for (long long start = clock64(); clock64() - start < cycles;) {}
            }""",
            "spin",
        )

    def put(self, array):
        content = self.cupy.asarray(np.frombuffer(array.tobytes(), np.uint8))
        return self.cupy.ndarray(array.shape, array.dtype, content.data)

    def get(self, array):
        """Read on a stream that waits for no other."""
        with self._reader:
            return array.get()

    @contextlib.contextmanager
    def slowly_writing(self, array, values):
        finished = self.put(values)
        array[...] = array.copy()  # compiles the copy, which would outlast the slow kernel
        self.cupy.cuda.Device().synchronize()
        with self.cupy.cuda.Stream(non_blocking=True):
            self._spin((1,), (1,), (np.int64(SLOW_KERNEL_CYCLES),))
            array[...] = finished
            yield
