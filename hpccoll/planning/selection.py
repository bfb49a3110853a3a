"""Chooses the algorithm for a call, from facts that all ranks share."""

from functools import cached_property
from typing import NamedTuple

from hpccoll.config import CollectiveConfig, auto
from hpccoll.native.layout import FRAME_BYTES
from hpccoll.planning.protocol import FAN_IN_BYTES, SMALLEST_SEGMENT_BYTES
from hpccoll.schedules import registry
from hpccoll.schedules.hierarchical.levels import TWO_LEVEL_COLLECTIVES, Nodes, two_level
from hpccoll.schedules.hierarchical.ranges import ON_BLOCKS, by_relays, in_ranges, laps_of
from hpccoll.schedules.hierarchical.scan import SCANS, is_in_rank_order, two_level_scan
from hpccoll.schedules.registry import Algorithm

AUTO = "auto"
# A long message crosses between nodes in slices, each through its own rank.
SLICED_FROM_BYTES = 512 * 1024
REDUCTION_SLICED_FROM_BYTES = 2 * 1024  # sooner, since slices share out its arithmetic
ALL_GATHER_SLICED_FROM_BYTES = 16 * 1024
SLICED_ON_DEVICE_FROM_BYTES = 64 * 1024
MOST_SLICES = 8


class Levels(NamedTuple):
    """The parts of a two-level algorithm."""

    collective: str
    local: Algorithm | None  # None goes straight to and from the leaders
    across: Algorithm | None  # None relays blocks one by one
    slices: int = 1

    def __str__(self) -> str:
        inside = self.local.name if self.local else "direct"
        if self.across is None:
            return f"{inside} inside each node, pairwise between nodes by {self.slices} relay(s)"
        slices = "" if self.collective in SCANS else f" in {self.slices} slice(s)"
        return f"{inside} inside each node, {self.across.name} between nodes{slices}"

    def compose(self, nodes: Nodes) -> Algorithm:
        collective, local, across, slices = self
        if across is None:
            return by_relays(collective, nodes, slices)
        if collective in ON_BLOCKS:
            return in_ranges(collective, nodes, across, slices)
        if collective in SCANS:
            assert local is not None
            return two_level_scan(collective, nodes, local, across)
        return two_level(collective, nodes, local, across, slices)


