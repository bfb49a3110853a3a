"""Chooses the algorithm for a call, from facts that all ranks share."""

from hpccoll.config import CollectiveConfig, auto
from hpccoll.schedules import registry
from hpccoll.schedules.registry import Algorithm

AUTO = "auto"


def select(
    collective: str, nbytes: int, size: int, num_nodes: int, config: CollectiveConfig
) -> Algorithm:
    scope = "local" if num_nodes == 1 else "global"
    name = getattr(config, f"{scope}_{collective}") or AUTO
    if name == AUTO and config.tree_threshold_bytes is not None:
        name = auto.tree_or_ring(nbytes, config.tree_threshold_bytes)
    if name == AUTO:
        fastest = auto.fastest_all_reduce if collective == "all_reduce" else auto.fastest_rooted
        name = fastest(nbytes, size, config.shared_memory and num_nodes == 1)
    return registry.find(collective, name)
