"""Matching of names as people type them."""

import difflib
import re
from collections.abc import Iterable
from typing import TypeVar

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
