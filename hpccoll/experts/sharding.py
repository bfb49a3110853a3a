"""Which ranks hold which experts."""

from dataclasses import dataclass

from hpccoll.arrays.counts import split_evenly
from hpccoll.experts.config import ExpertParallelismConfig, check_config, check_whole


@dataclass(frozen=True)
class ExpertShardInfo:
    """Where an expert lives.

    Attributes:
        owner_rank: One of the ranks that hold it. All ranks name the same one.
        is_local: Whether this rank holds it.
        replicas: Every rank that holds it, in order.
    """

    expert_id: int
    owner_rank: int
    is_local: bool
    replicas: list[int]


def count_replicated(config: ExpertParallelismConfig) -> int:
    """The first so many experts are on every rank, and each of the others is on one."""
    experts = config.num_experts
    counts = {"model_parallel": 0, "data_parallel": experts, "hybrid": experts // 2}
    return counts[config.sharding_strategy]


def sharding_map(
    config: ExpertParallelismConfig, world_size: int, rank: int
) -> dict[int, ExpertShardInfo]:
    check_config(config)
    world_size = check_whole("world_size", world_size, least=1)
    rank = check_whole("rank", rank, least=0)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, which is {world_size}; got {rank}")

    replicated = count_replicated(config)
    owners = _in_blocks(replicated, world_size)
    owners += _in_blocks(config.num_experts - replicated, world_size)
    shards = {}
    for expert_id, owner in enumerate(owners):
        replicas = list(range(world_size)) if expert_id < replicated else [owner]
        shards[expert_id] = ExpertShardInfo(expert_id, owner, rank in replicas, replicas)
    return shards


def holders_of(shard: ExpertShardInfo) -> tuple[int, ...]:
    """Return the ranks that hold an expert, with its owner first."""
    return shard.owner_rank, *(rank for rank in shard.replicas if rank != shard.owner_rank)


def _in_blocks(experts: int, ranks: int) -> list[int]:
    return [rank for rank, count in enumerate(split_evenly(experts, ranks)) for _ in range(count)]
