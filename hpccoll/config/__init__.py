"""The settings of a process group, from code, files and environment variables."""

from hpccoll.config.collective import CollectiveConfig
from hpccoll.config.strategies import AllReduceStrategy, BroadcastStrategy, ReduceStrategy

__all__ = ["AllReduceStrategy", "BroadcastStrategy", "CollectiveConfig", "ReduceStrategy"]
