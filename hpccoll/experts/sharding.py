"""Which ranks hold which experts, and so which gradients are summed over replicas."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hpccoll.arrays import libraries
from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer, check_writable, split_evenly, without_repeats
from hpccoll.experts.config import ExpertParallelismConfig, check_config, check_shape, check_whole
from hpccoll.experts.expert import Expert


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


def sharding_map(
    config: ExpertParallelismConfig, world_size: int, rank: int
) -> dict[int, ExpertShardInfo]:
    check_config(config)
    world_size = check_whole("world_size", world_size, least=1)
    rank = check_whole("rank", rank, least=0)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, which is {world_size}; got {rank}")

    replicated = _count_replicated(config)
    owners = _in_blocks(replicated, world_size)
    owners += _in_blocks(config.num_experts - replicated, world_size)
    shards = {}
    for expert_id, owner in enumerate(owners):
        replicas = list(range(world_size)) if expert_id < replicated else [owner]
        shards[expert_id] = ExpertShardInfo(expert_id, owner, rank in replicas, replicas)
    return shards


def _count_replicated(config: ExpertParallelismConfig) -> int:
    """The first so many experts are on every rank, and each of the others is on one."""
    experts = config.num_experts
    counts = {"model_parallel": 0, "data_parallel": experts, "hybrid": experts // 2}
    return counts[config.sharding_strategy]


def _in_blocks(experts: int, ranks: int) -> list[int]:
    return [rank for rank, count in enumerate(split_evenly(experts, ranks)) for _ in range(count)]


def holders_of(shard: ExpertShardInfo) -> tuple[int, ...]:
    """Return the ranks that hold an expert, with its owner first."""
    return shard.owner_rank, *(rank for rank in shard.replicas if rank != shard.owner_rank)


def sort_gradients(
    gradients: Any, shards: Mapping[int, ExpertShardInfo], experts: Mapping[int, Expert]
) -> tuple[list[Any], list[Any]]:
    """Check `gradients`, and return the arrays of experts with replicas, and those of the rest."""
    if not isinstance(gradients, Mapping):
        raise TypeError(f"gradients must be a dict by expert id, not {type(gradients).__name__}")
    local = {expert_id: shard for expert_id, shard in shards.items() if shard.is_local}
    for expert_id in gradients:
        if expert_id not in local:
            raise ValueError(
                f"gradients has an entry for expert {expert_id!r}, which is not local: "
                f"this rank holds {list(local)}"
            )

    shared: dict[str, Buffer] = {}
    unshared: dict[str, Buffer] = {}
    for expert_id, shard in local.items():
        has_replicas = len(shard.replicas) > 1
        if expert_id in gradients:
            buffers = _buffers_of(gradients[expert_id], expert_id, experts.get(expert_id))
            (shared if has_replicas else unshared).update(buffers)
        elif has_replicas:
            raise ValueError(
                f"gradients has no entry for expert {expert_id}, which other ranks hold too; "
                "give zeros if it had no tokens"
            )
    # The shared come first, so memory that is in both lists is summed, and divided only then.
    distinct = without_repeats([*shared.values(), *unshared.values()], [*shared, *unshared])
    kept = set(map(id, distinct))

    def arrays_in(buffers: dict[str, Buffer]) -> list[Any]:
        return [libraries.detached(each.array) for each in buffers.values() if id(each) in kept]

    return arrays_in(shared), arrays_in(unshared)


def _buffers_of(entry: Any, expert_id: int, expert: Expert | None) -> dict[str, Buffer]:
    name = f"the gradient of expert {expert_id}"
    if expert is not None:
        check_shape(entry, name, tuple(expert.parameters.shape))
    arrays = {name: entry}
    if isinstance(entry, list | tuple):
        arrays = {f"entry {index} of {name}": array for index, array in enumerate(entry)}
    buffers = {}
    for name, array in arrays.items():
        libraries.check_floats(array, name)
        if libraries.is_parameter(array):
            raise TypeError(f"{name} is a Parameter; give its .grad")
        buffers[name] = describe(array, name)
        check_writable(buffers[name], name)
    return buffers
