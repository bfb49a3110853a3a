"""Which ranks must hold the same values, and checks that they do, from a few numbers each.

The checks allow for rounding, which may differ between processors. Each is one short all-reduce,
after which all ranks raise or none does, so the group stays usable.
"""

import contextlib
import functools
import math
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import libraries
from hpccoll.errors import MismatchError
from hpccoll.group.mesh import Mesh, default_mesh
from hpccoll.group.process_group import ProcessGroup
from hpccoll.group.world import init

# Relative to the norm. Each is about the square root of the dtype's precision.
CHECKSUM_TOLERANCES = {"float64": 1e-8, "float32": 3e-4, "float16": 3e-2, "bfloat16": 6e-2}
SMALLEST_NORM = 1e-18  # below which float32's squares underflow
WEIGHT_TOLERANCE = 0.05  # of the largest sample. Weights that were drawn apart differ by far more
SAMPLES_PER_WEIGHT = 8

_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_parts: dict[int, dict[str, int]] = {}  # these two are by the id of an array that is still alive
_pieces: dict[int, list["Piece"]] = {}


class Piece(NamedTuple):
    """What a shard has of one parameter."""

    owner: int  # the same on all ranks that share the parameter
    number: int
    span: slice  # of the shard
    size: int  # of the whole parameter
    parts: dict[str, int]


def tensor_group(mesh: Mesh) -> ProcessGroup:
    """The ranks that divide a layer, and see the same data."""
    return mesh["tp"]


def data_group(mesh: Mesh) -> ProcessGroup:
    """The ranks that hold the same dense weights, and see different data."""
    # The first look-up of several axes involves the whole mesh, so it is avoided where it can be.
    return mesh["dp", "ep"] if mesh.shape.get("ep", 1) > 1 else mesh["dp"]


def group_or_default(group: object, select: Callable[[Mesh], ProcessGroup]) -> ProcessGroup:
    """None stands for what `select` takes from the default mesh, or without one for the world."""
    if group is None:
        mesh = default_mesh()
        return init() if mesh is None else select(mesh)
    return check_group(group)


def check_group(group: object) -> ProcessGroup:
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup or None, not {type(group).__name__}")
    return group


@contextlib.contextmanager
def signed(group: ProcessGroup, purpose: str) -> Iterator[None]:
    """Make the collectives inside a mismatch unless all ranks give the same `purpose`.

    Without that, those of two layers or models of one size would pass for each other.
    """
    group._sign(zlib.crc32(purpose.encode()))
    try:
        yield
    except MismatchError as error:
        error.add_note(f"This rank was in {purpose}.")
        raise


def require_whole(group: ProcessGroup, array: Any) -> None:
    """Raise unless a layer's whole input, or its whole output's gradient, is alike on all ranks."""
    if group.size == 1:
        return
    summary = np.array([math.prod(array.shape), *_checksum_and_norm(array)])
    (least_size, least, _), (size, greatest, norm) = _extremes(group, summary).tolist()
    tolerance = CHECKSUM_TOLERANCES[libraries.dtype_name(array.dtype)]
    if least_size != size or greatest - least > tolerance * max(norm, SMALLEST_NORM):
        raise MismatchError(
            "a parallel layer's whole input, or the gradient of its whole output, differs between "
            "the ranks of its group; give them the same batch, the same loss, and the same seed "
            "for any dropout and other layers"
        )


