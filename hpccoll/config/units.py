"""Counts, sizes and times written as text."""

import re
from fractions import Fraction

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
