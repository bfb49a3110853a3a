"""A group's ranks as a grid with named axes. Importing it does not start MPI."""

from __future__ import annotations

import hashlib
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hpccoll.errors import MismatchError
from hpccoll.group import mesh_layout
from hpccoll.group.process_group import ProcessGroup
from hpccoll.group.world import init

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from numpy.typing import NDArray

    from hpccoll.group.plan import Plan

DIGEST_BYTES = 7  # so that a digest and its negative both fit an int64
REFUSED = "a shape that was refused"

_default: Mesh | None = None
# The default mesh's "pp" group, at hand for transfers that cannot afford a look-up. Not public.
default_pp_group: ProcessGroup | None = None


class Mesh:
    """The ranks of `group` as a grid, such as `{"pp": 4, "dp": -1, "tp": 2}`.

    Making one is collective. The last axis varies fastest, as in NumPy. Sizes of -1 are worked
    out, as evenly as possible.
    """

    def __init__(self, group: ProcessGroup, shape: Mapping[str, int]) -> None:
        if not isinstance(group, ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup, not {type(group).__name__}")
        try:
            self._shape = mesh_layout.resolve_shape(shape, group.size)
        except (TypeError, ValueError):
            all_ranks_agree(group, REFUSED)  # or ranks with a good shape would wait for this one
            raise
        _require_agreement(group, f"the mesh {self._shape}")

        self._parent = group
        self._groups: dict[tuple[str, ...], ProcessGroup] = {}
        self._to_close = ExitStack()
        self._is_closed = False
        for axis in self._shape:
            self._add_group((axis,))

    @property
    def shape(self) -> dict[str, int]:
        """The size of each axis, in the mesh's order."""
        return dict(self._shape)

    @property
    def coords(self) -> dict[str, int]:
        """This rank's position along each axis."""
        return mesh_layout.coordinates_of(self._shape, self._parent.rank)

    def __getitem__(self, names: str | tuple[str, ...]) -> ProcessGroup:
        """Return the group of the ranks that differ from this one along the named axes only.

        Its ranks are in the mesh's order, whatever the order of the names. The first look-up of
        several axes is collective over the whole mesh.
        """
        self._check_open()
        axes = mesh_layout.select_axes(self._shape, names)
        if axes not in self._groups:
            # A split cannot tell that its colors come from different axes.
            _require_agreement(self._parent, f"the axes {axes} of the mesh {self._shape}")
            self._add_group(axes)
        return self._groups[axes]

    def rank_at(self, coords: Mapping[str, int] | Sequence[int]) -> int:
        """Return the rank, in the mesh's group, that is at `coords`."""
        return mesh_layout.rank_at(self._shape, coords)

    def neighbour(self, axis: str | int, step: int = 1, periodic: Any = False) -> int | None:
        """Return the rank that is `step` further along `axis`, or None beyond an edge."""
        return mesh_layout.neighbour(self._shape, self._parent.rank, axis, step, periodic)

    def owner(self, global_shape: Sequence[int], indices: Any) -> NDArray[np.int64]:
        """Return the rank whose block holds each row of an `(n, axes)` array of cell indices."""
        return mesh_layout.owners(self._shape, global_shape, indices)

    def local_slices(
        self, global_shape: Sequence[int], rank: int | None = None
    ) -> tuple[slice, ...]:
        """Return a rank's block of an array, as a slice for each axis. By default it is this one's.

        Axis i of the mesh divides axis i of the array, as `numpy.array_split` does. Further axes
        are whole.
        """
        rank = self._parent.rank if rank is None else rank
        rank = mesh_layout.check_below("rank", rank, self._parent.size)
        return mesh_layout.local_slices(self._shape, rank, global_shape)

    def halo(
        self,
        u: Any,
        width: int | Sequence[int] | Mapping[str, int] = 1,
        periodic: bool | Sequence[bool] | Mapping[str, bool] = False,
        corners: bool = True,
        accumulate: Any = None,
    ) -> Plan:
        """Return a plan that fills the ghost cells of `u`, or of a list of fields. Collective.

        `u` includes `width` ghosts at both ends of each axis that the mesh divides. Those beyond
        an edge that is not `periodic` are untouched, as are corners without `corners`. With an op
        as `accumulate`, the plan instead combines the ghosts into the cells that they stand for.
        """
        from hpccoll.group.halo import plan_halo

        self._check_open()
        return plan_halo(self._parent, self._shape, u, width, periodic, corners, accumulate)

    def _check_open(self) -> None:
        if self._is_closed:
            raise ValueError("the mesh is closed")

    def _add_group(self, axes: tuple[str, ...]) -> None:
        color = mesh_layout.group_number(self._shape, self._parent.rank, axes)
        group = self._parent.split(color)  # keeps the parent's order, which is the mesh's
        assert group is not None
        self._groups[axes] = self._to_close.enter_context(group)

    def close(self) -> None:
        """Close the groups that the mesh made, but not the one it was made from. Collective."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        global _default, default_pp_group
        if self is _default:
            _default = default_pp_group = None
        self._is_closed = True
        self._to_close.__exit__(*exception)  # a group that is told of an exception does not wait

    def __repr__(self) -> str:
        return f"<Mesh: {self._shape}, at {self.coords}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Mesh belongs to its process, and cannot be pickled or copied")


def init_model_parallel(*, tp: int = 1, pp: int = 1, ep: int = 1) -> Mesh:
    """Return the mesh `pp, dp, ep, tp` over the world, and make it the default. Collective.

    Ranks are in Megatron's order, and `dp` takes those that the other axes leave.
    """
    global _default, default_pp_group
    shape = mesh_layout.model_parallel_shape(tp=tp, pp=pp, ep=ep)
    mesh = Mesh(init(), shape)
    replica_group(mesh)  # the first look-up needs every rank, and later only one replica may ask
    _default, default_pp_group = mesh, mesh["pp"]
    return mesh


def default_mesh() -> Mesh | None:
    """Return the latest mesh of `init_model_parallel`, unless it is closed. Not public."""
    return _default


def replica_group(mesh: Mesh) -> ProcessGroup:
    """Return the ranks that hold one copy of the model, in a mesh of `init_model_parallel`."""
    # Where one axis holds them all, its group serves, which saves making another.
    long_axes = tuple(axis for axis in ("pp", "tp") if mesh.shape[axis] > 1)
    return mesh[long_axes or "pp"]


def _require_agreement(group: ProcessGroup, request: str) -> None:
    if not all_ranks_agree(group, request):
        raise MismatchError(f"rank {group.rank} asked for {request}, but another rank did not")


def all_ranks_agree(group: ProcessGroup, text: str) -> bool:
    """Return whether every rank gave the same `text`. Collective, and not public."""
    digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=DIGEST_BYTES).digest())
    highest, negated_lowest = group.all_reduce(np.array([digest, -digest], np.int64), "max")
    return bool(highest == -negated_lowest)
