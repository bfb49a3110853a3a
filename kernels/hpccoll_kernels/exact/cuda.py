"""Exact sums of device arrays. Importing this needs neither CUDA nor Numba."""

import itertools
import math
from functools import cache
from pathlib import Path

from hpccoll_kernels.cuda.launch import Launch
from hpccoll_kernels.exact.tally import Format, kernel_name
from hpccoll_kernels.exact.walk import Axis

# Each thread clears and hands over a whole tally, which takes some terms to repay.
FEWEST_TERMS_PER_THREAD = 64
ENOUGH_THREADS = 2**16
# A term changes a limb by less than 2**35, and a thread's limbs are carried only at its end.
MOST_TERMS_PER_THREAD = 2**27


def add_box(
    formats: tuple[Format, ...], box: tuple[Axis, ...], tally: int, x: int, y: int, stream: int
) -> None:
    """Queue on `stream` the addition of a box of terms to a carried tally, leaving it uncarried.

    Addresses are those of device memory, and `stream` is a `CUstream` of the current context.
    """
    if terms := math.prod(axis.length for axis in box):
        threads = min(math.ceil(terms / FEWEST_TERMS_PER_THREAD), ENOUGH_THREADS)
        threads = max(threads, math.ceil(terms / MOST_TERMS_PER_THREAD))
        launcher(formats)(threads, stream, (tally, x, y, *itertools.chain(*box)))


@cache
def launcher(formats: tuple[Format, ...]) -> Launch:
    """All that exact kernels ask of a GPU."""
    from hpccoll_kernels.cuda import driver  # needs the CUDA extras

    build = (f"{__package__}.cuda_kernels:compile_ptx", formats)
    return driver.Kernel(kernel_name(formats), build, Path(__file__).parent).launch
