"""Chooses the algorithm for a call, from facts that all ranks share."""

from functools import cached_property
from typing import NamedTuple

from hpccoll.config import CollectiveConfig
from hpccoll.config.strategies import (
    KIB,
    LATENCY_BOUND_BYTES,
    fastest_all_reduce,
    is_small_group,
    tree_or_ring,
)
from hpccoll.native.layout import STAGING_BYTES, WORD_BYTES
from hpccoll.planning.assembler import FAN_IN_BYTES, SMALLEST_SEGMENT_BYTES
from hpccoll.schedules import registry
from hpccoll.schedules.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    COLLECTIVES,
    EXCLUSIVE_SCAN,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SCAN,
    SCATTER,
    Collective,
)
from hpccoll.schedules.hierarchical.hops import in_hops, most_blocks_in_a_hop
from hpccoll.schedules.hierarchical.levels import (
    TWO_LEVEL_COLLECTIVES,
    Nodes,
    is_in_rank_order,
    two_level,
    two_level_scan,
)
from hpccoll.schedules.hierarchical.ranges import (
    ON_BLOCKS,
    ROOTED_ON_BLOCKS,
    by_leaders,
    by_relays,
    in_ranges,
    laps_of,
)
from hpccoll.schedules.registry import Algorithm

AUTO = "auto"
MIB = 1024 * KIB

# A long message crosses between nodes in slices, each through its own rank.
SLICED_FROM_BYTES = 512 * KIB
REDUCTION_SLICED_FROM_BYTES = 2 * KIB  # sooner, since slices share out its arithmetic
ALL_GATHER_SLICED_FROM_BYTES = 16 * KIB
SLICED_ON_DEVICE_FROM_BYTES = 64 * KIB
MOST_SLICES = 8

# Between nodes, no larger group gets a fan-in or a chain as long as itself.
LARGE_ABOVE = 32

SMALL_GROUP_OF_DEVICES = 8
DEVICE_LATENCY_BOUND_BYTES = 1 * MIB

# Between nodes, these come from the model in docs/pricing.md.
SHORT_FAN_IN_BYTES = 48 * KIB
HALVING_FROM_BYTES = 24 * KIB
LARGEST_NETWORK_FAN_IN = 12  # beyond it, the gaps between short messages outlast a tree's rounds
WORTHWHILE_MESSAGE_BYTES = 1 * KIB  # a shorter share does not repay its own message
CHAIN_BYTES_PER_NODE = 8 * MIB  # a chain pays once filling it is a small part of the call
SHARED_OUT_BELOW_BYTES = 4 * MIB  # beyond it, the root's link counts for more than rounds do
BRUCK_FROM_BYTES = {
    REDUCE: 12 * KIB,
    BROADCAST: 24 * KIB,
    ALL_GATHER: 256 * KIB,
    REDUCE_SCATTER: 256 * KIB,
}
LARGE_GROUP_HALVING_FROM_BYTES = 12 * KIB  # of a scan, which then has more levels to save on
LONG_BLOCK_BYTES = 16 * KIB
RELAYED_BYTES_PER_NODE = 16 * KIB
LARGEST_ONE_LEVEL_GROUP = 6  # for blocks: so few ranks save less than a second level costs
SMALLEST_BUNDLING_NODE = 3  # with fewer ranks, their messages cost less than a hop inside the node
SHORT_BLOCK_BYTES = 256  # of an all-to-all, as in MPICH
MOST_HOP_BYTES = 8 * MIB  # that a rank has to find room for
MOST_NODES_FOR_A_RING = 3  # of a reduce-scatter
# In these ranges a flat scan by halving wins, since it keeps all of a node's ranks at work.
ONE_LEVEL_SCAN_BYTES = {
    SCAN: range(48 * KIB, 2 * MIB),
    EXCLUSIVE_SCAN: range(48 * KIB, 12 * MIB),
}


class Choices(NamedTuple):
    """For a small group by the message's length, and for a large one."""

    short: str
    long: str
    long_over_mpi: str
    large_group: str


_SCANS = Choices("recursive_doubling", "ring", "ring", "recursive_doubling")
CHOICES = {
    BROADCAST: Choices("direct", "direct", "ring", "tree"),
    ALL_GATHER: Choices("direct", "direct", "ring", "recursive_doubling"),
    GATHER: Choices("direct", "direct", "direct", "tree"),
    SCATTER: Choices("direct", "direct", "direct", "tree"),
    REDUCE_SCATTER: Choices("direct", "direct", "direct", "recursive_halving"),
    ALL_TO_ALL: Choices("direct", "direct", "direct", "windowed"),
    SCAN: _SCANS,
    EXCLUSIVE_SCAN: _SCANS,
}


