"""The settings of a process group, from code, files and environment variables."""

from hpccoll.config.collective import (
    AllReduceStrategy,
    BroadcastStrategy,
    CollectiveConfig,
    ReduceStrategy,
)

__all__ = ["AllReduceStrategy", "BroadcastStrategy", "CollectiveConfig", "ReduceStrategy"]
