"""Hands over a tensor that only its source can check, so that a bad one leaves nobody waiting."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import scalars
from hpccoll.arrays.adapt import describe, from_list
from hpccoll.arrays.buffer import Template
from hpccoll.arrays.dtypes import DType, named, native
from hpccoll.arrays.kinds import template_of
from hpccoll.errors import MismatchError
from hpccoll.group import world
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals
from hpccoll.planning.request import check_integer
from hpccoll.runtime.results import new_array

Size: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

LENGTHS = range(2**62)
COPY_TAG = 32767  # apart from what a pipeline of one stage sends itself


class _Refusal(NamedTuple):
    """What the source announces in place of its tensor's template."""

    reason: str


@signals.deferred
def broadcast(
    group: ProcessGroup, source: int, size: Size, dtype: Any, values: Any, is_list: bool = False
) -> Any:
    """Return the source's `values` as the array that `size` and `dtype` describe.

    The source first announces what follows. All ranks act on that alone, and check their own
    arguments last, so the group stays in step whichever of them raises.
    """
    if group.rank != source:
        return _receive(group, source, size, dtype)
    try:
        wanted = _requested(size, dtype)
        if values is None:
            name = "list" if is_list else "tensor"
            raise TypeError(f"rank {source} is the source, so its {name} must not be None")
        array = _from_list(values, wanted.dtype) if is_list else scalars.as_array(values)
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
        group.broadcast(new_array(sent, beside=None), root=source)  # others may receive through us
        raise
    result = new_array(sent._replace(is_torch=wanted.is_torch), beside=None)
    return group.broadcast(result, root=source)


def _requested(size: Size, dtype: Any) -> Template:
    lengths = size if np.iterable(size) else [size]
    shape = tuple(check_integer("each length in size", length, LENGTHS) for length in lengths)
    torch = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(dtype, torch.dtype)
    element = _element_type(str(dtype).removeprefix("torch.") if is_torch else dtype)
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
        tensor = _copy(group, tensor, new_array(wanted, beside=None))
    return tensor, wanted


def _copy(group: ProcessGroup, tensor: Any, out: Any) -> Any:
    """A message to oneself crosses between any two libraries, and between host and device."""
    return group.sendrecv(tensor, group.rank, out, group.rank, tag=COPY_TAG)


def send_to_self(group: ProcessGroup, tensor: Any) -> None:
    """A lone stage can receive only after its send has returned, so a copy waits for it."""
    group.send(_copy(group, tensor, None), group.rank, async_op=True)


@signals.deferred
def report_if_unsendable(group: ProcessGroup, tensor: Any, dest: int) -> None:
    """If `tensor` is no array, raise here, and make the receive on `dest` fail with the reason."""
    try:
        if tensor is None:
            raise TypeError("tensor must be an array to send, not None")
        describe(scalars.as_array(tensor), "tensor")
    except (TypeError, ValueError) as error:
        if dest != group.rank:
            # No buffer has this dtype, and the receiver's MismatchError quotes it.
            notice = np.empty(0, [(f"nothing, because {error}", np.uint8)])
            group.send(notice, dest)  # to the end, since this rank may never call the group again
        raise error from None
