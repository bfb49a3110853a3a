"""Megatron-Core's helpers for pipelined inference, with its names and arguments."""

from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import adapt
from hpccoll.arrays.adapt import describe, from_list, template_of
from hpccoll.arrays.buffer import Buffer, Template, dense_strides
from hpccoll.arrays.dtypes import DType, named, native
from hpccoll.arrays.libraries import dtype_name, is_torch_dtype
from hpccoll.config.values import check_integer
from hpccoll.errors import MismatchError
from hpccoll.group import mesh, world
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals
from hpccoll.native.cuda import new_array

Size: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

LENGTHS = range(2**62)
COPY_TAG = 32767  # apart from what a pipeline of one stage sends itself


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
            _send_to_self(pp_group, tensor)
        else:
            pp_group.send(tensor, (pp_group.rank + 1) % stages)
    except (TypeError, ValueError):
        _report_if_unsendable(pp_group, tensor, (pp_group.rank + 1) % stages)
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
    return _broadcast(group, group.size - 1, size, dtype, tensor)


def broadcast_tensor(
    size: Size, dtype: Any, tensor: Any = None, rank: int = 0, data_parallel: bool = False
) -> Any:
    """Return world rank `rank`'s `tensor`, of shape `size` and type `dtype`, on every rank.

    With `data_parallel`, each replica of the model gets its own first rank's, whatever `rank` is.
    """
    group, source = _group_and_source(rank, data_parallel)
    return _broadcast(group, source, size, dtype, tensor)


def broadcast_list(
    size: Size, dtype: Any, list_values: Any = None, rank: int = 0, data_parallel: bool = False
) -> Any:
    """Like `broadcast_tensor`, from a list of numbers. It returns an array."""
    group, source = _group_and_source(rank, data_parallel)
    return _broadcast(group, source, size, dtype, list_values, is_list=True)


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
    with everyone._refusing_on_error():
        return everyone, check_integer("rank", rank, range(everyone.size))


class _Refusal(NamedTuple):
    """What the source announces in place of its tensor's template."""

    reason: str


@signals.deferred
def _broadcast(
    group: ProcessGroup, source: int, size: Size, dtype: Any, values: Any, is_list: bool = False
) -> Any:
    """Return the source's `values` as the array that `size` and `dtype` describe.

    Only the source can check them, so it first announces what follows. All ranks act on that alone,
    and check their own arguments last, so the group stays in step whichever of them raises.
    """
    if group.rank != source:
        return _receive(group, source, size, dtype)
    try:
        wanted = _requested(size, dtype)
        if values is None:
            name = "list" if is_list else "tensor"
            raise TypeError(f"rank {source} is the source, so its {name} must not be None")
        array = _from_list(values, wanted.dtype) if is_list else adapt.as_array(values)
        tensor, template = _conform(group, array, wanted)
    except Exception as error:
        group.broadcast_object(_Refusal(f"{type(error).__name__}: {error}"), root=source)
        raise
    group.broadcast_object(template, root=source)
    return group.broadcast(tensor, root=source)


def _receive(group: ProcessGroup, source: int, size: Size, dtype: Any) -> Any:
    sent: Template | _Refusal = group.broadcast_object(None, root=source)
    if isinstance(sent, _Refusal):
        raise MismatchError(f"rank {source} had nothing to broadcast, because of {sent.reason}")
    try:
        wanted = _requested(size, dtype)
        if (wanted.shape, wanted.dtype) != (sent.shape, sent.dtype):
            raise MismatchError(
                f"rank {group.rank} expected shape {wanted.shape} and dtype {wanted.dtype}, "
                f"but rank {source} broadcast shape {sent.shape} and dtype {sent.dtype}"
            )
    except Exception:
        group.broadcast(new_array(sent)[0], root=source)  # others may receive through us
        raise
    result = new_array(sent._replace(is_torch=wanted.is_torch))[0]
    return group.broadcast(result, root=source)


def _requested(size: Size, dtype: Any) -> Template:
    lengths = size if np.iterable(size) else [size]
    shape = tuple(check_integer("each length in size", length, LENGTHS) for length in lengths)
    is_torch = is_torch_dtype(dtype)
    element = _element_type(dtype_name(dtype) if is_torch else dtype)
    return Template(shape, element, is_torch, world.uses_gpu)


def _element_type(dtype: Any) -> DType:
    refusal = TypeError(f"dtype must be a NumPy dtype, or a torch one with a match, not {dtype!r}")
    if dtype is None:  # to NumPy, float64
        raise refusal
    try:
        return native(named(dtype) if isinstance(dtype, str) else np.dtype(dtype))
    except TypeError:
        raise refusal from None


def _from_list(values: Any, dtype: DType) -> NDArray[Any]:
    found = from_list(values, "the list")
    if not np.can_cast(found.dtype, np.complex128 if dtype.kind == "c" else np.float64):
        raise TypeError(f"the list must hold numbers that {dtype} can take, not {found.dtype}")
    with np.errstate(invalid="ignore"):
        converted = found.astype(dtype)
    if dtype.kind in "biu" and (changed := found[converted != found]).size:
        raise ValueError(f"the list holds {changed[0]}, which {dtype} cannot represent")
    return converted


def _conform(group: ProcessGroup, tensor: Any, wanted: Template) -> tuple[Any, Template]:
    """Return `tensor`, or if its library or device is not the one wanted, a copy whose is."""
    found = template_of(tensor, describe(tensor, "tensor"))
    if found.shape != wanted.shape:
        raise ValueError(f"size is {wanted.shape}, but the source's data has shape {found.shape}")
    if found.dtype != wanted.dtype:
        raise TypeError(f"dtype is {wanted.dtype}, but the source's tensor has dtype {found.dtype}")
    if world.current is None:  # `init` was given no device
        wanted = wanted._replace(on_device=found.on_device)
    if found != wanted:
        tensor = _copy(group, tensor, new_array(wanted)[0])
    return tensor, wanted


def _copy(group: ProcessGroup, tensor: Any, out: Any) -> Any:
    """A message to oneself crosses between any two libraries, and between host and device."""
    return group.sendrecv(tensor, group.rank, out, group.rank, tag=COPY_TAG)


def _send_to_self(group: ProcessGroup, tensor: Any) -> None:
    """A lone stage can receive only after its send has returned, so a copy waits for it."""
    group.send(_copy(group, tensor, None), group.rank, async_op=True)


@signals.deferred
def _report_if_unsendable(group: ProcessGroup, tensor: Any, dest: int) -> None:
    """If `tensor` is no array, raise here, and make the receive on `dest` fail with the reason."""
    try:
        if tensor is None:
            raise TypeError("tensor must be an array to send, not None")
        describe(adapt.as_array(tensor), "tensor")
    except (TypeError, ValueError) as error:
        if dest != group.rank:
            # No buffer has this dtype, and the receiver's MismatchError quotes it.
            notice = np.empty(0, [(f"nothing, because {error}", np.uint8)])
            group.send(notice, dest)  # to the end, since this rank may never call the group again
        raise error from None
