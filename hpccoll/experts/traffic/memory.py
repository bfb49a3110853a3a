"""Where rows live, on the host or a GPU: how to make arrays there, and run kernels on them."""

import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import FLOAT32, HALVES, DType, named
from hpccoll.arrays.libraries import is_tensor

Addresses = NDArray[np.int64]


class Rows(NamedTuple):
    """A C-contiguous matrix that the kernels and the group can use where it lies."""

    array: Any
    address: int
    count: int  # type: ignore[assignment]
    width: int
    dtype: DType

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize


def dtype_of(array: Any) -> DType:
    dtype = array.dtype
    if isinstance(dtype, np.dtype):
        return dtype if dtype.isnative else dtype.newbyteorder("=")
    return named(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def accumulator_of(dtype: DType) -> DType:
    return FLOAT32 if dtype in HALVES else dtype


def on_host(array: Any, dtype: type[np.generic]) -> NDArray[Any]:
    """Return a routing's values as a plain NumPy array."""
    if is_tensor(array):
        array = array.detach().to("cpu", torch_dtype(np.dtype(dtype))).numpy(force=True)
    elif not isinstance(array, np.ndarray):
        array = array.get()
    plain = np.ascontiguousarray(array, dtype)
    return plain if plain.flags.aligned else plain.copy()


class Memory(ABC):
    """The arrays of one library on one device. Tables of addresses are always made on the host."""

    name: str
    is_torch = False

    @abstractmethod
    def holds(self, array: Any) -> bool: ...

    @abstractmethod
    def adopt(self, array: Any) -> Rows:
        """Return a user's matrix, or a copy if it is not plain."""

    def adopt_if_like(self, array: Any, count: int, other: Rows) -> Rows | None:
        """A shortcut past the checks, for `count` plain rows of `other`'s width and dtype."""
        return None

    @abstractmethod
    def empty(self, count: int, width: int, dtype: DType) -> Rows: ...

    @abstractmethod
    def export(self, array: Any) -> Any:
        """Return the array of some `Rows`, or a slice of it, as the user's library has it."""

    @abstractmethod
    def upload(self, values: NDArray[np.float64], like: Any) -> Any:
        """Return `values` as a user's array with the dtype of `like`."""

    @abstractmethod
    def download(self, rows: Rows) -> NDArray[Any]: ...

    @abstractmethod
    def run(self, kernel: str, *arguments: Any) -> None:
        """Run a kernel of `hpccoll_kernels.rows`. NumPy arrays are passed by their addresses."""

    def gather(self, target: Rows, sources: Addresses) -> None:
        if target.count and target.width:
            self.run("gather", target.address, sources, target.count, target.row_bytes)

    def weighted_sum(
        self,
        target: Rows,
        starts: NDArray[np.int64],
        sources: Addresses,
        weights: NDArray[np.float64] | None,
        dtype: DType,
    ) -> None:
        if target.count and target.width:
            table = 0 if weights is None else weights.astype(accumulator_of(dtype))
            arguments = (starts, sources, table, dtype, target.count, target.width)
            self.run("weighted_sum", target.address, target.dtype, *arguments)

    def dots(self, left: Addresses, right: Addresses, width: int, dtype: DType) -> NDArray[Any]:
        """Return the dot product of each pair of rows, on the host."""
        if not (len(left) and width):
            return np.zeros(len(left), accumulator_of(dtype))
        products = self.empty(len(left), 1, accumulator_of(dtype))
        self.run("dots", products.address, left, right, dtype, len(left), width)
        return self.download(products).reshape(-1)
