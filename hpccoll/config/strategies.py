"""The names of each collective's algorithms, and what "auto" means for an all-reduce on one node.

`planning.selection` has the other rules. Pickled configs name this module.
"""

from enum import StrEnum, auto
from typing import Self

from hpccoll.config.values import find_name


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


KIB = 1024

# Up to this many ranks, talking to every peer at once beats a logarithmic number of rounds.
SMALL_GROUP_WITH_SHARED_MEMORY = 32
SMALL_GROUP_OVER_MPI = 4

# In one shot each rank reads size times the message, which pays only while latency dominates.
LARGEST_ONE_SHOT_GROUP = 8
TWO_SHOT_FROM_BYTES = 2 * KIB
LATENCY_BOUND_BYTES = 16 * KIB


def is_small_group(size: int, shared_memory: bool) -> bool:
    return size <= (SMALL_GROUP_WITH_SHARED_MEMORY if shared_memory else SMALL_GROUP_OVER_MPI)


def fastest_all_reduce(nbytes: int, size: int, shared_memory: bool) -> str:
    if not is_small_group(size, shared_memory):
        return "recursive_doubling" if nbytes < LATENCY_BOUND_BYTES else "rabenseifner"
    if nbytes >= (TWO_SHOT_FROM_BYTES if shared_memory else LATENCY_BOUND_BYTES):
        return "two_shot"
    return "one_shot" if size <= LARGEST_ONE_SHOT_GROUP else "recursive_doubling"


def tree_or_ring(nbytes: int, tree_threshold_bytes: int) -> str:
    return "tree" if nbytes < tree_threshold_bytes else "ring"
