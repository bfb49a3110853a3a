"""Batches, activations and gradients: nests of tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hpccoll.arrays.libraries import copy_of, is_tensor

Path = tuple[Any, ...]  # the indices, keys and field names that lead to a member of a nest


class Payload(NamedTuple):
    """What one stage hands to another."""

    value: Any
    constants: tuple[Path, ...] = ()  # the members that want no gradient


def is_array(value: object) -> bool:
    looks_like_one = hasattr(value, "shape") and hasattr(value, "dtype")
    return looks_like_one and not isinstance(value, np.generic) and not _is_record(value)


def has_rows(value: Any) -> bool:
    return is_array(value) and len(value.shape) > 0


def members(value: Any, path: Path = ()) -> dict[Path, Any]:
    """Return what a nest holds, depth first. Tuples aside, one without arrays stays whole."""
    entries = _entries(value)
    if entries is None:
        return {path: value}
    found: dict[Path, Any] = {}
    for key, entry in entries.items():
        found |= members(entry, (*path, key))
    return found if type(value) is tuple or any(map(is_array, found.values())) else {path: value}


def replaced(value: Any, replacements: Mapping[Path, Any]) -> Any:
    """Return a nest like `value` with other members. What does not change is not copied."""
    if not replacements:
        return value
    if () in replacements:
        return replacements[()]
    by_key: dict[Any, dict[Path, Any]] = {}
    for path, member in replacements.items():
        by_key.setdefault(path[0], {})[path[1:]] = member
    entries = _entries(value)
    assert entries is not None
    changed = {key: replaced(entries[key], inner) for key, inner in by_key.items()}
    return _rebuild(value, entries | changed)


def transform(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to a nest's arrays."""
    if is_array(value):
        return function(value)
    arrays = {path: member for path, member in members(value).items() if is_array(member)}
    return replaced(value, {path: function(array) for path, array in arrays.items()})


def _is_record(value: object) -> bool:
    return isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value))


def _entries(value: Any) -> dict[Any, Any] | None:
    """Return one level of a nest, or None if this is no nest."""
    if is_array(value):
        return None
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    return _attributes(value) if _is_record(value) else None


def _attributes(value: object) -> dict[str, Any]:
    """These include what `__post_init__` derived from the fields."""
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def _rebuild(like: Any, entries: dict[Any, Any]) -> Any:
    """Copies are preferred to constructors, which may check or convert what they are given."""
    if isinstance(like, tuple):
        is_struct = hasattr(like, "n_fields")  # such as the result of torch's `max`
        make: Any = getattr(like, "_make", type(like) if is_struct else tuple)
        return make(list(entries.values()))
    if isinstance(like, list | dict | UserDict):
        rebuilt = copy.copy(like)
        for key, entry in entries.items():
            rebuilt[key] = entry
        return rebuilt
    if isinstance(like, Mapping):
        return _other_mapping(type(like), entries)
    record = copy.copy(like)
    for name, entry in entries.items():
        object.__setattr__(record, name, entry)  # even if it is frozen
    return record


def _other_mapping(kind: Any, entries: dict[Any, Any]) -> Any:
    """A copy might share its storage with the original."""
    if kind is MappingProxyType:  # which does not pickle
        return entries
    try:
        return kind(entries)
    except TypeError:
        return entries


def private_copy(value: Any) -> Any:
    """Copy the arrays in what a stage has returned, since it may write to them in its next pass."""
    return transform(_copy_array, value)


def _copy_array(array: Any) -> Any:
    if is_tensor(array):
        is_dense = array.layout == sys.modules["torch"].strided
        return copy_of(array.detach()) if is_dense else array.detach().clone()
    return copy_of(array) if isinstance(array, np.ndarray) else copy.deepcopy(array)


def row_counts(batch: Any, name: str) -> list[int]:
    """Return how many rows a batch may have, likeliest first, or raise if it has none."""
    if batch is None:
        raise ValueError(f"{name} is None")
    lengths = {path: int(each.shape[0]) for path, each in members(batch).items() if has_rows(each)}
    if not lengths:
        raise TypeError(
            f"{name} must be or hold an array with at least one axis, "
            f"not a {type(batch).__name__} without one"
        )
    depth = min(map(len, lengths))
    outermost = [length for path, length in lengths.items() if len(path) == depth]
    if isinstance(batch, tuple) and depth == 1 and len(set(outermost)) > 1:
        raise ValueError(f"the arrays in {name} have different numbers of rows: {outermost}")
    # An axis of 1 beside longer ones is there to be broadcast.
    counts = sorted(dict.fromkeys(outermost), key=lambda length: length <= 1)
    if counts[0] == 0:
        raise ValueError(f"{name} has no rows")
    return counts


def split_rows(batch: Any, parts: Sequence[range], name: str) -> list[Any]:
    """Return the microbatches. Whatever does not have the batch's rows goes whole to each."""
    if len(parts) == 1:
        return [batch]
    rows = parts[-1].stop
    arrays = {}
    for path, member in members(batch).items():
        if has_rows(member) and member.shape[0] == rows:
            arrays[path] = member
        elif not is_array(member) and rows in _hidden_lengths(member, seen={}):
            raise TypeError(
                f"{name} has an array with the batch's rows inside a {type(member).__name__}, "
                "which cannot be split; use a tuple, a list, a mapping or a dataclass"
            )
    return [
        replaced(batch, {path: array[part.start : part.stop] for path, array in arrays.items()})
        for part in parts
    ]


def _hidden_lengths(thing: Any, seen: dict[int, Any]) -> Iterator[int]:
    """Look through an object's attributes. What can be called, such as a layer, is no data."""
    if id(thing) in seen or callable(thing) or isinstance(thing, ModuleType):
        return
    seen[id(thing)] = thing
    if is_array(thing):
        yield from thing.shape[:1]
        return
    for entry in (_entries(thing) or _attributes(thing)).values():
        yield from _hidden_lengths(entry, seen)


def join_rows(outputs: Sequence[Any]) -> Any:
    """Join the microbatches' outputs, member by member."""
    first, *others = by_microbatch = [members(output) for output in outputs]
    if any(other.keys() != first.keys() for other in others):
        raise ValueError("the last stage's outputs differ in their members, so cannot be joined")
    joined = {path: _join_member([each[path] for each in by_microbatch]) for path in first}
    return replaced(outputs[0], joined)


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
