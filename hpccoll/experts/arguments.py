"""Checks of arrays that the router, the experts and the manager share."""

from typing import Any

from hpccoll.arrays.adapt import check_values_are_memory
from hpccoll.arrays.libraries import check_floats, device_of, is_tensor, library_of


def check_values(array: Any, name: str) -> None:
    """Autograd may hand on a lazily negated tensor, so all who read these arrays resolve that."""
    check_values_are_memory(array.resolve_neg() if is_tensor(array) else array, name)


def check_rows(rows: Any, name: str, input_dim: int) -> None:
    check_floats(rows, name)
    check_values(rows, name)
    if rows.ndim != 2:
        raise ValueError(f"{name} must have the shape (rows, {input_dim}), not {tuple(rows.shape)}")
    if rows.shape[1] != input_dim:
        raise ValueError(
            f"{name} has the hidden size {rows.shape[1]}, but input_dim is {input_dim}"
        )


def check_shape(array: Any, name: str, shape: tuple[int, ...]) -> None:
    check_floats(array, name)
    check_values(array, name)
    if tuple(array.shape) != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(array.shape)}")


def check_gradient(gradient: Any, name: str, shape: tuple[int, ...], tokens: Any) -> None:
    check_shape(gradient, name, shape)
    if _place_of(gradient) != _place_of(tokens):
        raise TypeError(
            f"{name} must be {_place_of(tokens)}, as the tokens are, not {_place_of(gradient)}"
        )


def _place_of(array: Any) -> str:
    return f"a {library_of(array).__name__} array on {device_of(array)}"
