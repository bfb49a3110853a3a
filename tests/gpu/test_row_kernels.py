"""The row kernels on a real GPU, against NumPy."""

import pytest

from hpccoll_kernels.rows import cuda
from kernel_support.row_checks import RowChecks

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")


class Gpu:
    def allocate(self, nbytes):
        return cupy.empty(nbytes, cupy.uint8)

    def address_of(self, block):
        return block.data.ptr

    def run(self, block, image, kernel, *arguments):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            block.set(image, stream)
            getattr(cuda, kernel)(*arguments, stream.ptr)
            return block.get()


class TestOnTheGpu(RowChecks):
    device = Gpu()
    widths = (0, 1, 7, 8, 33, 64, 107, 1024, 1067, 2304)
