"""Rows in host memory. Tensors are handled as NumPy views, which the group moves fastest."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import tensors
from hpccoll.arrays.dtypes import BYTE, DType
from hpccoll.arrays.libraries import is_tensor
from hpccoll.experts.traffic.memory import Memory, Rows, dtype_of
from hpccoll_kernels.routing import address_of
from hpccoll_kernels.rows import cpu

ALIGNMENT = 64  # as torch's own, since a BLAS may round differently at other alignments
HEADROOM = 1.25  # so that the next routing, which is a little different, still fits
SPARE_BLOCKS = 3  # as many as one call borrows


class NumpyMemory(Memory):
    name = "a NumPy array"

    def __init__(self) -> None:
        # Touching fresh pages costs more than copying the rows, so borrowed ones are kept.
        self._spare: list[NDArray[np.uint8]] = []

    def holds(self, array: Any) -> bool:
        return isinstance(array, np.ndarray)

    def adopt(self, array: Any) -> Rows:
        dtype = dtype_of(array)
        plain = np.ascontiguousarray(array, dtype)
        if not plain.flags.aligned:
            plain = plain.copy()
        count, width = plain.shape
        return Rows(plain, address_of(plain), count, width, dtype)

    def empty(self, count: int, width: int, dtype: DType) -> Rows:
        block = np.empty(count * width * dtype.itemsize + ALIGNMENT, BYTE)
        return _rows_in(block, count, width, dtype)

    def export(self, array: Any) -> Any:
        return array

    def borrow(self, count: int, width: int, dtype: DType) -> Rows:
        nbytes = count * width * dtype.itemsize + ALIGNMENT
        block = self._spare.pop() if self._spare else None
        if block is None or len(block) < nbytes:
            block = np.empty(int(nbytes * HEADROOM), BYTE)
        return _rows_in(block, count, width, dtype)

    def give_back(self, *borrowed: Rows) -> None:
        for rows in borrowed:
            if len(self._spare) < SPARE_BLOCKS:
                self._spare.append(rows.array.base)

    def upload(self, values: NDArray[np.float64], like: Any) -> Any:
        return self.export(values.astype(dtype_of(like)))

    def download(self, rows: Rows) -> NDArray[Any]:
        return np.asarray(rows.array)

    def run(self, kernel: str, *arguments: Any) -> None:
        plain = [address_of(each) if type(each) is np.ndarray else each for each in arguments]
        getattr(cpu, kernel)(*plain)


class HostTensorMemory(NumpyMemory):
    name = "a torch tensor on cpu"
    is_torch = True

    def holds(self, array: Any) -> bool:
        return is_tensor(array) and bool(array.is_cpu)

    def adopt(self, array: Any) -> Rows:
        return super().adopt(tensors.describe(array.resolve_neg(), "an array of rows").owner)

    def export(self, array: Any) -> Any:
        torch = sys.modules["torch"]
        if array.dtype.kind == "f":
            return torch.from_numpy(array)
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def _rows_in(block: NDArray[np.uint8], count: int, width: int, dtype: DType) -> Rows:
    start = address_of(block)
    offset = -start % ALIGNMENT
    array: NDArray[Any] = np.ndarray((count, width), dtype, block, offset)
    return Rows(array, start + offset, count, width, dtype)