def fastest_reduce(nbytes: int, size: int, shared_memory: bool) -> str:
    if not is_small_group(size, shared_memory):
        return "tree"
    # Between two ranks, sharing out the work would send half as much again, and cannot stream.
    return "direct" if nbytes < LATENCY_BOUND_BYTES or size == 2 else "scatter_gather"


def fastest(collective: Collective, nbytes: int, size: int, shared_memory: bool) -> str:
    """`nbytes` is 0 for an all-to-all, whose ranks do not know each other's lengths."""
    if collective is ALL_REDUCE:
        return fastest_all_reduce(nbytes, size, shared_memory)
    if collective is REDUCE:
        return fastest_reduce(nbytes, size, shared_memory)
    choices = CHOICES[collective]
    if not is_small_group(size, shared_memory):
        return choices.large_group
    if nbytes < LATENCY_BOUND_BYTES:
        return choices.short
    return choices.long if shared_memory else choices.long_over_mpi


def fastest_between_nodes(
    collective: Collective, nbytes: int, size: int, ranks_per_node: int = 1
) -> str:
    """For host arrays, among `size` ranks of which `ranks_per_node` share each network link."""
    may_span_group = size <= LARGE_ABOVE
    may_fan_in = size <= LARGEST_NETWORK_FAN_IN
    may_share_out = may_span_group and nbytes >= size * WORTHWHILE_MESSAGE_BYTES
    fan_in_is_short = may_fan_in and (size - 1) * nbytes < SHORT_FAN_IN_BYTES
    fills_chain = may_span_group and nbytes * ranks_per_node >= size * CHAIN_BYTES_PER_NODE
    is_power_of_two = size.bit_count() == 1

    if collective is ALL_REDUCE:
        if fan_in_is_short:
            return "one_shot"
        # Rabenseifner's moves the same bytes in fewer messages, unless it must fold ranks in.
        folds_much = not is_power_of_two and nbytes >= SHORT_FAN_IN_BYTES
        if may_share_out and (may_fan_in or folds_much):
            return "two_shot"
        return "recursive_doubling" if nbytes < HALVING_FROM_BYTES else "rabenseifner"
    if collective in (REDUCE, BROADCAST):
        if size == 2 or fan_in_is_short:
            return "direct"
        if collective is BROADCAST and fills_chain:
            return "ring"
        is_shared_out = may_share_out and may_fan_in and nbytes < SHARED_OUT_BELOW_BYTES
        if collective is REDUCE and is_shared_out:
            return "scatter_gather"
        return "tree" if nbytes < BRUCK_FROM_BYTES[collective] else "bruck"
    if collective.is_scan:
        halving_from = HALVING_FROM_BYTES if may_span_group else LARGE_GROUP_HALVING_FROM_BYTES
        if size == 2 or nbytes < halving_from:
            return "recursive_doubling"
        return "ring" if fills_chain else "recursive_halving"
    if collective is ALL_TO_ALL:
        return "direct" if may_span_group else "windowed"

    has_long_blocks = may_span_group and nbytes >= size * LONG_BLOCK_BYTES
    if collective in (GATHER, SCATTER):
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


def blocks_take_two_levels(collective: Collective, nbytes: int, size: int, node_count: int) -> bool:
    """For an all-gather or a reduce-scatter whose ranks are placed in blocks."""
    if size <= LARGEST_ONE_LEVEL_GROUP:
        return collective is ALL_GATHER and relays_blocks(nbytes, node_count)
    # On so few nodes, a flat ring shares out the arithmetic better than relays do.
    is_small = node_count <= MOST_NODES_FOR_A_RING and size <= LARGE_ABOVE
    has_ring = collective is REDUCE_SCATTER and is_small
    return not (has_ring and nbytes >= size * LONG_BLOCK_BYTES)


def scan_takes_two_levels(collective: Collective, nbytes: int, size: int, node_count: int) -> bool:
    one_level = ONE_LEVEL_SCAN_BYTES[collective]
    if size <= 2 * node_count:
        # With so few ranks on a node, all that it saves is an exclusive scan's first round.
        return collective is EXCLUSIVE_SCAN and nbytes < HALVING_FROM_BYTES
    if size <= LARGE_ABOVE and nbytes >= node_count * CHAIN_BYTES_PER_NODE:
        return False  # a flat chain crosses each link once, and adds once on each rank
    return nbytes not in one_level