def require_replicas(group: ProcessGroup, weights: dict[str, Any]) -> None:
    """Raise unless all ranks give the same names and weights. A weight may be None, for unknown."""
    if group.size == 1:
        return
    names = list(weights)
    summary = np.append(_samples_of(list(weights.values())), zlib.crc32(repr(names).encode()))
    extremes = _extremes(group, summary)
    if extremes[0, -1] != extremes[1, -1]:
        by_rank = group.all_gather_object(names)
        peer = next(rank for rank, theirs in enumerate(by_rank) if theirs != names)
        ours, theirs = next(
            pair for pair in zip(names, by_rank[peer], strict=True) if pair[0] != pair[1]
        )
        raise MismatchError(f"rank {group.rank} gave {ours}, where rank {peer} gave {theirs}")
    least, greatest = extremes[:, :-1].reshape(2, len(names), SAMPLES_PER_WEIGHT)
    scale = np.maximum(greatest, -least).max(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        differs = (greatest - least > WEIGHT_TOLERANCE * scale).any(axis=1)
    if differs.any():
        raise MismatchError(
            f"the weight behind {names[differs.argmax()]} differs between data-parallel replicas; "
            "seed them alike before making the model, or broadcast its weights"
        )


def register_layer(layer: Any) -> None:
    """`sync_gradients` is given only a NumPy or CuPy layer's gradient, and must find its weight."""
    _layers[id(layer.weight_grad)] = layer


def weight_behind(gradient: Any) -> Any:
    layer = _layers.get(id(gradient))
    return layer.weight if layer is not None and layer.weight_grad is gradient else None


def mark_part(array: Any, division: str, part: int | None) -> None:
    """Record which stage, say, `array` belongs to. Other parts' arrays are never copies of it."""
    if part is None:
        parts_of(array).pop(division, None)
    else:
        parts_of(array)[division] = part


def parts_of(array: Any) -> dict[str, int]:
    if id(array) not in _parts:
        _remember(_parts, array, {})
    return _parts[id(array)]


def mark_shard(array: Any, pieces: list[Piece]) -> None:
    _remember(_pieces, array, pieces)


def pieces_of(array: Any) -> list[Piece]:
    return _pieces.get(id(array), [])


def _remember(table: dict[int, Any], array: Any, value: Any) -> None:
    """Arrays compare by element, so cannot be the keys of a weak dictionary."""
    table[id(array)] = value
    weakref.finalize(array, table.pop, id(array), None).atexit = False


def _extremes(group: ProcessGroup, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the least and the greatest over the ranks. Values that are not finite take no part."""
    both = np.where(np.isfinite(values), [-values, values], -np.inf)
    negated_least, greatest = group.all_reduce(both, "max")
    return np.array([-negated_least, greatest])


def _checksum_and_norm(array: Any) -> list[float]:
    """Each element has a factor of its own, so that the checksum notices a change of order."""
    library = libraries.library_of(array)
    dtype = library.float64 if array.dtype == library.float64 else library.float32
    shape = math.prod(array.shape[:-1]), array.shape[-1]
    rows = libraries.cast(libraries.detached(array), dtype).reshape(shape)
    left, right = (libraries.cast(libraries.moved_like(_factors(n), rows), dtype) for n in shape)
    with np.errstate(all="ignore"):
        checksum = libraries.matmul(libraries.matmul(left, rows), right)
        return [float(checksum), float(library.linalg.norm(rows))]


@functools.lru_cache(maxsize=16)
def _factors(length: int) -> NDArray[np.float32]:
    """Return values that look random, and are the same with any version of NumPy."""
    return np.cos(np.arange(length, dtype=np.float64) ** 2).astype(np.float32)


def _samples_of(weights: list[Any]) -> NDArray[np.float64]:
    """Return a row for each weight, filled up with NaN. A GPU is waited for only once."""
    samples = np.full((len(weights), SAMPLES_PER_WEIGHT), np.nan)
    by_place: dict[tuple[str, str], dict[int, Any]] = {}
    for index, weight in enumerate(weights):
        if weight is not None and math.prod(weight.shape):
            last_row = libraries.detached(weight)[(*[-1] * (weight.ndim - 1), ...)].reshape(-1)
            place = libraries.kind_of(weight), libraries.device_of(weight)
            by_place.setdefault(place, {})[index] = last_row[:SAMPLES_PER_WEIGHT]
    for parts in by_place.values():
        arrays = list(parts.values())
        values = iter(libraries.library_of(arrays[0]).concatenate(arrays).real.tolist())
        for index, part in parts.items():
            samples[index, : len(part)] = [next(values) for _ in range(len(part))]
    return samples
