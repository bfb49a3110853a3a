"""The geometry of a halo: which cells go to which neighbour, and whether the ranks' blocks fit."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hpccoll.arrays.dtypes import DType
from hpccoll.errors import MismatchError
from hpccoll.group.mesh_layout import Shape, check_length, coordinates_of

Direction = tuple[int, ...]  # -1, 0 or 1 along each axis of the mesh
Box = list[tuple[int, int]]  # a start and a stop along each axis of the mesh
Setting = TypeVar("Setting")


class Halo(NamedTuple):
    width: tuple[int, ...]
    periodic: tuple[bool, ...]
    corners: bool

    def edge(self, shape: Sequence[int], direction: Direction) -> Box:
        """Return the owned cells that the neighbour in `direction` needs."""
        box = []
        for step, width, length in zip(direction, self.width, shape, strict=False):
            first, end = width, length - width
            box.append({-1: (first, first + width), 0: (first, end), 1: (end - width, end)}[step])
        return box

    def ghosts(self, shape: Sequence[int], direction: Direction) -> Box:
        """Return the cells that the neighbour in `direction` fills."""
        axes = zip(self.edge(shape, direction), direction, self.width, strict=True)
        return [(start + step * width, stop + step * width) for (start, stop), step, width in axes]

    def neighbours(self, mesh: Shape, rank: int) -> dict[int, list[Direction]]:
        """Return the directions in which each neighbour lies.

        The neighbour's own list has the opposite directions, in the reverse order.
        """
        steps = [
            (-1, 0, 1) if width and (wraps or size > 1) else (0,)
            for width, wraps, size in zip(self.width, self.periodic, mesh.values(), strict=True)
        ]
        found: dict[int, list[Direction]] = {}
        for direction in itertools.product(*steps):
            axes_crossed = np.count_nonzero(direction)
            if axes_crossed == 1 or (axes_crossed > 1 and self.corners):
                peer = self._rank_towards(mesh, rank, direction)
                if peer is not None:
                    found.setdefault(peer, []).append(direction)
        return found

    def _rank_towards(self, mesh: Shape, rank: int, direction: Direction) -> int | None:
        here = coordinates_of(mesh, rank)
        peer = 0
        for (axis, size), step, wraps in zip(mesh.items(), direction, self.periodic, strict=True):
            coordinate = here[axis] + step
            if not (wraps or 0 <= coordinate < size):
                return None
            peer = peer * size + coordinate % size
        return peer


class Field(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: DType
    on_device: bool


class Block(NamedTuple):
    """What one rank has asked for."""

    mesh: Shape
    halo: Halo
    fields: list[Field]
    is_copied_as_is: bool  # on the host, with no element to convert

    def shared_facts(self) -> dict[str, object]:
        return {
            "mesh": list(self.mesh.items()),
            **self.halo._asdict(),
            "number of fields": len(self.fields),
            "dtypes": [field.dtype for field in self.fields],
            "numbers of axes": [len(field.shape) for field in self.fields],
            "memory": "device" if self.fields[0].on_device else "host",
        }


def check_halo(mesh: Shape, width: object, periodic: object, corners: object) -> Halo:
    return Halo(
        _per_axis(mesh, "width", width, check_length),
        _per_axis(mesh, "periodic", periodic, _check_flag),
        _check_flag("corners", corners),
    )


def _per_axis(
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


def _check_flag(name: str, flag: object) -> bool:
    if not isinstance(flag, int | np.integer | np.bool) or flag not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {flag!r}")
    return bool(flag)


def check_block(block: Block) -> None:
    """Check what needs no other rank."""
    if not block.fields:
        raise ValueError("u is an empty list, but a halo needs at least one field")
    if len({field.on_device for field in block.fields}) > 1:
        raise TypeError("the fields must all be host arrays, or all be device arrays")
    for name, shape, *_ in block.fields:
        if len(shape) < len(block.mesh):
            raise ValueError(f"{name} has {len(shape)} axes, but the mesh has {len(block.mesh)}")
        for axis, length, width in zip(block.mesh, shape, block.halo.width, strict=False):
            if length < 2 * width:
                raise ValueError(
                    f"the halo is wider than {name}, which must include its ghosts: it has length "
                    f"{length} along {axis!r}, and a width of {width} takes {2 * width}"
                )


def check_fit(blocks: Sequence[Block]) -> None:
    """Check every rank's block against its neighbours'. All ranks reach the same verdict."""
    expected = blocks[0].shared_facts()
    for rank, block in enumerate(blocks):
        for subject, fact in block.shared_facts().items():
            if fact != expected[subject]:
                raise MismatchError(
                    f"ranks disagree about the halo's {subject}: "
                    f"rank 0 has {expected[subject]}, and rank {rank} has {fact}"
                )
    for rank, peer, axis in _faces(blocks[0].mesh, blocks[0].halo):
        for ours, theirs in zip(blocks[rank].fields, blocks[peer].fields, strict=True):
            _check_face(blocks[0], axis, (rank, ours), (peer, theirs))


def _faces(mesh: Shape, halo: Halo) -> Iterator[tuple[int, int, int]]:
    """Yield each rank with each neighbour across a face, and the axis between them."""
    ranks = np.arange(np.prod(list(mesh.values()))).reshape(list(mesh.values()))
    for axis in np.flatnonzero(halo.width).tolist():
        lines = np.moveaxis(ranks, axis, 0)
        lower, upper = lines, np.roll(lines, -1, axis=0)
        if not halo.periodic[axis]:
            lower, upper = lower[:-1], upper[:-1]
        for below, above in zip(lower.ravel().tolist(), upper.ravel().tolist(), strict=True):
            yield below, above, axis
            yield above, below, axis


def _check_face(
    block: Block, axis: int, ours: tuple[int, Field], theirs: tuple[int, Field]
) -> None:
    (rank, field), (peer, their_field) = ours, theirs
    axis_name, width = list(block.mesh)[axis], block.halo.width[axis]
    owned = their_field.shape[axis] - 2 * width
    if owned < width:
        raise ValueError(
            f"the halo is wider than a neighbour's block: rank {rank} needs a width of {width} "
            f"along {axis_name!r} from rank {peer}, whose {field.name} owns only {owned}"
        )
    lengths = enumerate(zip(field.shape, their_field.shape, strict=True))
    if any(one != other for index, (one, other) in lengths if index != axis):
        raise MismatchError(
            f"the faces of {field.name} do not fit along {axis_name!r}: rank {rank} has the shape "
            f"{field.shape}, and its neighbour, rank {peer}, has {their_field.shape}"
        )
