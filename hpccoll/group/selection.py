"""Chooses the algorithm for a call, from facts that all ranks share."""

from hpccoll.config import CollectiveConfig, auto
from hpccoll.schedules import registry
from hpccoll.schedules.hierarchy import TWO_LEVEL_COLLECTIVES, Nodes, two_level
from hpccoll.schedules.registry import Algorithm

AUTO = "auto"
# A long message crosses between nodes in slices, each through its own rank.
SLICED_FROM_BYTES = 512 * 1024
REDUCTION_SLICED_FROM_BYTES = 2 * 1024  # sooner, since slices share out its arithmetic
SLICED_ON_DEVICE_FROM_BYTES = 64 * 1024
MOST_SLICES = 8


def describe_levels(local: Algorithm | None, across: Algorithm, slices: int) -> str:
    inside = local.name if local else "direct"
    return f"{inside} inside each node, {across.name} between nodes in {slices} slice(s)"


def _sliced_from_bytes(collective: str, on_device: bool) -> int:
    if on_device:
        return SLICED_ON_DEVICE_FROM_BYTES
    return REDUCTION_SLICED_FROM_BYTES if collective in registry.REDUCING else SLICED_FROM_BYTES


class Selector:
    def __init__(self, config: CollectiveConfig, nodes: Nodes) -> None:
        self._config = config
        self._nodes = nodes
        self._node_sizes = sorted(map(len, nodes))
        self._size = sum(self._node_sizes)
        self._two_level: dict[tuple[object, ...], Algorithm] = {}
        self.levels: dict[Algorithm, str] = {}

    def select(self, collective: str, nbytes: int, on_device: bool) -> Algorithm:
        if len(self._nodes) == 1:
            return self._level("local", collective, nbytes, self._size, on_device)
        if collective not in TWO_LEVEL_COLLECTIVES or self._node_sizes[-1] == 1:
            return self._level("global", collective, nbytes, self._size, on_device)

        is_sliced = nbytes >= _sliced_from_bytes(collective, on_device)
        slices = min(self._node_sizes[0], MOST_SLICES) if is_sliced else 1
        across = self._level("global", collective, nbytes, len(self._nodes), on_device)
        local: Algorithm | None = None
        is_small = auto.is_small_group(self._node_sizes[-1], self._config.shared_memory)
        if self._configured("local", collective, nbytes) or not is_small:
            local = self._level("local", collective, nbytes, self._node_sizes[-1], on_device)
        key = (local, across, slices)
        if key not in self._two_level:
            algorithm = two_level(collective, self._nodes, local, across, slices)
            self._two_level[key] = algorithm
            self.levels[algorithm] = describe_levels(local, across, slices)
        return self._two_level[key]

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
