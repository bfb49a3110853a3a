"""Converters from the forms in which a value or a name may be given to the one that is stored.

`parse_*` read text with units. `to_*` take a setting in any form: they raise ValueError for what
they cannot take, and return a stored value unchanged. `as_integer` takes a function's argument.
"""

import difflib
import math
import operator
import os
import re
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from fractions import Fraction
from typing import Any, TypeVar

# Compiled code holds integers in 64 bits.
_LARGEST_INTEGER = 2**63 - 1
_NUMPY_TIMEDELTA_KIND = "m"

_NONE_WORDS = frozenset({"", "none", "null"})
_FOREVER_WORDS = frozenset({"inf", "infinite", "infinity", "never", "forever"})
_TRUE_WORDS = frozenset({"true", "yes", "y", "on", "1"})
_FALSE_WORDS = frozenset({"false", "no", "n", "off", "0"})

# Each unit's spellings, in lower case, and its scale.
_Units = dict[tuple[str, ...], Fraction | int]

# The exponent is kept short because Fraction works out every digit that it implies.
_QUANTITY = re.compile(
    r"\+?(?P<number>(\d+(_\d+)*\.?\d*|\.\d+)(e[+-]?\d{1,3})?)\s*(?P<unit>[^\W\d]*)"
)
_MOST_CHARACTERS = 400  # the pattern takes quadratic time to refuse a long row of digits

# As in GNU dd, K and KiB are 1024 and KB is 1000. nccl-tests reads K, M and G the same way.
_BYTES_PER_UNIT: _Units = {
    ("", "b", "byte", "bytes"): 1,
    ("k", "ki", "kib"): 2**10,
    ("m", "mi", "mib"): 2**20,
    ("g", "gi", "gib"): 2**30,
    ("t", "ti", "tib"): 2**40,
    ("kb",): 10**3,
    ("mb",): 10**6,
    ("gb",): 10**9,
    ("tb",): 10**12,
}

_SECONDS_PER_UNIT: _Units = {
    ("ns", "nanosecond", "nanoseconds"): Fraction(1, 10**9),
    ("us", "\N{GREEK SMALL LETTER MU}s", "microsecond", "microseconds"): Fraction(1, 10**6),
    ("ms", "msec", "millisecond", "milliseconds"): Fraction(1, 10**3),
    ("", "s", "sec", "secs", "second", "seconds"): 1,
    ("m", "min", "mins", "minute", "minutes"): 60,
    ("h", "hr", "hrs", "hour", "hours"): 60 * 60,
    ("d", "day", "days"): 24 * 60 * 60,
}

_NO_UNIT: _Units = {("",): 1}


def parse_count(text: str) -> int:
    """Return the whole number, zero or more, that `text` spells, or raise ValueError."""
    count = _read_quantity(text, _NO_UNIT)
    if count is None or count.denominator != 1:
        raise ValueError(f"{text!r} is not a count")
    return int(count)


def parse_size(text: str) -> int:
    """Return the bytes in a size such as "8", "64M" or "1.5 KiB", or raise ValueError."""
    size = _read_quantity(text, _BYTES_PER_UNIT)
    if size is None:
        raise ValueError(f"{text!r} is not a size such as 4096, 64K or 1 MiB")
    if size.denominator != 1:
        raise ValueError(f"{text!r} is not a whole number of bytes")
    return int(size)


def parse_seconds(text: str) -> float:
    """Return the seconds in a time such as "2.5", "30s" or "5 min", or raise ValueError."""
    seconds = _read_quantity(text, _SECONDS_PER_UNIT)
    if seconds is None:
        raise ValueError(f"{text!r} is not a time such as 90, 30s or 5min")
    try:
        return float(seconds)
    except OverflowError:
        raise ValueError(f"{text!r} is too long a time") from None


def _read_quantity(text: str, units: _Units) -> Fraction | None:
    """Return number times unit, exactly, so that "100ms" equals 0.1. None if it is unreadable."""
    text = text.strip().casefold()
    match = _QUANTITY.fullmatch(text) if len(text) <= _MOST_CHARACTERS else None
    if match is None:
        return None
    for spellings, scale in units.items():
        if match["unit"] in spellings:
            return Fraction(match["number"]) * scale
    return None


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


def as_integer(name: str, value: Any) -> int:
    """Take whatever can be an index, but for a bool."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    try:
        return operator.index(value)
    except TypeError as error:
        raise TypeError(f"{name} must be an integer: {error}") from None


def check_integer(name: str, value: object, allowed: range) -> int:
    number = as_integer(name, value)
    if number not in allowed:
        raise ValueError(f"{name} must be from {allowed[0]} to {allowed[-1]}, not {number}")
    return number


def check_at_least(name: str, value: Any, least: int) -> int:
    number = as_integer(name, value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


Name = TypeVar("Name", bound=str)

# The least difflib similarity at which one name is taken for a misspelling of another.
_TYPO_SIMILARITY = 0.75
_CHARACTERS_COMPARED = 100  # difflib is slow on a giant name
_SEPARATORS = re.compile(r"[\s_-]+")


def _fold(name: str) -> str:
    return _SEPARATORS.sub("", name).casefold()


def find_name(typed: str, known: Iterable[Name]) -> Name | None:
    """Return the known name that `typed` spells, whatever its letter case and separators."""
    folded = _fold(typed)
    return next((name for name in known if _fold(name) == folded), None)


def nearest_name(typed: str, known: Iterable[str]) -> str:
    """Return the known name most like `typed`, however little that is."""
    return max(known, key=lambda name: _similarity(typed, name))


def is_misspelling(typed: str, name: str) -> bool:
    """Tell whether `typed` is close enough to `name` to have been meant as it."""
    return _similarity(typed, name) >= _TYPO_SIMILARITY


def _similarity(first: str, second: str) -> float:
    start = _fold(first[:_CHARACTERS_COMPARED])
    return difflib.SequenceMatcher(a=start, b=_fold(second)).ratio()
