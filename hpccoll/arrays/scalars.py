"""Scalars as arrays of one element."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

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
