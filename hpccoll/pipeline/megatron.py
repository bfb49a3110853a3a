"""Megatron-Core's helpers for pipelined inference, with its names and arguments."""

from typing import Any

from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer, dense_strides
from hpccoll.group import lockstep, mesh, world
from hpccoll.group.process_group import ProcessGroup
from hpccoll.pipeline import handover
from hpccoll.pipeline.handover import Size
from hpccoll.planning.request import check_integer


def pipeline_group(pp_group: ProcessGroup | None) -> ProcessGroup:
    """Return `pp_group`, or for None the default mesh's "pp" group, or failing that the world."""
    if pp_group is None:
        return mesh.default_pp_group or world.current or world.init()
    if not isinstance(pp_group, ProcessGroup):
        kind = f"{type(pp_group).__module__}.{type(pp_group).__name__}"
        raise TypeError(f"the pipeline's group must be one hpccoll.ProcessGroup, not a {kind}")
    return pp_group


def is_pipeline_first_stage(pp_group: ProcessGroup | None = None) -> bool:
    """Return whether this rank is the first of its pipeline."""
    return pipeline_group(pp_group).rank == 0


def is_pipeline_last_stage(pp_group: ProcessGroup | None = None) -> bool:
    """Return whether this rank is the last of its pipeline."""
    group = pipeline_group(pp_group)
    return group.rank == group.size - 1


# A short transfer costs little more than a Python call. So these two spell out the usual
# cases of `pipeline_group`, and leave the checking of arrays to the group.


def send_to_next_pipeline_rank(tensor: Any = None, pp_group: ProcessGroup | None = None) -> None:
    """Send `tensor` to the next stage. The last stage's next is the first."""
    if pp_group is None:
        pp_group = mesh.default_pp_group or world.current or world.init()
    elif type(pp_group) is not ProcessGroup:
        pipeline_group(pp_group)
    stages = pp_group.size
    try:
        if stages == 1:
            handover.send_to_self(pp_group, tensor)
        else:
            pp_group.send(tensor, (pp_group.rank + 1) % stages)
    except (TypeError, ValueError):
        handover.report_if_unsendable(pp_group, tensor, (pp_group.rank + 1) % stages)
        raise


def recv_from_prev_pipeline_rank_(
    recv_buffer: Any = None, pp_group: ProcessGroup | None = None
) -> None:
    """Fill `recv_buffer` from the previous stage. The first stage's previous is the last."""
    if pp_group is None:
        pp_group = mesh.default_pp_group or world.current or world.init()
    elif type(pp_group) is not ProcessGroup:
        pipeline_group(pp_group)
    if recv_buffer is None:
        raise TypeError("recv_buffer must be an array to receive into, not None")
    pp_group.recv(recv_buffer, (pp_group.rank or pp_group.size) - 1)


def broadcast_from_last_pipeline_stage(
    size: Size, dtype: Any, tensor: Any = None, pp_group: ProcessGroup | None = None
) -> Any:
    """Return the last stage's `tensor`, of shape `size` and type `dtype`, on every stage."""
    group = pipeline_group(pp_group)
    return handover.broadcast(group, group.size - 1, size, dtype, tensor)


def broadcast_tensor(
    size: Size, dtype: Any, tensor: Any = None, rank: int = 0, data_parallel: bool = False
) -> Any:
    """Return world rank `rank`'s `tensor`, of shape `size` and type `dtype`, on every rank.

    With `data_parallel`, each replica of the model gets its own first rank's, whatever `rank` is.
    """
    group, source = _group_and_source(rank, data_parallel)
    return handover.broadcast(group, source, size, dtype, tensor)


def broadcast_list(
    size: Size, dtype: Any, list_values: Any = None, rank: int = 0, data_parallel: bool = False
) -> Any:
    """Like `broadcast_tensor`, from a list of numbers. It returns an array."""
    group, source = _group_and_source(rank, data_parallel)
    return handover.broadcast(group, source, size, dtype, list_values, is_list=True)


def broadcast_int_list(
    size: Size, int_list: Any = None, rank: int = 0, data_parallel: bool = False
) -> Any:
    """Like `broadcast_list`, giving a NumPy or CuPy array of int64."""
    return broadcast_list(size, "int64", int_list, rank, data_parallel)


def broadcast_float_list(
    size: Size, float_list: Any = None, rank: int = 0, data_parallel: bool = False
) -> Any:
    """Like `broadcast_list`, giving a NumPy or CuPy array of float32."""
    return broadcast_list(size, "float32", float_list, rank, data_parallel)


def _is_cuda(tensor: Any) -> None:
    """Raise unless `tensor` is an array in GPU memory."""
    _device_buffer(tensor)


def _is_cuda_contiguous(tensor: Any) -> None:
    """Raise unless `tensor` is an array in GPU memory, in C order with no gaps."""
    buffer = _device_buffer(tensor)
    dense = dense_strides(buffer.shape, buffer.dtype.itemsize)
    axes = zip(buffer.shape, buffer.strides, dense, strict=True)
    if buffer.size and any(length > 1 and stride != wanted for length, stride, wanted in axes):
        raise ValueError(
            f"tensor is not contiguous: its strides in bytes are {buffer.strides}, not {dense}"
        )


def _device_buffer(tensor: Any) -> Buffer:
    buffer = describe(tensor, "tensor")
    if not buffer.on_device:
        raise ValueError("tensor is in host memory, not on a CUDA device")
    return buffer


def _group_and_source(rank: int, data_parallel: bool) -> tuple[ProcessGroup, int]:
    everyone = world.current or world.init()
    if data_parallel:
        default = mesh.default_mesh()
        return (everyone if default is None else mesh.replica_group(default)), 0
    with lockstep.refusing_on_error(everyone):
        return everyone, check_integer("rank", rank, range(everyone.size))
