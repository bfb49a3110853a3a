"""Expert parallelism for NumPy, CuPy and torch. Importing it does not import torch."""

from hpccoll.experts.config import ExpertParallelismConfig, ExpertParameters
from hpccoll.experts.expert import Expert
from hpccoll.experts.manager import DistributedExpertManager
from hpccoll.experts.router import Router, RoutingDecision
from hpccoll.experts.sharding import ExpertShardInfo

__all__ = [
    "DistributedExpertManager",
    "Expert",
    "ExpertParallelismConfig",
    "ExpertParameters",
    "ExpertShardInfo",
    "Router",
    "RoutingDecision",
]
