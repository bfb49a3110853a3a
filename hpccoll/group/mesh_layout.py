"""The rank arithmetic of a mesh. A shape maps axis names to sizes, and its last axis is fastest."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

FREE = -1  # a size that is to be worked out

Shape = Mapping[str, int]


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


def local_slices(shape: Shape, rank: int, global_shape: Any) -> tuple[slice, ...]:
    """Return the block of `rank`, with each axis divided as `numpy.array_split` divides it."""
    try:
        lengths = list(global_shape)
    except TypeError:
        lengths = [global_shape]
    lengths = [check_length("each length of global_shape", length) for length in lengths]
    if len(lengths) < len(shape):
        raise ValueError(f"global_shape has {len(lengths)} axes, but the mesh has {len(shape)}")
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
