"""Finds the memory behind a scalar or an array of any library, and makes new arrays like it."""

import importlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import devices
from hpccoll.arrays.buffer import Buffer, Template, host_buffer, view_of_addresses
from hpccoll.arrays.dtypes import DType, named, native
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
        _check_tensor(array, name)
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
        note_write_to_tensor(array)


def note_write_to_tensor(tensor: Any) -> None:
    """Tell autograd, which must refuse to go back through a tensor that has been overwritten."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def placement_of(array: Any) -> tuple[Any, ...]:
    """Return what changes if the array moves, or changes its size, layout, dtype or writability."""
    if is_tensor(array):
        return _placement_of_tensor(array)
    buffer = _find_buffer(array, "a plan's array")
    return buffer.address, buffer.shape, buffer.strides, buffer.dtype, buffer.writable


def _find_buffer(array: Any, name: str) -> Buffer:
    if isinstance(array, np.ndarray):
        return host_buffer(np.asarray(array))
    if is_tensor(array):
        return _tensor_buffer(array, name)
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


def _check_tensor(tensor: Any, name: str) -> None:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, whose values are not simply its memory; "
            "pass the plain tensor that it wraps, such as a DTensor's to_local()"
        )
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise TypeError(f"{name} is wrapped by a torch.func transform, and has no memory")
    if tensor._is_zerotensor() or torch._is_functional_tensor(tensor):
        raise TypeError(f"{name} is a zero tensor or a functional one, and has no memory")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            f"{name} is lazily conjugated or negated, so its memory does not hold its values; "
            "pass tensor.resolve_conj().resolve_neg()"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"{name} is on the device {tensor.device}, which hpccoll cannot reach")


def _tensor_buffer(tensor: Any, name: str) -> Buffer:
    """The tensor has passed `check_values_are_memory`."""
    torch = sys.modules["torch"]
    dtype = _dtype_of(tensor, name)
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    # An alias keeps the storage alive, should the tensor be given another, but lets it be resized.
    buffer = Buffer(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, True, tensor.detach())
    if buffer.size:
        _check_storage(buffer, tensor.untyped_storage(), name)
    if tensor.is_cuda:
        stream = torch.cuda.current_stream(tensor.device).cuda_stream
        return buffer._replace(on_device=True, stream=stream)
    # `tensor.numpy()` knows no bfloat16, and would forbid resizing the tensor ever after.
    view = view_of_addresses(buffer).view(dtype) if buffer.size else np.empty(buffer.shape, dtype)
    return buffer._replace(owner=view)


def _placement_of_tensor(tensor: Any) -> tuple[Any, ...]:
    storage_bytes = tensor.untyped_storage().nbytes()
    is_lazy = tensor.is_conj() or tensor.is_neg()
    place = tensor.data_ptr(), tensor.storage_offset(), storage_bytes
    return *place, tensor.shape, tensor.stride(), tensor.dtype, is_lazy


def _check_storage(buffer: Buffer, storage: Any, name: str) -> None:
    axes = zip(buffer.shape, buffer.strides, strict=True)
    last_element = buffer.address + sum((length - 1) * stride for length, stride in axes)
    start = storage.data_ptr()
    if not start or last_element + buffer.dtype.itemsize > start + storage.nbytes():
        raise ValueError(
            f"{name} has no memory for its elements: its storage has been freed or cut"
        )


def _dtype_of(tensor: Any, name: str) -> DType:
    try:
        return named(str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"{name} has dtype {tensor.dtype}, which NumPy has no match for") from None
