"""Rows in host memory. Tensors are handled as NumPy views, which the group moves fastest."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import tensors
from hpccoll.arrays.dtypes import DType
from hpccoll.arrays.libraries import is_tensor
from hpccoll.experts.traffic.memory import Memory, Rows, dtype_of
from hpccoll.experts.traffic.pool import Pool
from hpccoll_kernels.routing import address_of
from hpccoll_kernels.rows import cpu

_pool = Pool()  # one for the process, so that a model's layers share it


class NumpyMemory(Memory):
    name = "a NumPy array"

    def holds(self, array: Any) -> bool:
        return isinstance(array, np.ndarray)

    def adopt(self, array: Any) -> Rows:
        dtype = dtype_of(array)
        plain = np.ascontiguousarray(array, dtype)
        if not plain.flags.aligned:
            plain = plain.copy()
        count, width = plain.shape
        return Rows(plain, address_of(plain), count, width, dtype)

    def adopt_if_like(self, array: Any, count: int, other: Rows) -> Rows | None:
        _, _, _, width, dtype = other
        shape = (count, width)
        is_like = type(array) is np.ndarray and array.shape == shape and array.dtype == dtype
        if is_like and array.flags.carray and not self.is_torch:
            return Rows(array, address_of(array), count, width, dtype)
        return None

    def empty(self, count: int, width: int, dtype: DType) -> Rows:
        array, address = _pool.empty(count, width, dtype)
        return Rows(array, address, count, width, dtype)

    def export(self, array: Any) -> Any:
        return array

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