def relay_count(collective: str, size: int, smallest_node: int) -> int:
    if collective == "all_gather":
        return smallest_node
    # In a reduce-scatter, a rank's pieces for all the relays must fit in one frame.
    piece_bytes = max(FAN_IN_BYTES // size, SMALLEST_SEGMENT_BYTES)
    return min(max(FRAME_BYTES // piece_bytes, 1), smallest_node)


def _sliced_from_bytes(collective: str, on_device: bool) -> int:
    if on_device:
        return SLICED_ON_DEVICE_FROM_BYTES
    if collective == "all_gather":
        return ALL_GATHER_SLICED_FROM_BYTES
    return REDUCTION_SLICED_FROM_BYTES if collective in registry.REDUCING else SLICED_FROM_BYTES


class Selector:
    def __init__(self, config: CollectiveConfig, nodes: Nodes) -> None:
        self._config = config
        self._nodes = nodes
        self._node_sizes = sorted(map(len, nodes))
        self._size = sum(self._node_sizes)
        self._two_level: dict[Levels, Algorithm] = {}
        self.levels: dict[Algorithm, str] = {}

    def select(self, collective: str, nbytes: int, on_device: bool) -> Algorithm:
        if len(self._nodes) == 1:
            return self._level("local", collective, nbytes, self._size, on_device)
        levels = self._levels(collective, nbytes, on_device)
        if levels is None:
            return self._level("global", collective, nbytes, self._size, on_device)
        if levels not in self._two_level:
            algorithm = self._two_level[levels] = levels.compose(self._nodes)
            self.levels[algorithm] = str(levels)
        return self._two_level[levels]

    def _levels(self, collective: str, nbytes: int, on_device: bool) -> Levels | None:
        """None if a flat algorithm serves better."""
        if self._node_sizes[-1] == 1:
            return None
        if collective in TWO_LEVEL_COLLECTIVES:
            return self._sliced_levels(collective, nbytes, on_device)
        if collective in ON_BLOCKS:
            return self._block_levels(collective, nbytes, on_device)
        if collective in SCANS:
            return self._scan_levels(collective, nbytes, on_device)
        return None

    def _sliced_levels(self, collective: str, nbytes: int, on_device: bool) -> Levels:
        across = self._level("global", collective, nbytes, len(self._nodes), on_device)
        local: Algorithm | None = None
        is_small = auto.is_small_group(self._node_sizes[-1], self._config.shared_memory)
        if self._configured("local", collective, nbytes) or not is_small:
            local = self._level("local", collective, nbytes, self._node_sizes[-1], on_device)
        return Levels(collective, local, across, self._slices(collective, nbytes, on_device))

    def _block_levels(self, collective: str, nbytes: int, on_device: bool) -> Levels | None:
        node_count, smallest_node = len(self._nodes), self._node_sizes[0]
        # A small node means few relays, and so many turns, each of which must repay its latency.
        # A reduce-scatter bears them, since in ranges as few ranks would do all its arithmetic.
        turns = -(-self._node_sizes[-1] // smallest_node) if collective == "all_gather" else 1
        gains = auto.blocks_take_two_levels(collective, nbytes // turns, self._size, node_count)
        if auto.relays_blocks(nbytes // turns, node_count) and (gains or self._lap_count > 1):
            relays = relay_count(collective, self._size, smallest_node)
            return Levels(collective, None, None, relays)
        is_regular = self._lap_count <= self._node_sizes[-1]
        if not (gains and is_regular):
            return None
        slices = max(self._slices(collective, nbytes, on_device), self._lap_count)
        across = self._level("global", collective, nbytes // slices, node_count, on_device)
        return Levels(collective, None, across, min(slices, smallest_node))

    def _scan_levels(self, collective: str, nbytes: int, on_device: bool) -> Levels | None:
        node_count = len(self._nodes)
        gains = auto.scan_takes_two_levels(collective, nbytes, self._size, node_count)
        if not (gains and self._is_in_rank_order):
            return None
        local = registry.find("scan", auto.fastest_scan_inside_nodes(nbytes, self._node_sizes[-1]))
        across = self._level("global", "scan", nbytes, node_count, on_device)
        return Levels(collective, local, across)

    def _slices(self, collective: str, nbytes: int, on_device: bool) -> int:
        is_sliced = nbytes >= _sliced_from_bytes(collective, on_device)
        return min(self._node_sizes[0], MOST_SLICES) if is_sliced else 1

    @cached_property
    def _lap_count(self) -> int:
        return len(laps_of(self._nodes))

    @cached_property
    def _is_in_rank_order(self) -> bool:
        return is_in_rank_order(self._nodes)

    def _level(
        self, scope: str, collective: str, nbytes: int, size: int, on_device: bool
    ) -> Algorithm:
        name = self._configured(scope, collective, nbytes)
        if name is None and on_device and collective == "all_reduce":
            name = auto.fastest_device_all_reduce(nbytes, size)
        if name is None and not on_device and scope == "global":
            ranks_per_node = self._node_sizes[-1] if size == self._size else 1
            name = auto.fastest_between_nodes(collective, nbytes, size, ranks_per_node)
        shared_memory = self._config.shared_memory and scope == "local" and not on_device
        return registry.find(
            collective, name or auto.fastest(collective, nbytes, size, shared_memory)
        )

    def _configured(self, scope: str, collective: str, nbytes: int) -> str | None:
        if collective not in TWO_LEVEL_COLLECTIVES:
            return None
        name: str = getattr(self._config, f"{scope}_{collective}") or AUTO
        if name != AUTO:
            return name
        threshold = self._config.tree_threshold_bytes
        return None if threshold is None else auto.tree_or_ring(nbytes, threshold)
