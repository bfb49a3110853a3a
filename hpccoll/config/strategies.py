"""The names of each collective's algorithms. Pickled configs name this module."""

from enum import StrEnum, auto
from typing import Self

from hpccoll.config.names import find_name


class Strategy(StrEnum):
    """A string enum that can be called with a name in any letter case, with any separators."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return find_name(value, cls) if isinstance(value, str) else None


class AllReduceStrategy(Strategy):
    """The algorithms of `all_reduce`."""

    AUTO = auto()
    RING = auto()
    TREE = auto()
    CENTRALIZED = auto()
    RECURSIVE_DOUBLING = auto()
    RABENSEIFNER = auto()
    DOUBLE_TREE = auto()
    ONE_SHOT = auto()
    TWO_SHOT = auto()


class ReduceStrategy(Strategy):
    """The algorithms of `reduce`."""

    AUTO = auto()
    RING = auto()
    TREE = auto()
    DIRECT = auto()
    SCATTER_GATHER = auto()
    BRUCK = auto()


class BroadcastStrategy(Strategy):
    """The algorithms of `broadcast`."""

    AUTO = auto()
    RING = auto()
    TREE = auto()
    DIRECT = auto()
    BRUCK = auto()
