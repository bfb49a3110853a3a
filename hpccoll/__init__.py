"""Collective communication for clusters. Importing it starts neither MPI nor CUDA."""

from hpccoll.arrays.user_ops import reduction
from hpccoll.config import AllReduceStrategy, BroadcastStrategy, CollectiveConfig, ReduceStrategy
from hpccoll.engine.work import Work
from hpccoll.errors import (
    CollectiveTimeout,
    ConfigError,
    GroupBrokenError,
    HpccollError,
    LaunchError,
    MismatchError,
)
from hpccoll.group.mesh import Mesh, init_model_parallel
from hpccoll.group.plan import Plan
from hpccoll.group.process_group import ProcessGroup
from hpccoll.group.world import init
from hpccoll.interop import accelerate

__version__ = "0.1.0"

__all__ = [
    "AllReduceStrategy",
    "BroadcastStrategy",
    "CollectiveConfig",
    "CollectiveTimeout",
    "ConfigError",
    "GroupBrokenError",
    "HpccollError",
    "LaunchError",
    "Mesh",
    "MismatchError",
    "Plan",
    "ProcessGroup",
    "ReduceStrategy",
    "Work",
    "accelerate",
    "init",
    "init_model_parallel",
    "reduction",
]
