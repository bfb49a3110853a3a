"""Finds the memory behind a scalar or an array of any library, and makes new arrays like it."""

import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import devices, tensors
from hpccoll.arrays.buffer import Buffer, Template, host_buffer
from hpccoll.arrays.dtypes import native
from hpccoll.arrays.libraries import is_tensor


def describe(array: Any, name: str) -> Buffer:
    """Return the buffer of the argument called `name`, or raise an error that names it."""
    check_values_are_memory(array, name)
    buffer = _find_buffer(array, name)
    if buffer.dtype.hasobject:
        raise TypeError(f"{name} has dtype {buffer.dtype}, whose elements are Python objects")
    if buffer.on_device and not buffer.dtype.isnative:
        raise TypeError(f"{name} has dtype {buffer.dtype}, but a GPU has only one byte order")
    return buffer._replace(array=array)


def check_values_are_memory(array: Any, name: str) -> None:
    if is_tensor(array):
        tensors.check_values_are_memory(array, name)
    elif isinstance(array, np.ndarray) and hasattr(type(array), "mask"):  # NumPy's or astropy's
        raise TypeError(
            f"{name} is a masked array ({type(array).__name__}), whose mask would be ignored; "
            f"pass {name}.filled(value)"
        )


def from_list(values: Any, name: str) -> NDArray[Any]:
    """Return a nested list as an array. NumPy alone would drop the masks of arrays inside it."""
    _check_members(values, name)
    return np.asarray(values)


def _check_members(values: Any, name: str) -> None:
    if not isinstance(values, list | tuple):
        check_values_are_memory(values, name)
    elif not {int, float}.issuperset(map(type, values)):
        for member in values:
            _check_members(member, name)


def note_write(array: Any) -> None:
    if is_tensor(array):
        tensors.note_write(array)


def placement_of(array: Any) -> tuple[Any, ...]:
    """Return what changes if the array moves, or changes its size, layout, dtype or writability."""
    if is_tensor(array):
        return tensors.placement_of(array)
    buffer = _find_buffer(array, "a plan's array")
    return buffer.address, buffer.shape, buffer.strides, buffer.dtype, buffer.writable


def _find_buffer(array: Any, name: str) -> Buffer:
    if isinstance(array, np.ndarray):
        return host_buffer(np.asarray(array))
    if is_tensor(array):
        return tensors.describe(array, name)
    return devices.describe(array, name) or host_buffer(_foreign_view(array, name))


def _foreign_view(array: Any, name: str) -> NDArray[Any]:
    try:
        if hasattr(array, "__dlpack__"):
            return np.from_dlpack(array)
        if hasattr(array, "__array_interface__") and not isinstance(array, np.generic):
            if array.__array_interface__.get("mask") is not None:
                raise TypeError("it has a mask, which would be ignored")
            return np.asarray(array)
        return np.asarray(memoryview(array))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        kind = type(array).__name__
        raise TypeError(f"{name} must be an array, and this {kind} is not one: {error}") from None


# In this order, because a bool is an int.
_PYTHON_DTYPES = {
    bool: np.dtype("bool"),
    int: np.dtype("int64"),
    float: np.dtype("float64"),
    complex: np.dtype("complex128"),
}
SCALAR_TYPES = (np.generic, *_PYTHON_DTYPES)


def box(x: Any, name: str = "x") -> NDArray[Any]:
    if isinstance(x, np.generic):
        return np.array(x)
    dtype = _PYTHON_DTYPES.get(type(x))
    if dtype is None:
        dtype = next(dtype for base, dtype in _PYTHON_DTYPES.items() if isinstance(x, base))
    try:
        return np.array(x, dtype)
    except OverflowError:
        raise ValueError(f"{name} is {x}, which does not fit in int64") from None


def as_array(x: Any, name: str = "x") -> Any:
    return box(x, name) if isinstance(x, SCALAR_TYPES) else x


def as_python(x: Any) -> Any:
    return x.item() if isinstance(x, np.generic) else x


def template_of(array: object, buffer: Buffer) -> Template:
    return Template(buffer.shape, native(buffer.dtype), is_tensor(array), buffer.on_device)


def new_host_array(template: Template) -> Any:
    return (
        new_tensor(template, "cpu")
        if template.is_torch
        else np.empty(template.shape, template.dtype)
    )


def new_tensor(template: Template, device: str) -> Any:
    torch = importlib.import_module("torch")
    return torch.empty(template.shape, dtype=getattr(torch, template.dtype.name), device=device)