def fastest_scan_inside_nodes(nbytes: int, largest_node: int) -> str:
    """The lower level of a two-level scan."""
    if nbytes < SHORT_FAN_IN_BYTES:
        return "recursive_doubling"
    return "ring" if largest_node <= LARGE_ABOVE else "recursive_halving"


def fastest_device_all_reduce(nbytes: int, size: int) -> str:
    """Every round on a GPU costs a synchronisation, so few rounds matter for longer."""
    is_short = nbytes < DEVICE_LATENCY_BOUND_BYTES
    if size > SMALL_GROUP_OF_DEVICES:
        return "recursive_doubling" if is_short else "rabenseifner"
    return "one_shot" if is_short else "two_shot"


class Levels(NamedTuple):
    """The parts of a two-level algorithm."""

    collective: Collective
    local: Algorithm | None  # None goes straight to and from the leaders
    across: Algorithm | None  # None relays blocks one by one
    slices: int = 1
    short_bytes: int = 0  # of an all-to-all's blocks

    @property
    def _is_whole(self) -> bool:
        return self.collective.is_scan or self.collective.name in ROOTED_ON_BLOCKS

    def __str__(self) -> str:
        inside = self.local.name if self.local else "direct"
        if self.collective is ALL_TO_ALL:
            bundled = f"blocks of up to {self.short_bytes} B in one message for each pair of nodes"
            return f"{bundled}, longer ones windowed"
        if self.across is None:
            return f"{inside} inside each node, pairwise between nodes by {self.slices} relay(s)"
        slices = "" if self._is_whole else f" in {self.slices} slice(s)"
        return f"{inside} inside each node, {self.across.name} between nodes{slices}"

    def compose(self, nodes: Nodes) -> Algorithm:
        collective, local, across, slices, short_bytes = self
        if collective is ALL_TO_ALL:
            return in_hops(nodes, short_bytes)
        if across is None:
            return by_relays(collective.name, nodes, slices)
        if collective.name in ON_BLOCKS:
            return in_ranges(collective.name, nodes, across, slices)
        if self._is_whole:
            assert local is not None
            compose = two_level_scan if collective.is_scan else by_leaders
            return compose(collective.name, nodes, local, across)
        return two_level(collective.name, nodes, local, across, slices)


