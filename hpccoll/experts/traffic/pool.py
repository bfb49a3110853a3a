"""Reuses large host arrays, because touching fresh pages costs as much as copying rows to them."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from hpccoll.arrays.dtypes import BYTE, DType
from hpccoll.experts.traffic.memory import Rows
from hpccoll_kernels.routing import address_of

ALIGNMENT = 64  # as torch's own, since a BLAS may round differently at other alignments
SMALLEST_KEPT_BYTES = 128 << 10  # below this, malloc reuses memory itself
MOST_KEPT_BYTES = 256 << 20
MOST_KEPT_BLOCKS = 8
HEADROOM = 1.125  # so that the next routing, which is a little different, still fits
LOOSEST_FIT = 2  # an array that the user keeps must not pin a far larger block


class Storage(np.ndarray[Any, Any]):
    """NumPy skips a view's base only for one of the same class, so views keep a tenant alive."""


class Block:
    """Aligned memory for one matrix at a time, its tenant."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.storage = Storage(nbytes + ALIGNMENT, BYTE)
        start = address_of(self.storage)
        self.offset = -start % ALIGNMENT
        self.address = start + self.offset
        self.tenant: Callable[[], object] = lambda: None  # or a weak reference


class Pool:
    """Remembers the blocks last used. One that it forgets is freed with its tenant."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []  # the latest first, as it is the likeliest to be in cache
        self._lock = threading.Lock()

    def empty(self, count: int, width: int, dtype: DType) -> Rows:
        """Return a matrix whose block may be used again once no view of it is left."""
        nbytes, blocks = count * width * dtype.itemsize, self._blocks
        with self._lock:
            for block in blocks:
                if block.tenant() is None and nbytes <= block.nbytes <= nbytes * LOOSEST_FIT:
                    blocks.remove(block)
                    blocks.insert(0, block)
                    break
            else:
                block = self._new_block(nbytes)
            array = np.ndarray((count, width), dtype, block.storage, block.offset)
            block.tenant = weakref.ref(array)
        return Rows(array, block.address, count, width, dtype)

    def _new_block(self, nbytes: int) -> Block:
        if not SMALLEST_KEPT_BYTES <= nbytes <= MOST_KEPT_BYTES / HEADROOM:
            return Block(nbytes)
        block, blocks = Block(int(nbytes * HEADROOM)), self._blocks
        blocks.insert(0, block)
        del blocks[MOST_KEPT_BLOCKS:]
        while sum(kept.nbytes for kept in blocks) > MOST_KEPT_BYTES:
            blocks.pop()
        return block
