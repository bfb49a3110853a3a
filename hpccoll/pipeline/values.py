"""Batches, activations and gradients: an array, or tuples of arrays and other things."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpccoll.arrays.libraries import copy_of, is_tensor


class Payload(NamedTuple):
    """What one stage hands to another."""

    value: Any
    constants: tuple[int, ...] = ()  # the positions among `members` that want no gradient


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic)


def has_rows(value: Any) -> bool:
    return is_array(value) and len(value.shape) > 0


def members(value: Any) -> list[Any]:
    """Everything in `value` that is not a tuple, depth first."""
    if isinstance(value, tuple):
        return [member for item in value for member in members(item)]
    return [value]


def rebuild(like: Any, replacements: Iterator[Any]) -> Any:
    """The inverse of `members`."""
    if not isinstance(like, tuple):
        return next(replacements)
    items = [rebuild(item, replacements) for item in like]
    make = getattr(like, "_make", tuple)  # a named tuple keeps its names
    return make(items)


def transform(function: Callable[[Any], Any], value: Any) -> Any:
    return rebuild(value, map(function, members(value)))


def private_copy(value: Any) -> Any:
    """Copy the arrays in what a stage has returned, since it may write to them in its next pass."""
    return transform(_copy_member, value)


def _copy_member(member: Any) -> Any:
    if is_tensor(member):
        is_dense = member.layout == sys.modules["torch"].strided
        return copy_of(member.detach()) if is_dense else member.detach().clone()
    if isinstance(member, np.ndarray):
        return copy_of(member)
    return copy.deepcopy(member) if is_array(member) else member


def count_rows(batch: Any, name: str) -> int:
    """Return a batch's length, or raise if it has none."""
    if batch is None:
        raise ValueError(f"{name} is None")
    for member in members(batch):
        if isinstance(member, list | dict):
            raise TypeError(f"{name} must be an array or a tuple, not a {type(member).__name__}")
    lengths = [int(member.shape[0]) for member in members(batch) if has_rows(member)]
    if not lengths:
        raise TypeError(f"{name} must be an array with at least one axis, or a tuple that has one")
    if len(set(lengths)) > 1:
        raise ValueError(f"the arrays in {name} have different numbers of rows: {lengths}")
    if lengths[0] == 0:
        raise ValueError(f"{name} has no rows")
    return lengths[0]


def take_rows(batch: Any, rows: range) -> Any:
    return transform(
        lambda member: member[rows.start : rows.stop] if has_rows(member) else member, batch
    )


def join_rows(outputs: Sequence[Any]) -> Any:
    """Join the microbatches' outputs, member by member."""
    by_microbatch = [members(output) for output in outputs]
    if len({len(each) for each in by_microbatch}) > 1:
        raise ValueError("the last stage returned tuples of different lengths, so cannot be joined")
    return rebuild(outputs[0], map(_join_member, zip(*by_microbatch, strict=True)))


def _join_member(parts: Sequence[Any]) -> Any:
    if all(part is None for part in parts):
        return None
    if not all(has_rows(part) for part in parts):
        return list(parts)
    if len({tuple(part.shape[1:]) for part in parts}) > 1:
        shapes = [tuple(part.shape) for part in parts]
        raise ValueError(f"the last stage's outputs cannot be joined along axis 0: {shapes}")
    if is_tensor(parts[0]):
        return sys.modules["torch"].cat(parts)
    if any(isinstance(part, np.ma.MaskedArray) for part in parts):
        return np.ma.concatenate(parts)  # type: ignore[no-untyped-call, unused-ignore]
    return np.concatenate(parts)  # which hands CuPy's arrays to CuPy