def relay_count(collective: Collective, size: int, smallest_node: int) -> int:
    if collective is ALL_GATHER:
        return smallest_node
    # In a reduce-scatter, a rank's pieces for all the relays must fit in one staging buffer.
    piece_bytes = max(FAN_IN_BYTES // size, SMALLEST_SEGMENT_BYTES)
    return min(max(STAGING_BYTES // piece_bytes, 1), smallest_node)


def _sliced_from_bytes(collective: Collective, on_device: bool) -> int:
    if on_device:
        return SLICED_ON_DEVICE_FROM_BYTES
    if collective is ALL_GATHER:
        return ALL_GATHER_SLICED_FROM_BYTES
    return REDUCTION_SLICED_FROM_BYTES if collective.has_op else SLICED_FROM_BYTES


class Selector:
    def __init__(self, config: CollectiveConfig, nodes: Nodes) -> None:
        self._config = config
        self._nodes = nodes
        self._node_sizes = sorted(map(len, nodes))
        self._size = sum(self._node_sizes)
        self._two_level: dict[Levels, Algorithm] = {}
        self.levels: dict[Algorithm, str] = {}

    def select(self, name: str, nbytes: int, on_device: bool) -> Algorithm:
        collective = COLLECTIVES[name]
        if len(self._nodes) == 1:
            return self._level("local", collective, nbytes, self._size, on_device)
        levels = self._levels(collective, nbytes, on_device)
        if levels is None:
            return self._level("global", collective, nbytes, self._size, on_device)
        if levels not in self._two_level:
            algorithm = self._two_level[levels] = levels.compose(self._nodes)
            self.levels[algorithm] = str(levels)
        return self._two_level[levels]

    def _levels(self, collective: Collective, nbytes: int, on_device: bool) -> Levels | None:
        """None if a flat algorithm serves better."""
        if self._node_sizes[-1] == 1:
            return None
        if collective.name in TWO_LEVEL_COLLECTIVES:
            return self._sliced_levels(collective, nbytes, on_device)
        if collective.name in ON_BLOCKS:
            return self._block_levels(collective, nbytes, on_device)
        if collective.is_scan:
            return self._scan_levels(collective, nbytes, on_device)
        if on_device or self._node_sizes[-1] < SMALLEST_BUNDLING_NODE:
            return None
        return self._hops() if collective is ALL_TO_ALL else self._rooted_levels(collective, nbytes)

    def _hops(self) -> Levels | None:
        """Each block takes a word for its length, and so does a bundle."""
        held, in_message = most_blocks_in_a_hop(self._nodes)
        room = min(MOST_HOP_BYTES // held, (STAGING_BYTES - WORD_BYTES) // in_message)
        short_bytes = min(room - WORD_BYTES, SHORT_BLOCK_BYTES)
        return Levels(ALL_TO_ALL, None, None, short_bytes=short_bytes) if short_bytes > 0 else None

    def _rooted_levels(self, collective: Collective, nbytes: int) -> Levels | None:
        if nbytes >= self._size * LONG_BLOCK_BYTES or not self._is_in_rank_order:
            return None
        local = self._level("local", collective, nbytes, self._node_sizes[-1], on_device=False)
        across = self._level("global", collective, nbytes, len(self._nodes), on_device=False)
        return Levels(collective, local, across)

    def _sliced_levels(self, collective: Collective, nbytes: int, on_device: bool) -> Levels:
        across = self._level("global", collective, nbytes, len(self._nodes), on_device)
        local: Algorithm | None = None
        is_small = is_small_group(self._node_sizes[-1], self._config.shared_memory)
        if self._configured("local", collective, nbytes) or not is_small:
            local = self._level("local", collective, nbytes, self._node_sizes[-1], on_device)
        return Levels(collective, local, across, self._slices(collective, nbytes, on_device))

    def _block_levels(self, collective: Collective, nbytes: int, on_device: bool) -> Levels | None:
        node_count, smallest_node = len(self._nodes), self._node_sizes[0]
        # A small node means few relays, and so many turns, each of which must repay its latency.
        # A reduce-scatter bears them, since in ranges as few ranks would do all its arithmetic.
        turns = -(-self._node_sizes[-1] // smallest_node) if collective is ALL_GATHER else 1
        gains = blocks_take_two_levels(collective, nbytes // turns, self._size, node_count)
        if relays_blocks(nbytes // turns, node_count) and (gains or self._lap_count > 1):
            relays = relay_count(collective, self._size, smallest_node)
            return Levels(collective, None, None, relays)
        is_regular = self._lap_count <= self._node_sizes[-1]
        if not (gains and is_regular):
            return None
        slices = max(self._slices(collective, nbytes, on_device), self._lap_count)
        across = self._level("global", collective, nbytes // slices, node_count, on_device)
        return Levels(collective, None, across, min(slices, smallest_node))

    def _scan_levels(self, collective: Collective, nbytes: int, on_device: bool) -> Levels | None:
        node_count = len(self._nodes)
        gains = scan_takes_two_levels(collective, nbytes, self._size, node_count)
        if not (gains and self._is_in_rank_order):
            return None
        local = registry.find(SCAN.name, fastest_scan_inside_nodes(nbytes, self._node_sizes[-1]))
        across = self._level("global", SCAN, nbytes, node_count, on_device)
        return Levels(collective, local, across)

    def _slices(self, collective: Collective, nbytes: int, on_device: bool) -> int:
        is_sliced = nbytes >= _sliced_from_bytes(collective, on_device)
        return min(self._node_sizes[0], MOST_SLICES) if is_sliced else 1

    @cached_property
    def _lap_count(self) -> int:
        return len(laps_of(self._nodes))

    @cached_property
    def _is_in_rank_order(self) -> bool:
        return is_in_rank_order(self._nodes)

    def _level(
        self, scope: str, collective: Collective, nbytes: int, size: int, on_device: bool
    ) -> Algorithm:
        name = self._configured(scope, collective, nbytes)
        if name is None and on_device and collective is ALL_REDUCE:
            name = fastest_device_all_reduce(nbytes, size)
        if name is None and not on_device and scope == "global":
            ranks_per_node = self._node_sizes[-1] if size == self._size else 1
            name = fastest_between_nodes(collective, nbytes, size, ranks_per_node)
        shared_memory = self._config.shared_memory and scope == "local"
        return registry.find(
            collective.name, name or fastest(collective, nbytes, size, shared_memory)
        )

    def _configured(self, scope: str, collective: Collective, nbytes: int) -> str | None:
        if collective.name not in TWO_LEVEL_COLLECTIVES:
            return None
        name: str = getattr(self._config, f"{scope}_{collective.name}") or AUTO
        if name != AUTO:
            return name
        threshold = self._config.tree_threshold_bytes
        return None if threshold is None else tree_or_ring(nbytes, threshold)
