"""Rows in host memory. Tensors are handled as NumPy views, which the group moves fastest."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.adapt import describe
from hpccoll.arrays.dtypes import DType
from hpccoll.arrays.libraries import is_tensor
from hpccoll.experts.traffic.memory import (
    Addresses,
    Memory,
    Rows,
    Weights,
    accumulator_of,
    numpy_dtype,
)
from hpccoll.experts.traffic.pool import Pool
from hpccoll_kernels.float_mode import in_default_mode
from hpccoll_kernels.routing import address_of
from hpccoll_kernels.rows import cpu


class NumpyMemory(Memory):
    name = "a NumPy array"
    empty = staticmethod(Pool().empty)  # one for the process, so that a model's layers share it

    def holds(self, array: Any) -> bool:
        return isinstance(array, np.ndarray)

    def adopt(self, array: Any) -> Rows:
        dtype = numpy_dtype(array.dtype)
        plain = np.ascontiguousarray(array, dtype)
        if not plain.flags.aligned:
            plain = plain.copy()
        count, width = plain.shape
        return Rows(plain, address_of(plain), count, width, dtype)

    def adopt_if_like(self, array: Any, count: int, other: Rows) -> Rows | None:
        width, dtype = other.width, other.dtype
        is_like = type(array) is np.ndarray and array.shape == (count, width)
        if is_like and array.dtype == dtype and array.flags.carray and not self.is_torch:
            return Rows(array, address_of(array), count, width, dtype)
        return None

    def export(self, array: Any) -> Any:
        return array

    @in_default_mode
    def upload(self, values: NDArray[np.float64], like: Any) -> Any:
        return self.export(values.astype(numpy_dtype(like.dtype)))

    def gather(self, target: Rows, sources: Addresses) -> None:
        _, address, count, width, dtype = target
        if count:
            cpu.gather(address, address_of(sources), count, width * dtype.itemsize)

    def weighted_sum(
        self, target: Rows, starts: Addresses, sources: Addresses, weights: Weights, dtype: DType
    ) -> None:
        _, address, count, width, target_dtype = target
        if count:
            table = 0 if weights is None else address_of(weights)
            terms = address_of(starts), address_of(sources), table
            cpu.weighted_sum(address, target_dtype, *terms, dtype, count, width)

    def dots(self, left: Addresses, right: Addresses, width: int, dtype: DType) -> NDArray[Any]:
        products = np.zeros(len(left), accumulator_of(dtype))
        if len(left) and width:
            tables = address_of(left), address_of(right)
            cpu.dots(address_of(products), *tables, dtype, len(left), width)
        return products


class HostTensorMemory(NumpyMemory):
    name = "a torch tensor on cpu"
    is_torch = True

    def holds(self, array: Any) -> bool:
        return is_tensor(array) and bool(array.is_cpu)

    def adopt(self, array: Any) -> Rows:
        return super().adopt(describe(array.resolve_neg(), "an array of rows").owner)

    def export(self, array: Any) -> Any:
        torch = sys.modules["torch"]
        if array.dtype.kind == "f":
            return torch.from_numpy(array)
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
