"""Reuses large host arrays, because touching fresh pages costs as much as copying rows to them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import BYTE, DType
from hpccoll_kernels.routing import address_of

ALIGNMENT = 64  # as torch's own, since a BLAS may round differently at other alignments
SMALLEST_KEPT_BYTES = 128 << 10  # below this, malloc reuses memory itself
MOST_KEPT_BYTES = 256 << 20
MOST_KEPT_BLOCKS = 8
HEADROOM = 1.125  # so that the next routing, which is a little different, still fits
LOOSEST_FIT = 2  # an array that the user keeps must not pin a far larger block


class Block(NamedTuple):
    memory: NDArray[np.uint8]
    address: int  # of its aligned part
    nbytes: int


def _aligned(nbytes: int) -> tuple[NDArray[np.uint8], int, int]:
    """Return new memory, and the offset and address of `nbytes` aligned bytes in it."""
    memory = np.empty(nbytes + ALIGNMENT, BYTE)
    start = address_of(memory)
    offset = -start % ALIGNMENT
    return memory, offset, start + offset


class Pool:
    """It takes no lock, as the garbage collector may return a block at any time, in any thread."""

    def __init__(self) -> None:
        self._spare: dict[int, Block] = {}  # by address, oldest first

    def empty(self, count: int, width: int, dtype: DType) -> tuple[NDArray[Any], int]:
        """Return a matrix and its address. Its block comes back once no view of it is left."""
        nbytes = count * width * dtype.itemsize
        if SMALLEST_KEPT_BYTES <= nbytes <= MOST_KEPT_BYTES:
            block = self._take(nbytes)
            return np.ndarray((count, width), dtype, np.asarray(Lease(self, block))), block.address
        memory, offset, address = _aligned(nbytes)
        return np.ndarray((count, width), dtype, memory, offset), address

    def keep(self, block: Block) -> None:
        self._spare[block.address] = block
        kept_bytes = 0
        for newer_count, spare in enumerate(reversed(self._spare.copy().values())):
            kept_bytes += spare.nbytes
            if kept_bytes > MOST_KEPT_BYTES or newer_count >= MOST_KEPT_BLOCKS:
                self._spare.pop(spare.address, None)

    def _take(self, nbytes: int) -> Block:
        # The newest is the likeliest to be in the cache still.
        for block in reversed(self._spare.copy().values()):
            fits = nbytes <= block.nbytes <= nbytes * LOOSEST_FIT
            if fits and self._spare.pop(block.address, None) is not None:
                return block
        nbytes = int(nbytes * HEADROOM)
        memory, _, address = _aligned(nbytes)
        return Block(memory, address, nbytes)


class Lease:
    """Owns a block on behalf of the arrays and tensors that lie in it."""

    def __init__(self, pool: Pool, block: Block) -> None:
        self._pool = pool
        self._block = block
        self.__array_interface__ = {
            "version": 3,
            "data": (block.address, False),
            "shape": (block.nbytes,),
            "typestr": "|u1",
        }

    def __del__(self) -> None:
        self._pool.keep(self._block)
