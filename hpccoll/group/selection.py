"""Chooses the algorithm for a call, from facts that all ranks share."""

from hpccoll.config import CollectiveConfig, auto
from hpccoll.schedules import registry
from hpccoll.schedules.registry import Algorithm

AUTO = "auto"


def select(
    collective: str,
    nbytes: int,
    size: int,
    num_nodes: int,
    config: CollectiveConfig,
    on_device: bool,
) -> Algorithm:
    scope = "local" if num_nodes == 1 else "global"
    name = getattr(config, f"{scope}_{collective}") or AUTO
    if name == AUTO and config.tree_threshold_bytes is not None:
        name = auto.tree_or_ring(nbytes, config.tree_threshold_bytes)
    if name == AUTO:
        shared_memory = config.shared_memory and num_nodes == 1 and not on_device
        if collective == "broadcast":
            name = auto.fastest_broadcast(nbytes, size, shared_memory)
        elif collective == "reduce":
            name = auto.fastest_reduce(nbytes, size, shared_memory)
        elif on_device:
            name = auto.fastest_device_all_reduce(nbytes, size)
        else:
            name = auto.fastest_all_reduce(nbytes, size, shared_memory)
    return registry.find(collective, name)
