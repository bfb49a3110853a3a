"""Tensor and data parallelism for NumPy, CuPy and torch. Importing it does not import torch."""

from hpccoll.parallel.barrier import CollectiveBarrier
from hpccoll.parallel.data_parallel import ShardedParameters, sync_gradients
from hpccoll.parallel.linear import ColumnParallelLinear, RowParallelLinear

__all__ = [
    "CollectiveBarrier",
    "ColumnParallelLinear",
    "RowParallelLinear",
    "ShardedParameters",
    "sync_gradients",
]
