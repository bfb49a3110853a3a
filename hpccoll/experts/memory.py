"""Where rows live, on the host or a GPU: how to make arrays there, and run kernels on them."""

import importlib
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.adapt import describe
from hpccoll.arrays.devices import Streams
from hpccoll.arrays.dtypes import BYTE, FLOAT32, FLOATS, HALVES, DType, named
from hpccoll.arrays.libraries import copy_of, device_of, is_tensor, library_of
from hpccoll.native import cuda as driver
from hpccoll_kernels.float_mode import in_default_mode
from hpccoll_kernels.routing import address_of
from hpccoll_kernels.rows import cpu

Addresses = NDArray[np.int64]
Steps = Generator[Any, Any, Any]
Weights = NDArray[np.floating[Any]] | None  # in the dtype of the sum, or None for all ones

# The pool of host arrays.
ALIGNMENT = 64  # as torch's own, since a BLAS may round differently at other alignments
SMALLEST_KEPT_BYTES = 128 << 10  # below this, malloc reuses memory itself
MOST_KEPT_BYTES = 256 << 20
MOST_KEPT_BLOCKS = 8
HEADROOM = 1.125  # so that the next routing, which is a little different, still fits
LOOSEST_FIT = 2  # an array that the user keeps must not pin a far larger block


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
        """Skip the checks for `count` plain rows of `other`'s width and dtype."""
        return None

    @abstractmethod
    def empty(self, count: int, width: int, dtype: DType) -> Rows: ...

    def export(self, array: Any) -> Any:
        """Return the array of some `Rows`, or a slice of it, as the user's library has it."""
        return array

    def on_this_stream(self, steps: Steps) -> Steps:
        """Keep `steps` on the stream that is current now, whichever thread resumes them."""
        return steps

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


class Storage(np.ndarray[Any, Any]):
    """NumPy skips a view's base only for one of the same class, so views keep a matrix alive."""


class Block:
    """Aligned memory for one matrix at a time."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.storage = Storage(nbytes + ALIGNMENT, BYTE)
        start = address_of(self.storage)
        self.offset = -start % ALIGNMENT
        self.address = start + self.offset
        self.matrix: Callable[[], object] = lambda: None  # or a weak reference


class Pool:
    """Reuses large host arrays, since touching fresh pages costs as much as copying rows to them.

    It remembers the blocks last used. One that it forgets is freed with its matrix.
    """

    def __init__(self) -> None:
        self._blocks: list[Block] = []  # the latest first, as it is the likeliest to be in cache
        self._lock = threading.Lock()

    def empty(self, count: int, width: int, dtype: DType) -> Rows:
        """Return a matrix whose block may be used again once no view of it is left."""
        nbytes, blocks = count * width * dtype.itemsize, self._blocks
        with self._lock:
            for block in blocks:
                if block.matrix() is None and nbytes <= block.nbytes <= nbytes * LOOSEST_FIT:
                    blocks.remove(block)
                    blocks.insert(0, block)
                    break
            else:
                block = self._new_block(nbytes)
            array = np.ndarray((count, width), dtype, block.storage, block.offset)
            block.matrix = weakref.ref(array)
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
    """Tensors are handled as NumPy views, which the group moves fastest."""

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


class DeviceMemory(Memory):
    """Everything runs on the library's current stream, and comes from the library's pool.

    That reuses a block only behind the work queued on the stream, so a table may be dropped as soon
    as its kernel is launched.
    """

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

    def on_this_stream(self, steps: Steps) -> Steps:
        return self._resumed_on(Streams.current(self._index), steps)

    def _resumed_on(self, streams: Streams, steps: Steps) -> Steps:
        result = None
        while True:
            with self._selected(), streams.made_current(self.is_torch):
                try:
                    awaited = steps.send(result)
                except StopIteration as end:
                    # A `Work`'s result is valid on any stream.
                    (streams.of_torch if self.is_torch else streams.of_cupy).synchronize()
                    return end.value
            result = yield awaited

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

    def upload(self, values: NDArray[np.float64], like: Any) -> Any:
        with self._selected():
            return self._from_host(values.astype(numpy_dtype(like.dtype)))

    def _to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get())

    def _selected(self) -> Any:
        return driver.load().on_device(self._index)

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


_NUMPY_MEMORY, _HOST_TENSOR_MEMORY = NumpyMemory(), HostTensorMemory()


def memory_of(array: Any, name: str) -> Memory:
    if isinstance(array, np.ndarray):
        return _NUMPY_MEMORY
    library, device = library_of(array, name).__name__, device_of(array)
    if device == "cpu":
        return _HOST_TENSOR_MEMORY
    if not device.startswith("cuda:"):
        raise TypeError(f"{name} is on the device {device}, which hpccoll cannot reach")
    return (DeviceTensorMemory if is_tensor(array) else CupyMemory)(library, device)
