"""The rank arithmetic of a mesh. A shape maps axis names to sizes, and its last axis is fastest."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.adapt import from_list
from hpccoll.arrays.buffer import split_evenly
from hpccoll.config.values import as_integer

FREE = -1  # a size that is to be worked out

Shape = Mapping[str, int]
Setting = TypeVar("Setting")


def resolve_shape(requested: object, ranks: int) -> dict[str, int]:
    """Check a user's shape, and work out its free sizes so that it holds exactly `ranks` ranks."""
    shape = _check_shape(requested)
    free_axes = [axis for axis, size in shape.items() if size == FREE]
    fixed_ranks = math.prod(size for size in shape.values() if size != FREE)
    if not free_axes and fixed_ranks != ranks:
        raise ValueError(f"the mesh {shape} holds {fixed_ranks} ranks, but the group has {ranks}")
    if ranks % fixed_ranks:
        raise ValueError(
            f"the mesh {shape} needs a multiple of {fixed_ranks} ranks, but the group has {ranks}"
        )
    free_sizes = even_factors(ranks // fixed_ranks, len(free_axes))
    return shape | dict(zip(free_axes, free_sizes, strict=True))


def even_factors(product: int, count: int) -> tuple[int, ...]:
    """Return `count` factors of `product`, largest first, and each as small as it can be."""
    if count <= 1:
        return (product,) * count
    for largest in range(1, product):
        if product % largest == 0 and largest**count >= product:
            rest = even_factors(product // largest, count - 1)
            if rest[0] <= largest:
                return (largest, *rest)
    return (product,) + (1,) * (count - 1)


def coordinates_of(shape: Shape, rank: int) -> dict[str, int]:
    coordinates = {}
    stride = math.prod(shape.values())
    for axis, size in shape.items():
        stride //= size
        coordinates[axis], rank = divmod(rank, stride)
    return coordinates


def rank_at(shape: Shape, coords: Any) -> int:
    if isinstance(coords, Mapping):
        if coords.keys() != shape.keys():
            raise ValueError(
                f"coords names the axes {list(coords)}, but the mesh has {list(shape)}"
            )
        coords = [coords[axis] for axis in shape]
    if isinstance(coords, str) or not hasattr(coords, "__len__"):
        raise TypeError(f"coords must be a dict or a sequence, not {type(coords).__name__}")
    if len(coords) != len(shape):
        raise ValueError(f"coords has {len(coords)} entries, but the mesh has {len(shape)} axes")
    rank = 0
    for (axis, size), coordinate in zip(shape.items(), coords, strict=True):
        rank = rank * size + check_below(f"the coordinate along {axis!r}", coordinate, size)
    return rank


def per_axis(
    mesh: Shape, name: str, given: Any, check: Callable[[str, Any], Setting]
) -> tuple[Setting, ...]:
    if isinstance(given, Mapping):
        if given.keys() != mesh.keys():
            raise ValueError(f"{name} names the axes {list(given)}, but the mesh has {list(mesh)}")
        given = [given[axis] for axis in mesh]
    elif isinstance(given, np.ndarray):
        given = given.tolist()
    if isinstance(given, str) or not isinstance(given, Sequence):
        return (check(name, given),) * len(mesh)
    if len(given) != len(mesh):
        raise ValueError(f"{name} has {len(given)} entries, but the mesh has {len(mesh)} axes")
    return tuple(check(name, entry) for entry in given)


def check_flag(name: str, flag: object) -> bool:
    if not isinstance(flag, int | np.integer | np.bool) or flag not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {flag!r}")
    return bool(flag)


def neighbour(shape: Shape, rank: int, axis: Any, step: Any, periodic: Any) -> int | None:
    if not isinstance(axis, str):
        axis = list(shape)[check_below("axis", axis, len(shape))]
    select_axes(shape, axis)
    coords = coordinates_of(shape, rank)
    coordinate = coords[axis] + as_integer("step", step)
    wraps = per_axis(shape, "periodic", periodic, check_flag)[list(shape).index(axis)]
    if not (wraps or 0 <= coordinate < shape[axis]):
        return None
    return rank_at(shape, coords | {axis: coordinate % shape[axis]})


def owners(shape: Shape, global_shape: Any, indices: Any) -> NDArray[np.int64]:
    """`indices` may have columns for the axes that the mesh does not divide, too."""
    lengths, cells = _check_global_shape(shape, global_shape), from_list(indices, "indices")
    if cells.size and cells.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {cells.dtype}")
    if cells.ndim == 1 and (len(shape) == 1 or not cells.size):
        cells = cells.reshape(-1, len(shape))
    if cells.ndim != 2 or not len(shape) <= cells.shape[1] <= len(lengths):
        raise ValueError(f"indices must have shape (n, {len(shape)}), not {cells.shape}")
    outside = ((cells < 0) | (cells >= lengths[: cells.shape[1]])).any(axis=1)
    if outside.any():
        raise ValueError(f"the cell {cells[outside][0].tolist()} is outside the shape {lengths}")
    ranks = np.zeros(len(cells), np.int64)
    for column, size, length in zip(cells.T, shape.values(), lengths, strict=False):
        ends = np.cumsum(split_evenly(length, size))
        ranks = ranks * size + ends.searchsorted(column, "right")
    return ranks


def _check_global_shape(shape: Shape, global_shape: Any) -> list[int]:
    try:
        lengths = list(global_shape)
    except TypeError:
        lengths = [global_shape]
    lengths = [check_length("each length of global_shape", length) for length in lengths]
    if len(lengths) < len(shape):
        raise ValueError(f"global_shape has {len(lengths)} axes, but the mesh has {len(shape)}")
    return lengths


def check_below(name: str, number: Any, limit: int) -> int:
    checked = check_length(name, number)
    if checked >= limit:
        raise ValueError(f"{name} must be from 0 to {limit - 1}, not {checked}")
    return checked


def local_slices(shape: Shape, rank: int, global_shape: Any) -> tuple[slice, ...]:
    """Return the block of `rank`, with each axis divided as `numpy.array_split` divides it."""
    lengths = _check_global_shape(shape, global_shape)
    slices = [slice(0, length) for length in lengths]
    for index, (axis, coordinate) in enumerate(coordinates_of(shape, rank).items()):
        shortest, longer_blocks = divmod(lengths[index], shape[axis])
        start = coordinate * shortest + min(coordinate, longer_blocks)
        slices[index] = slice(start, start + shortest + (coordinate < longer_blocks))
    return tuple(slices)


def check_length(name: str, length: Any) -> int:
    if isinstance(length, bool) or not hasattr(length, "__index__"):
        raise TypeError(f"{name} must be an integer, not {length!r}")
    checked = operator.index(length)
    if checked < 0:
        raise ValueError(f"{name} must not be negative, but is {checked}")
    return checked


def select_axes(shape: Shape, names: object) -> tuple[str, ...]:
    """Check one name or a tuple of them, and return them in the mesh's own order."""
    wanted = names if isinstance(names, tuple) else (names,)
    known = ", ".join(map(repr, shape))
    if not wanted:
        raise ValueError(f"name at least one of the mesh's axes: {known}")
    for name in wanted:
        _check_name(name)
        if name not in shape:
            raise ValueError(f"the mesh has no axis {name!r}; its axes are {known}")
        if wanted.count(name) > 1:
            raise ValueError(f"the axis {name!r} is named more than once")
    return tuple(axis for axis in shape if axis in wanted)


def group_number(shape: Shape, rank: int, axes: Sequence[str]) -> int:
    """Return a number that two ranks share just if they differ along none but `axes`."""
    number = 0
    for axis, coordinate in coordinates_of(shape, rank).items():
        if axis not in axes:
            number = number * shape[axis] + coordinate
    return number


def model_parallel_shape(*, tp: object, pp: object, ep: object) -> dict[str, int]:
    """Megatron's order. Only `dp` is free, so that a stray -1 cannot take ranks from it."""
    return {
        "pp": _check_size("pp", pp, may_be_free=False),
        "dp": FREE,
        "ep": _check_size("ep", ep, may_be_free=False),
        "tp": _check_size("tp", tp, may_be_free=False),
    }


def _check_shape(shape: object) -> dict[str, int]:
    if not isinstance(shape, Mapping):
        raise TypeError(f"shape must be a dict of axis names and sizes, not {type(shape).__name__}")
    if not shape:
        raise ValueError("shape must have at least one axis")
    return {
        _check_name(axis): _check_size(axis, size, may_be_free=True) for axis, size in shape.items()
    }


def _check_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"an axis name must be a string, not {name!r}")
    return str.__str__(name)  # a subclass's own repr would make equal shapes look different


def _check_size(axis: str, size: Any, *, may_be_free: bool) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"the size of axis {axis!r} must be an integer, not {size!r}")
    checked = operator.index(size)
    if checked > 0 or (may_be_free and checked == FREE):
        return checked
    allowed = f"positive or {FREE}" if may_be_free else "positive"
    raise ValueError(f"the size of axis {axis!r} must be {allowed}, not {checked}")
