"""Checks integer arguments, for every layer."""

import operator
from typing import Any


def as_integer(name: str, value: Any) -> int:
    """Take whatever can be an index, but for a bool."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    try:
        return operator.index(value)
    except TypeError as error:
        raise TypeError(f"{name} must be an integer: {error}") from None


def check_at_least(name: str, value: Any, least: int) -> int:
    number = as_integer(name, value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number
