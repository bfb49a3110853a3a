"""Checks of settings and arrays that the router, the experts and the manager share."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from hpccoll.arrays.adapt import check_values_are_memory
from hpccoll.arrays.libraries import check_floats, device_of, is_tensor, library_of
from hpccoll.config.values import find_name, to_builtin
from hpccoll.errors import ConfigError


def normalise(settings: Any, choice_field: str, choices: Collection[str]) -> None:
    for field in fields(settings):
        value = to_builtin(getattr(settings, field.name))
        if field.name == choice_field and isinstance(value, str):
            value = find_name(value, choices) or value
        object.__setattr__(settings, field.name, value)


def check_whole(name: str, given: object, least: int) -> int:
    value = to_builtin(given)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise bad_setting(name, f"a whole number of at least {least}", given)
    return value


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise bad_setting(name, f"one of {', '.join(choices)}", value)


def bad_setting(name: str, expected: str, given: object) -> ConfigError:
    return ConfigError(f"{name} must be {expected}; got {given!r}")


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
