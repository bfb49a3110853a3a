"""What a check says. Its text names no host or rank, so that like nodes say the same."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, TypeAlias


class Level(IntEnum):
    OK = 0
    WARNING = 1  # jobs work, but are slower than they could be, or not set up as was meant
    FAILURE = 2


class Finding(NamedTuple):
    level: Level
    text: str
    remedy: str = ""


Findings: TypeAlias = Iterator[Finding]


def ok(text: str) -> Finding:
    return Finding(Level.OK, text)


def warning(text: str, remedy: str) -> Finding:
    return Finding(Level.WARNING, text, remedy)


def failure(text: str, remedy: str) -> Finding:
    return Finding(Level.FAILURE, text, remedy)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
