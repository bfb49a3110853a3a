"""The two GPUs that the device tests run on: a real one, or the stand-in."""

import contextlib
import os

import numpy as np

from device_support.stand_in import CALLERS_STREAM, StandInArray, StandInRuntime
from hpccoll.native import cuda_runtime
from hpccoll_kernels.exact import cuda as exact_launch

IS_SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
SLOW_KERNEL_CYCLES = 200_000_000  # about a tenth of a second


class SimulatedGpu:
    def __init__(self):
        from kernel_support import simulator

        simulator.install()
        self.runtime = StandInRuntime()
        cuda_runtime.load = lambda: self.runtime

        def queueing_launcher(formats):
            def launch(threads, stream, arguments):
                run = simulator.exact_launcher(formats)
                self.runtime.enqueue(stream, "kernel", lambda: run(threads, stream, arguments))

            return launch

        exact_launch.launcher = queueing_launcher

    def put(self, array):
        return StandInArray(self.runtime.adopt(array.copy()))

    def get(self, array):
        """Read without waiting for any stream."""
        return array.memory.copy()

    @contextlib.contextmanager
    def slowly_writing(self, array, values):
        self.runtime.enqueue(CALLERS_STREAM, "caller", lambda: np.copyto(array.memory, values))
        yield


class RealGpu:
    def __init__(self):
        import cupy

        self._cupy = cupy
        self._reader = cupy.cuda.Stream(non_blocking=True)
        self._spin = cupy.RawKernel(
            """extern "C" __global__ void spin(long long cycles) {
                for (long long start = clock64(); clock64() - start < cycles;) {}
            }""",
            "spin",
        )

    def put(self, array):
        content = self._cupy.asarray(np.frombuffer(array.tobytes(), np.uint8))
        return self._cupy.ndarray(array.shape, array.dtype, content.data)

    def get(self, array):
        """Read on a stream that waits for no other."""
        with self._reader:
            return array.get()

    @contextlib.contextmanager
    def slowly_writing(self, array, values):
        finished = self.put(values)
        array[...] = array.copy()  # compiles the copy, which would outlast the slow kernel
        self._cupy.cuda.Device().synchronize()
        with self._cupy.cuda.Stream(non_blocking=True):
            self._spin((1,), (1,), (np.int64(SLOW_KERNEL_CYCLES),))
            array[...] = finished
            yield
