"""Rows on a GPU.

Everything runs on the library's current stream, and comes from its pool, which reuses a block only
behind the work queued on that stream. So a table may be dropped as soon as its kernel is launched.
"""

import importlib
import sys
from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.adapt import describe
from hpccoll.arrays.dtypes import DType
from hpccoll.arrays.libraries import copy_of, device_of, is_tensor
from hpccoll.experts.traffic.memory import (
    Addresses,
    Memory,
    Rows,
    Weights,
    accumulator_of,
    numpy_dtype,
    torch_dtype,
)


class DeviceMemory(Memory):
    def __init__(self, library: str, device: str) -> None:
        self.name = f"a {library} array on {device}"
        self._library = sys.modules[library]
        self._device = device
        self._index = int(device.removeprefix("cuda:"))

    @abstractmethod
    def _selected(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def _stream(self) -> int: ...

    @abstractmethod
    def _from_host(self, values: NDArray[Any]) -> Any: ...

    @abstractmethod
    def _to_host(self, array: Any) -> NDArray[Any]: ...

    def adopt(self, array: Any) -> Rows:
        array = array.detach().resolve_neg() if is_tensor(array) else array
        buffer = describe(array, "an array of rows")
        if not buffer.is_plain:
            with self._selected():
                return self.adopt(copy_of(array))
        count, width = buffer.shape
        return Rows(array, buffer.address, count, width, buffer.dtype)

    def gather(self, target: Rows, sources: Addresses) -> None:
        if target.count and target.width:
            self._run("gather", target.address, sources, target.count, target.row_bytes)

    def weighted_sum(
        self, target: Rows, starts: Addresses, sources: Addresses, weights: Weights, dtype: DType
    ) -> None:
        _, address, count, width, target_dtype = target
        if count and width:
            terms = starts, sources, 0 if weights is None else weights
            self._run("weighted_sum", address, target_dtype, *terms, dtype, count, width)

    def dots(self, left: Addresses, right: Addresses, width: int, dtype: DType) -> NDArray[Any]:
        if not (len(left) and width):
            return np.zeros(len(left), accumulator_of(dtype))
        products = self.empty(len(left), 1, accumulator_of(dtype))
        self._run("dots", products.address, left, right, dtype, len(left), width)
        return self._to_host(products.array).reshape(-1)

    def _run(self, kernel: str, *arguments: Any) -> None:
        """NumPy arrays among the arguments are uploaded, and passed by their addresses."""
        launch = getattr(importlib.import_module("hpccoll_kernels.rows.cuda"), kernel)
        with self._selected():
            tables, plain = [], []
            for argument in arguments:
                if isinstance(argument, np.ndarray):
                    tables.append(self._from_host(argument))
                    argument = describe(tables[-1], "a table").address
                plain.append(argument)
            launch(*plain, self._stream())


class CupyMemory(DeviceMemory):
    def holds(self, array: Any) -> bool:
        return isinstance(array, self._library.ndarray) and device_of(array) == self._device

    def empty(self, count: int, width: int, dtype: DType) -> Rows:
        with self._selected():
            return self.adopt(self._library.empty((count, width), dtype))

    def export(self, array: Any) -> Any:
        return array

    def upload(self, values: NDArray[np.float64], like: Any) -> Any:
        with self._selected():
            return self._from_host(values.astype(numpy_dtype(like.dtype)))

    def _to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get())

    def _selected(self) -> Any:
        return self._library.cuda.Device(self._index)

    def _stream(self) -> int:
        return int(self._library.cuda.get_current_stream(self._index).ptr)

    def _from_host(self, values: NDArray[Any]) -> Any:
        return self._library.asarray(values)


class DeviceTensorMemory(DeviceMemory):
    is_torch = True

    def holds(self, array: Any) -> bool:
        return is_tensor(array) and device_of(array) == self._device

    def empty(self, count: int, width: int, dtype: DType) -> Rows:
        shape = (count, width)
        return self.adopt(self._library.empty(shape, dtype=torch_dtype(dtype), device=self._device))

    def export(self, array: Any) -> Any:
        return array.data  # not a view to autograd, so one batch may be changed in place

    def upload(self, values: NDArray[np.float64], like: Any) -> Any:
        return self._from_host(values).to(like.dtype)

    def _to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.numpy(force=True))

    def _selected(self) -> Any:
        return self._library.cuda.device(self._index)

    def _stream(self) -> int:
        return int(self._library.cuda.current_stream(self._index).cuda_stream)

    def _from_host(self, values: NDArray[Any]) -> Any:
        return self._library.from_numpy(values).to(self._device)
