"""Sums the gradients of experts over their replicas."""

from collections.abc import Mapping
from typing import Any

from hpccoll.arrays import libraries
from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer, check_writable, without_repeats
from hpccoll.arrays.libraries import divide_in_place
from hpccoll.experts.arguments import check_shape
from hpccoll.experts.expert import Expert
from hpccoll.experts.sharding import ExpertShardInfo
from hpccoll.group.process_group import ProcessGroup
from hpccoll.runtime.work import Work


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


def aggregate(
    group: ProcessGroup, shared: list[Any], unshared: list[Any], average: bool, async_op: bool
) -> Work | None:
    """An expert with replicas is on every rank, so one fused call over the group serves all."""
    outcome = group.all_reduce_many(shared, "mean" if average else "sum", async_op=async_op)
    if average:
        for array in unshared:
            divide_in_place(array, group.size)
    return outcome if async_op else None
