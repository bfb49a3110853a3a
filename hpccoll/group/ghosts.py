"""Ghost rows on any mesh: who owns them, and who needs them.

Importing it does not start MPI. Owners are found through a directory: each id has a home rank, to
which its owner and those who need it all write. So no rank ever holds all the ids.
"""

from __future__ import annotations

from collections.abc import Set
from typing import TYPE_CHECKING, Any

import numpy as np

from hpccoll.arrays.adapt import from_list
from hpccoll.config.values import as_integer
from hpccoll.group.process_group import ProcessGroup

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import NDArray

    from hpccoll.group.plan import Plan

    Integers = NDArray[np.int64]

# Odd, and 2**64 over the golden ratio: ids with any stride spread evenly over the homes.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
HASH_SHIFT = np.uint64(32)
NOBODY = -1


class Ghosts:
    """Which rank owns the rows that each rank needs a copy of. Making one is collective.

    `owned` is the global ids of this rank's rows, or their number, and then the ranks' rows are
    numbered consecutively. `needed` is the ids of its ghost rows, which may repeat or be its own.

    Attributes:
        owners: The rank that owns each needed id.
    """

    def __init__(self, group: ProcessGroup, owned: Any, needed: Any) -> None:
        if not isinstance(group, ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup, not {type(group).__name__}")
        self._group = group
        owned, needed = on_all_ranks(group, "Ghosts", lambda: _check_ids(owned, needed))
        self._owned_count = owned if isinstance(owned, int) else len(owned)
        self._number = group._state.endpoint.host.state.fingerprint.number  # tells it from others
        counts, have_ids = group.all_gather(
            np.array([[self._owned_count, not isinstance(owned, int)]])
        ).T
        bounds = np.concatenate([[0], counts.cumsum()])
        if not have_ids.any():
            owners, rows, problem = _find_in_ranges(bounds, needed)
        else:
            if isinstance(owned, int):
                owned = np.arange(bounds[group.rank], bounds[group.rank + 1])
            owners, rows, problem = _find_in_directory(group, owned, needed)
        problems = group.all_gather_object(problem)
        if any(problems):
            raise ValueError(next(filter(None, problems)))

        self.owners: Integers = owners
        self.owners.flags.writeable = False
        order, counts = _by_rank(owners, group.size)
        self._ghost_rows = _per_rank(self._owned_count + order, counts)
        self._wanted_rows = _per_rank(
            *group.all_to_all(rows[order], send_counts=counts, return_counts=True)
        )

    def halo(self, x: Any, accumulate: Any = None) -> Plan:
        """Return a plan that fills the ghost rows of `x`, or of a list of arrays. Collective.

        The owned rows come first. With an op as `accumulate`, the plan instead combines the ghost
        rows into their owners' rows, in the order of the ranks and then of `needed`.
        """
        from hpccoll.group import cells
        from hpccoll.group.halo import describe_fields

        def check() -> cells.Fields:
            buffers, length = describe_fields(x, "x"), self._owned_count + len(self.owners)
            for name, buffer in buffers.items():
                if buffer.shape[:1] != (length,):
                    raise ValueError(
                        f"{name} has shape {buffer.shape}, but this rank has {length} rows: "
                        f"{self._owned_count} of its own, and {len(self.owners)} ghosts"
                    )
            return cells.check_fields(self._group, buffers, 1, accumulate)

        fields = on_all_ranks(self._group, "the halo", check)
        facts = {"Ghosts, by the call that made it": self._number}
        wanted, ghosts = (
            [self._wanted_rows] * len(fields.buffers),
            [self._ghost_rows] * len(fields.buffers),
        )
        return cells.plan_cells(self._group, fields, x, wanted, ghosts, facts)

    def __repr__(self) -> str:
        return (
            f"<Ghosts: {self._owned_count} rows of this rank's own, and {len(self.owners)} ghosts>"
        )

    def __reduce__(self) -> Any:
        raise TypeError("a Ghosts belongs to its process, and cannot be pickled or copied")


def on_all_ranks(group: ProcessGroup, subject: str, check: Callable[[], Any]) -> Any:
    """Return what `check` does. If it refuses on any rank, all raise, and stay in step."""
    try:
        checked = check()
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        group.all_gather_object(kind(f"{subject} was refused on rank {group.rank}: {error}"))
        raise
    for refusal in filter(None, group.all_gather_object(None)):
        raise refusal
    return checked


def _check_ids(owned: Any, needed: Any) -> tuple[int | Integers, Integers]:
    if isinstance(owned, Set):
        raise TypeError("owned gives the order of the rows, so it must be a sequence, not a set")
    if np.ndim(owned) > 0:
        return _as_ids("owned", owned), _as_ids("needed", needed)
    count = as_integer("owned", owned)
    if count < 0:
        raise ValueError(f"owned must not be negative, but is {count}")
    return count, _as_ids("needed", needed)


def _as_ids(name: str, ids: Any) -> Integers:
    if hasattr(ids, "cpu"):  # torch's, which may be on a GPU
        ids = ids.cpu()
    elif hasattr(ids, "__cuda_array_interface__") or type(ids).__module__.endswith("cupy"):
        ids = ids.get()
    array = from_list(ids, name)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(
            f"{name} must be a sequence of integers of up to 64 bits, not of {array.dtype}"
        )
    if array.ndim != 1:
        raise ValueError(f"{name} must have one axis, but has shape {array.shape}")
    if array.size and array.max() > np.iinfo(np.int64).max:
        raise ValueError(f"{name} has the id {array.max()}, which is beyond int64")
    return array.astype(np.int64, copy=False)


def _find_in_ranges(bounds: Integers, needed: Integers) -> tuple[Integers, Integers, str]:
    """Return the owner of each id and its row there, or what is wrong."""
    owners = bounds.searchsorted(needed, "right") - 1
    unowned = needed[(needed < 0) | (needed >= bounds[-1])]
    return owners, needed - bounds[owners], _nobody_owns(unowned)


def _find_in_directory(
    group: ProcessGroup, owned: Integers, needed: Integers
) -> tuple[Integers, Integers, str]:
    order, counts = _by_rank(_homes(owned, group.size), group.size)
    entries = np.column_stack([owned[order], order])
    entries, counts = group.all_to_all(entries, send_counts=counts, return_counts=True)
    order = entries[:, 0].argsort()
    ids, rows = entries[:, 0][order], entries[:, 1][order]
    owners = np.repeat(np.arange(group.size), counts)[order]
    problem = ""
    if (repeats := np.flatnonzero(ids[1:] == ids[:-1])).size:
        repeated = ids[repeats[0]]
        one, other, *_ = sorted(owners[ids == repeated])
        problem = f"id {repeated} has two owners: ranks {one} and {other}"
        if one == other:
            problem = f"id {repeated} has two owners: it is listed twice by rank {one}"

    order, counts = _by_rank(_homes(needed, group.size), group.size)
    asked, asked_counts = group.all_to_all(needed[order], send_counts=counts, return_counts=True)
    answers = np.full((len(asked), 2), NOBODY)
    if len(ids):
        places = ids.searchsorted(asked).clip(max=len(ids) - 1)
        is_known = ids[places] == asked
        answers[is_known] = np.column_stack([owners[places[is_known]], rows[places[is_known]]])
    found = np.empty((len(needed), 2), np.int64)
    found[order] = group.all_to_all(answers, send_counts=asked_counts, recv_counts=counts)
    return found[:, 0].copy(), found[:, 1], problem or _nobody_owns(needed[found[:, 0] == NOBODY])


def _nobody_owns(ids: Integers) -> str:
    return f"id {ids[0]} is needed, but no rank owns it" if ids.size else ""


def _homes(ids: Integers, size: int) -> Integers:
    hashes = (ids.astype(np.uint64) * HASH_MULTIPLIER) >> HASH_SHIFT
    return hashes.astype(np.int64) % size


def _by_rank(ranks: Integers, size: int) -> tuple[Integers, Integers]:
    """Return the order that sorts by rank and is otherwise kept, and each rank's count."""
    narrow = ranks.astype(np.min_scalar_type(size))  # which NumPy sorts in linear time
    return narrow.argsort(kind="stable"), np.bincount(ranks, minlength=size)


def _per_rank(rows: Integers, counts: Any) -> dict[int, Integers]:
    parts = np.split(rows, np.cumsum(counts)[:-1])
    return {rank: part for rank, part in enumerate(parts) if len(part)}
