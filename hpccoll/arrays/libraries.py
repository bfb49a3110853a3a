"""The little that differs between NumPy, CuPy and torch, for code that computes with all three.

An array of a library proves that the library is imported, so none is imported to recognise one.
"""

import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import FLOATS
from hpccoll_kernels.float_mode import in_default_mode

ARRAY_CLASSES = {"numpy": "ndarray", "cupy": "ndarray", "torch": "Tensor"}


def _is_instance(thing: object, library: str, class_name: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(thing, getattr(module, class_name))


def is_tensor(thing: object) -> bool:
    return _is_instance(thing, "torch", "Tensor")


def is_torch_dtype(thing: object) -> bool:
    return _is_instance(thing, "torch", "dtype")


def is_parameter(thing: object) -> bool:
    return _is_instance(thing, "torch.nn", "Parameter")


def library_of(array: object, name: str = "x") -> Any:
    """Return the module `numpy`, `cupy` or `torch`, whose common functions take `array`."""
    for library, class_name in ARRAY_CLASSES.items():
        if _is_instance(array, library, class_name):
            return sys.modules[library]
    raise TypeError(f"{name} must be a NumPy, CuPy or torch array, not {type(array).__name__}")


def device_of(array: Any) -> str:
    """Return "cpu", or a name such as "cuda:0"."""
    if _is_instance(array, "cupy", "ndarray"):
        return f"cuda:{array.device.id}"
    return str(array.device)


def kind_of(array: Any) -> str:
    """Return the library and dtype, such as "torch float32", to compare or to put in a message."""
    return f"{library_of(array).__name__} {dtype_name(array.dtype)}"


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.") if is_torch_dtype(dtype) else np.dtype(dtype).name


def check_floats(array: Any, name: str) -> None:
    library_of(array, name)
    if dtype_name(array.dtype) not in FLOATS.names:
        raise TypeError(f"{name} must hold real floating-point numbers, not {array.dtype}")


def detached(array: Any) -> Any:
    """Return the same memory, without any history in autograd."""
    return array.detach() if is_tensor(array) else array


def copy_of(array: Any) -> Any:
    """Return a contiguous copy that is a view of nothing."""
    if is_tensor(array):
        return array.clone(memory_format=sys.modules["torch"].contiguous_format)
    return array.copy(order="C")


def new_empty(like: Any, shape: tuple[int, ...]) -> Any:
    """Return a contiguous array with the library, dtype and device of `like`."""
    if is_tensor(like):
        return like.new_empty(shape)
    return library_of(like).empty(shape, like.dtype)


def new_zeros(like: Any, shape: tuple[int, ...]) -> Any:
    array = new_empty(like, shape)
    array[...] = 0
    return array


@in_default_mode
def divide_in_place(array: Any, divisor: int) -> None:
    array /= divisor


def cast(array: Any, dtype: Any) -> Any:
    """Return `array` itself if it has that dtype already."""
    return array.to(dtype) if is_tensor(array) else array.astype(dtype, copy=False)


def from_numpy(values: NDArray[Any], dtype: Any, device: Any = None) -> Any:
    """Return a contiguous copy: torch's for a torch dtype, and otherwise NumPy's or CuPy's."""
    if is_torch_dtype(dtype):
        return sys.modules["torch"].tensor(values, dtype=dtype, device=device).contiguous()
    converted = values.astype(dtype, order="C")
    if device in (None, "cpu"):
        return converted
    kind, _, index = str(device).partition(":")
    if kind != "cuda" or (index and not index.isdecimal()):
        raise ValueError(f"device must be 'cpu', 'cuda' or such as 'cuda:0', not {device!r}")
    cupy = importlib.import_module("cupy")
    with cupy.cuda.Device(int(index) if index else None):
        return cupy.asarray(converted)


def moved_like(array: Any, like: Any) -> Any:
    """Return `array` in the library and on the device of `like`, sharing its memory if it can."""
    library = library_of(like)
    if is_tensor(like):
        return library.as_tensor(array, device=like.device)
    array = detached(array)
    if library is not np:
        with like.device:
            return library.asarray(array)
    if is_tensor(array):
        return array.cpu().numpy()
    return array if isinstance(array, np.ndarray) else array.get()


def matmul(a: Any, b: Any) -> Any:
    """Return `a @ b` in their own precision, even under torch's autocast."""
    if not is_tensor(a):
        return a @ b
    with sys.modules["torch"].autocast(a.device.type, enabled=False):
        return a @ b


def take_columns(matrix: Any, columns: Any) -> Any:
    """Return `matrix[t, columns[t, j]]` for every `t` and `j`."""
    if is_tensor(matrix):
        return matrix.gather(1, columns)
    return library_of(matrix).take_along_axis(matrix, columns, 1)


def spread_columns(values: Any, columns: Any, width: int) -> Any:
    """Return zeros, but for `values[t, j]` at `[t, columns[t, j]]`. A row's columns all differ."""
    matrix = new_zeros(values, (len(values), width))
    if is_tensor(matrix):
        return matrix.scatter(1, columns, values)
    library_of(matrix).put_along_axis(matrix, columns, values, 1)
    return matrix


def stable_argsort(array: Any) -> Any:
    """Sort along the last axis, keeping equal elements in order."""
    return array.argsort(stable=True) if is_tensor(array) else array.argsort(kind="stable")


def trainable(array: Any) -> Any:
    """Return a tensor as a `Parameter`, and any other array as it is."""
    return sys.modules["torch"].nn.Parameter(array) if is_tensor(array) else array


class Snapshots:
    """Copies of one array. Passes that saw the same values share one, which lives as they do."""

    def __init__(self) -> None:
        self._latest: Callable[[], Any] = lambda: None  # or a weak reference

    def take(self, array: Any) -> Any:
        array, snapshot = detached(array), self._latest()
        if snapshot is None or not have_same_values(snapshot, array):
            snapshot = copy_of(array)
            self._latest = weakref.ref(snapshot)
        return snapshot

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Snapshots, ()  # a weak reference cannot be pickled


def have_same_values(one: Any, other: Any) -> bool:
    forms = {(kind_of(array), device_of(array), tuple(array.shape)) for array in (one, other)}
    if len(forms) > 1:
        return False
    is_same = one == other
    return bool(is_same.all() or (is_same | ((one != one) & (other != other))).all())  # NaNs
