"""Tensor and data parallelism for NumPy, CuPy and torch. Importing it does not import torch."""

from hpccoll.parallel.barrier import CollectiveBarrier
from hpccoll.parallel.clipping import clip_grad_norm_
from hpccoll.parallel.data_parallel import sync_gradients
from hpccoll.parallel.linear import ColumnParallelLinear, RowParallelLinear
from hpccoll.parallel.sharded import ShardedParameters

__all__ = [
    "CollectiveBarrier",
    "ColumnParallelLinear",
    "RowParallelLinear",
    "ShardedParameters",
    "clip_grad_norm_",
    "sync_gradients",
]
