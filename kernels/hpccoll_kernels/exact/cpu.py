"""Exact sums of host arrays. The kernels run with the GIL released."""

import ctypes
import itertools
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from hpccoll_kernels import native
from hpccoll_kernels.exact import tally
from hpccoll_kernels.exact.tally import Format, kernel_name
from hpccoll_kernels.exact.walk import Walk

KERNEL_PARAMETERS = 5


class Terms:
    """The elements of one array, or the products of two, in given formats and layouts."""

    def __init__(self, formats: tuple[Format, ...], walk: Walk) -> None:
        self.kernel = _kernel(formats)
        self.walk = walk
        self._box = np.array([*itertools.chain(*walk.box)], np.int64)
        self.box_address = self._box.ctypes.data


class Accumulator:
    """A tally and the memory that filling it takes, for one thread at a time."""

    def __init__(self, factors: int) -> None:
        self.tally = np.zeros(tally.words_for(factors), np.int64)
        self._scratch = np.zeros(tally.SCRATCH_WORDS, np.int64)
        self._tally_address = self.tally.ctypes.data
        self._scratch_address = self._scratch.ctypes.data

    def clear(self) -> None:
        self.tally.fill(0)

    def add(self, terms: Terms, x: int, y: int) -> None:
        """Add the terms of the arrays at these addresses, and carry. For a sum, `y` is `x`."""
        corners = terms.walk.corners(x, y) if terms.walk.outer else [(x, y)]
        for corner in corners:
            terms.kernel(self._tally_address, self._scratch_address, terms.box_address, *corner)


@cache
def _kernel(formats: tuple[Format, ...]) -> Callable[..., None]:
    build = f"{__package__}.cpu_kernels:define"
    address = native.load(kernel_name(formats), (Path(__file__).parent,), build, formats)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * KERNEL_PARAMETERS)(address)
