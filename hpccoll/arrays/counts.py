"""Counts of rows, one per rank."""

import operator
from typing import Any

from hpccoll.arrays.buffer import Buffer, Template


def rows_of(array: Buffer | Template) -> int:
    return array.shape[0] if array.shape else 1


def split_evenly(rows: int, size: int) -> list[int]:
    """Split as `numpy.array_split` does."""
    share, extra = divmod(rows, size)
    return [share + 1] * extra + [share] * (size - extra)


def check_counts(name: str, counts: Any, size: int) -> list[int]:
    try:
        checked = list(map(operator.index, counts if type(counts) is list else _entries_of(counts)))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, not {counts!r}") from None
    if len(checked) != size:
        raise ValueError(f"{name} needs one count for each of {size} ranks, but has {len(checked)}")
    if min(checked) < 0:
        rank = checked.index(min(checked))
        raise ValueError(f"{name} must not be negative, but {name}[{rank}] is {checked[rank]}")
    return checked


def _entries_of(counts: Any) -> Any:
    entries = counts.tolist() if hasattr(counts, "tolist") else counts
    if isinstance(entries, str | bytes | dict | set):
        raise TypeError
    return entries


def divide_rows(name: str, counts: Any, rows: int, size: int) -> list[int]:
    """Return the counts into which `rows` rows of `x` are divided."""
    if counts is None:
        return split_evenly(rows, size)
    checked = check_counts(name, counts, size)
    if sum(checked) != rows:
        raise ValueError(f"{name} add up to {sum(checked)}, but x has {rows} rows")
    return checked
