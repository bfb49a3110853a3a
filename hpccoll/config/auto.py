"""What "auto" means. docs/algorithms.md says which choices were measured."""

from typing import NamedTuple

KIB = 1024

# Up to this many ranks, talking to every peer at once beats a logarithmic number of rounds.
SMALL_GROUP_WITH_SHARED_MEMORY = 32
SMALL_GROUP_OVER_MPI = 4
SMALL_GROUP_OF_DEVICES = 8

# In one shot each rank reads size times the message, which pays only while latency dominates.
LARGEST_ONE_SHOT_GROUP = 8
TWO_SHOT_FROM_BYTES = 2 * KIB
LATENCY_BOUND_BYTES = 16 * KIB
DEVICE_LATENCY_BOUND_BYTES = 1024 * KIB


class Choices(NamedTuple):
    """For a small group by the message's length, and for a large one."""

    short: str
    long: str
    long_over_mpi: str
    large_group: str


_SCANS = Choices("recursive_doubling", "ring", "ring", "recursive_doubling")
CHOICES = {
    "broadcast": Choices("direct", "direct", "ring", "tree"),
    "all_gather": Choices("direct", "direct", "ring", "recursive_doubling"),
    "gather": Choices("direct", "direct", "direct", "tree"),
    "scatter": Choices("direct", "direct", "direct", "tree"),
    "reduce_scatter": Choices("direct", "direct", "direct", "recursive_halving"),
    "all_to_all": Choices("direct", "direct", "direct", "pairwise"),
    "scan": _SCANS,
    "exclusive_scan": _SCANS,
}


def is_small_group(size: int, shared_memory: bool) -> bool:
    return size <= (SMALL_GROUP_WITH_SHARED_MEMORY if shared_memory else SMALL_GROUP_OVER_MPI)


def fastest_all_reduce(nbytes: int, size: int, shared_memory: bool) -> str:
    if not is_small_group(size, shared_memory):
        return "recursive_doubling" if nbytes < LATENCY_BOUND_BYTES else "rabenseifner"
    if nbytes >= (TWO_SHOT_FROM_BYTES if shared_memory else LATENCY_BOUND_BYTES):
        return "two_shot"
    return "one_shot" if size <= LARGEST_ONE_SHOT_GROUP else "recursive_doubling"


def fastest_reduce(nbytes: int, size: int, shared_memory: bool) -> str:
    if not is_small_group(size, shared_memory):
        return "tree"
    if nbytes < LATENCY_BOUND_BYTES:
        return "direct"
    # Between two nodes, sharing out the work would put half as much again on the wire.
    return "scatter_gather" if shared_memory or size > 2 else "direct"


def fastest(collective: str, nbytes: int, size: int, shared_memory: bool) -> str:
    """`nbytes` is 0 for an all-to-all, whose ranks do not know each other's lengths."""
    if collective == "all_reduce":
        return fastest_all_reduce(nbytes, size, shared_memory)
    if collective == "reduce":
        return fastest_reduce(nbytes, size, shared_memory)
    choices = CHOICES[collective]
    if not is_small_group(size, shared_memory):
        return choices.large_group
    if nbytes < LATENCY_BOUND_BYTES:
        return choices.short
    return choices.long if shared_memory else choices.long_over_mpi


def tree_or_ring(nbytes: int, tree_threshold_bytes: int) -> str:
    return "tree" if nbytes < tree_threshold_bytes else "ring"


def fastest_device_all_reduce(nbytes: int, size: int) -> str:
    """Every round on a GPU costs a synchronisation, so few rounds matter for longer."""
    is_short = nbytes < DEVICE_LATENCY_BOUND_BYTES
    if size > SMALL_GROUP_OF_DEVICES:
        return "recursive_doubling" if is_short else "rabenseifner"
    # Between two ranks, one shot moves no more bytes than two shots do.
    return "one_shot" if is_short or size == 2 else "two_shot"
