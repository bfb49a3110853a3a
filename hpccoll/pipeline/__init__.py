"""Pipeline parallelism, and Megatron-Core's helpers for it. Importing this does not start MPI."""

from hpccoll.pipeline.megatron import (
    _is_cuda,
    _is_cuda_contiguous,
    broadcast_float_list,
    broadcast_from_last_pipeline_stage,
    broadcast_int_list,
    broadcast_list,
    broadcast_tensor,
    is_pipeline_first_stage,
    is_pipeline_last_stage,
    recv_from_prev_pipeline_rank_,
    send_to_next_pipeline_rank,
)
from hpccoll.pipeline.pipeline import Pipeline

__all__ = [
    "Pipeline",
    "_is_cuda",
    "_is_cuda_contiguous",
    "broadcast_float_list",
    "broadcast_from_last_pipeline_stage",
    "broadcast_int_list",
    "broadcast_list",
    "broadcast_tensor",
    "is_pipeline_first_stage",
    "is_pipeline_last_stage",
    "recv_from_prev_pipeline_rank_",
    "send_to_next_pipeline_rank",
]
