"""Where rows live, on the host or a GPU: how to make arrays there, and run kernels on them."""

import sys
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import FLOAT32, FLOATS, HALVES, DType, named
from hpccoll.arrays.libraries import is_tensor
from hpccoll_kernels.float_mode import in_default_mode

Addresses = NDArray[np.int64]
Weights = NDArray[np.floating[Any]] | None  # in the dtype of the sum, or None for all ones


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


@lru_cache
def numpy_dtype(dtype: Any) -> DType:
    """Return any library's dtype as NumPy's, in this machine's byte order."""
    if isinstance(dtype, np.dtype):
        return dtype if dtype.isnative else dtype.newbyteorder("=")
    return named(str(dtype).removeprefix("torch."))


@lru_cache
def is_float(dtype: Any) -> bool:
    return numpy_dtype(dtype) in FLOATS


def torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


@lru_cache
def accumulator_of(dtype: DType) -> DType:
    return FLOAT32 if dtype in HALVES else dtype


@in_default_mode
def on_host(array: Any, dtype: type[np.generic]) -> NDArray[Any]:
    """Return a routing's values as a plain NumPy array."""
    if not isinstance(array, np.ndarray):
        if is_tensor(array):
            array = array.detach().to("cpu", torch_dtype(np.dtype(dtype))).numpy(force=True)
        else:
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
    def gather(self, target: Rows, sources: Addresses) -> None:
        """This and the next two run their namesakes in `hpccoll_kernels.rows`."""

    @abstractmethod
    def weighted_sum(
        self, target: Rows, starts: Addresses, sources: Addresses, weights: Weights, dtype: DType
    ) -> None: ...

    @abstractmethod
    def dots(self, left: Addresses, right: Addresses, width: int, dtype: DType) -> NDArray[Any]:
        """Return the products on the host."""
