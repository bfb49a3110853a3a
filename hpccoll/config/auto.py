"""What "auto" means. docs/algorithms.md says which choices were measured."""

from typing import NamedTuple

KIB = 1024
MIB = 1024 * KIB

# Up to this many ranks, talking to every peer at once beats a logarithmic number of rounds.
SMALL_GROUP_WITH_SHARED_MEMORY = 32
SMALL_GROUP_OVER_MPI = 4
SMALL_GROUP_OF_DEVICES = 8
# Between nodes, no larger group gets a fan-in or a chain as long as itself.
LARGE_ABOVE = 32

# In one shot each rank reads size times the message, which pays only while latency dominates.
LARGEST_ONE_SHOT_GROUP = 8
TWO_SHOT_FROM_BYTES = 2 * KIB
LATENCY_BOUND_BYTES = 16 * KIB
DEVICE_LATENCY_BOUND_BYTES = 1 * MIB

# Between nodes, these come from the model in docs/pricing.md.
SHORT_FAN_IN_BYTES = 48 * KIB
HALVING_FROM_BYTES = 24 * KIB
LARGEST_NETWORK_FAN_IN = 12  # beyond it, the gaps between short messages outlast a tree's rounds
WORTHWHILE_MESSAGE_BYTES = 1 * KIB  # a shorter share does not repay its own message
CHAIN_BYTES_PER_NODE = 8 * MIB  # a chain pays once filling it is a small part of the call
SHARED_OUT_BELOW_BYTES = 4 * MIB  # beyond it, the root's link counts for more than rounds do
BRUCK_FROM_BYTES = {
    "reduce": 12 * KIB,
    "broadcast": 24 * KIB,
    "all_gather": 256 * KIB,
    "reduce_scatter": 256 * KIB,
}
LARGE_GROUP_HALVING_FROM_BYTES = 12 * KIB  # of a scan, which then has more levels to save on
LONG_BLOCK_BYTES = 16 * KIB
RELAYED_BYTES_PER_NODE = 16 * KIB
LARGEST_ONE_LEVEL_GROUP = 6  # for blocks: so few ranks save less than a second level costs
# In these ranges a flat scan by halving wins, since it keeps all of a node's ranks at work.
ONE_LEVEL_SCAN_BYTES = {
    "scan": range(48 * KIB, 2 * MIB),
    "exclusive_scan": range(48 * KIB, 12 * MIB),
}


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
    # Between two ranks, sharing out the work would send half as much again, and cannot stream.
    return "direct" if nbytes < LATENCY_BOUND_BYTES or size == 2 else "scatter_gather"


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


def fastest_between_nodes(collective: str, nbytes: int, size: int, ranks_per_node: int = 1) -> str:
    """For host arrays, among `size` ranks of which `ranks_per_node` share each network link."""
    may_span_group = size <= LARGE_ABOVE
    may_fan_in = size <= LARGEST_NETWORK_FAN_IN
    may_share_out = may_span_group and nbytes >= size * WORTHWHILE_MESSAGE_BYTES
    fan_in_is_short = may_fan_in and (size - 1) * nbytes < SHORT_FAN_IN_BYTES
    fills_chain = may_span_group and nbytes * ranks_per_node >= size * CHAIN_BYTES_PER_NODE
    is_power_of_two = size.bit_count() == 1

    if collective == "all_reduce":
        if fan_in_is_short:
            return "one_shot"
        # Rabenseifner's moves the same bytes in fewer messages, unless it must fold ranks in.
        folds_much = not is_power_of_two and nbytes >= SHORT_FAN_IN_BYTES
        if may_share_out and (may_fan_in or folds_much):
            return "two_shot"
        return "recursive_doubling" if nbytes < HALVING_FROM_BYTES else "rabenseifner"
    if collective in ("reduce", "broadcast"):
        if size == 2 or fan_in_is_short:
            return "direct"
        if collective == "broadcast" and fills_chain:
            return "ring"
        is_shared_out = may_share_out and may_fan_in and nbytes < SHARED_OUT_BELOW_BYTES
        if collective == "reduce" and is_shared_out:
            return "scatter_gather"
        return "tree" if nbytes < BRUCK_FROM_BYTES[collective] else "bruck"
    if collective in ("scan", "exclusive_scan"):
        halving_from = HALVING_FROM_BYTES if may_span_group else LARGE_GROUP_HALVING_FROM_BYTES
        if size == 2 or nbytes < halving_from:
            return "recursive_doubling"
        return "ring" if fills_chain else "recursive_halving"
    if collective == "all_to_all":
        return "direct" if may_span_group else "windowed"

    has_long_blocks = may_span_group and nbytes >= size * LONG_BLOCK_BYTES
    if collective in ("gather", "scatter"):
        return "direct" if may_fan_in or has_long_blocks else "tree"
    # Of the flat algorithms, only a ring takes each block over a node's link just once.
    if has_long_blocks and ranks_per_node > 1:
        return "ring"
    if may_fan_in or has_long_blocks:
        return "direct"
    # Where bisection's halves are uneven, some ranks send twice.
    is_bisected = is_power_of_two or nbytes < BRUCK_FROM_BYTES[collective]
    return CHOICES[collective].large_group if is_bisected else "bruck"


def relays_blocks(nbytes: int, node_count: int) -> bool:
    """Whether a two-level all-gather or reduce-scatter can afford a round for each node."""
    return node_count <= LARGE_ABOVE and nbytes >= node_count * RELAYED_BYTES_PER_NODE


def blocks_take_two_levels(collective: str, nbytes: int, size: int, node_count: int) -> bool:
    """For an all-gather or a reduce-scatter whose ranks are placed in blocks."""
    if size <= LARGEST_ONE_LEVEL_GROUP:
        return collective == "all_gather" and relays_blocks(nbytes, node_count)
    # On so few nodes, a flat ring shares out the arithmetic better than relays do.
    has_ring = collective == "reduce_scatter" and node_count <= 3 and size <= LARGE_ABOVE
    return not (has_ring and nbytes >= size * LONG_BLOCK_BYTES)


def scan_takes_two_levels(collective: str, nbytes: int, size: int, node_count: int) -> bool:
    one_level = ONE_LEVEL_SCAN_BYTES[collective]
    if size <= 2 * node_count:
        # With so few ranks on a node, all that it saves is an exclusive scan's first round.
        return collective == "exclusive_scan" and nbytes < HALVING_FROM_BYTES
    if size <= LARGE_ABOVE and nbytes >= node_count * CHAIN_BYTES_PER_NODE:
        return False  # a flat chain crosses each link once, and adds once on each rank
    return nbytes not in one_level


def fastest_scan_inside_nodes(nbytes: int, largest_node: int) -> str:
    """The lower level of a two-level scan."""
    if nbytes < SHORT_FAN_IN_BYTES:
        return "recursive_doubling"
    return "ring" if largest_node <= LARGE_ABOVE else "recursive_halving"


def tree_or_ring(nbytes: int, tree_threshold_bytes: int) -> str:
    return "tree" if nbytes < tree_threshold_bytes else "ring"


def fastest_device_all_reduce(nbytes: int, size: int) -> str:
    """Every round on a GPU costs a synchronisation, so few rounds matter for longer."""
    is_short = nbytes < DEVICE_LATENCY_BOUND_BYTES
    if size > SMALL_GROUP_OF_DEVICES:
        return "recursive_doubling" if is_short else "rabenseifner"
    # Between two ranks, one shot moves no more bytes than two shots do.
    return "one_shot" if is_short or size == 2 else "two_shot"
