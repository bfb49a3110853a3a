"""Converters from the forms in which a value may be given to the one in which it is stored.

Each raises ValueError for what it cannot take, and returns a stored value unchanged.
"""

import math
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from hpccoll.config.units import parse_count, parse_seconds, parse_size

# Compiled code holds integers in 64 bits.
_LARGEST_INTEGER = 2**63 - 1
_NUMPY_TIMEDELTA_KIND = "m"

_NONE_WORDS = frozenset({"", "none", "null"})
_FOREVER_WORDS = frozenset({"inf", "infinite", "infinity", "never", "forever"})
_TRUE_WORDS = frozenset({"true", "yes", "y", "on", "1"})
_FALSE_WORDS = frozenset({"false", "no", "n", "off", "0"})


def to_builtin(value: Any) -> object:
    """Turn NumPy scalars and path objects into Python's own types, without importing NumPy."""
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if getattr(value, "shape", None) != () or not hasattr(value, "item"):
        return value
    if getattr(value.dtype, "kind", None) == _NUMPY_TIMEDELTA_KIND:
        # item() would turn nanoseconds into a bare number, to be taken for seconds.
        return str(value)
    return value.item()


def means_none(value: object) -> bool:
    """Tell whether `value` is None, or how TOML files and variables, which lack it, spell it."""
    return value is None or _is_word(value, _NONE_WORDS)


def means_auto(value: object) -> bool:
    """Tell whether `value` leaves the choice to the library."""
    return means_none(value) or _is_word(value, frozenset({"auto"}))


def means_forever(value: object) -> bool:
    """Tell whether `value` is a time without end."""
    is_infinite = isinstance(value, float) and value == math.inf
    return is_infinite or means_none(value) or _is_word(value, _FOREVER_WORDS)


def to_positive_count(value: object) -> int:
    return _to_integer(value, parse_count, least=1)


def to_size(value: object) -> int:
    return _to_integer(value, parse_size, least=0)


def to_seconds(value: object) -> float:
    if isinstance(value, str):
        return parse_seconds(value)
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("not a time")
    if not 0 <= value <= sys.float_info.max:
        raise ValueError("negative, infinite or NaN")
    return float(value)


def to_positive_seconds(value: object) -> float:
    seconds = to_seconds(value)
    if seconds == 0:
        # Other libraries read zero as "at once" or as "never", so neither is a safe guess.
        raise ValueError("zero")
    return seconds


def to_flag(value: object) -> bool:
    word = str(value) if isinstance(value, int) else value
    if _is_word(word, _TRUE_WORDS):
        return True
    if _is_word(word, _FALSE_WORDS):
        return False
    raise ValueError("not a truth value")


def to_path(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("not a path")
    return value.strip()


def _is_word(value: object, words: frozenset[str]) -> bool:
    return isinstance(value, str) and value.strip().casefold() in words


def _to_integer(value: object, parse: Callable[[str], int], least: int) -> int:
    if isinstance(value, str):
        value = parse(value)
    elif isinstance(value, float) and value.is_integer():
        value = int(value)  # JSON and TOML read 1e6 as a float.
    if isinstance(value, bool) or not isinstance(value, int):
        raise ValueError("not an integer")
    if not least <= value <= _LARGEST_INTEGER:
        raise ValueError("out of range")
    return int(value)
