"""The class that users call. Importing it does not start MPI."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeVar, overload

if TYPE_CHECKING:
    from collections.abc import Sequence

    from mpi4py import MPI
    from numpy.typing import DTypeLike, NDArray

    from hpccoll.config import CollectiveConfig
    from hpccoll.group.explanation import Explanation
    from hpccoll.group.founding import Origin

Value = TypeVar("Value")
Output = TypeVar("Output")

# The lean entry matches these by identity. A status of 0 from it means that the call is done.
ALL_REDUCE, REDUCE, BROADCAST = "all_reduce", "reduce", "broadcast"


class ProcessGroup:
    """The ranks of an mpi4py intracommunicator, with collectives of their own.

    Making one is collective. It works on a duplicate of `comm`, so its messages never meet the
    program's. Without `config`, it reads HPCCOLL_CONFIG and the HPCCOLL_<FIELD> variables.

    Attributes:
        rank, size: This rank's number in the group, and how many there are.
        local_rank, local_size: The same, among the group's ranks on this node.
        node, num_nodes: This node's number, and how many the group spans.
        config: The settings that all ranks share.
        comm: A communicator of the same ranks, for the program's own MPI calls.
    """

    def __init__(self, comm: MPI.Intracomm, config: CollectiveConfig | None = None) -> None:
        from hpccoll.group.founding import Origin

        self._set_up(comm, config, Origin())

    @classmethod
    def _create(cls, comm: MPI.Intracomm, config: CollectiveConfig | None, origin: Origin) -> Self:
        group = cls.__new__(cls)
        group._set_up(comm, config, origin)
        return group

    def _set_up(self, comm: MPI.Intracomm, config: CollectiveConfig | None, origin: Origin) -> None:
        from hpccoll.group.membership import Membership

        self._membership = membership = Membership(comm, config, origin)
        self._enter = membership.endpoint.shortcuts.enter
        self._complete = membership.dispatcher.complete
        weakref.finalize(self, membership.abandon).atexit = False

        topology = membership.topology
        self.comm = comm
        self.config = membership.config
        self.rank: int = comm.rank
        self.size: int = comm.size
        self.local_rank = topology.local.ranks.index(self.rank)
        self.local_size = len(topology.local.ranks)
        self.node = topology.node_of[self.rank]
        self.num_nodes = topology.num_nodes

    @overload
    def all_reduce(
        self, x: Value, op: str | MPI.Op = ..., *, out: None = ..., algorithm: str | None = ...
    ) -> Value: ...
    @overload
    def all_reduce(
        self, x: Any, op: str | MPI.Op = ..., *, out: Output, algorithm: str | None = ...
    ) -> Output: ...
    def all_reduce(
        self, x: Any, op: str | MPI.Op = "sum", *, out: Any = None, algorithm: str | None = None
    ) -> Any:
        """Combine every rank's `x` with `op`, and give all ranks the same bits.

        The result goes to `x`, or to `out` with `x` untouched, and is returned. A scalar gives a
        scalar of the same type.
        """
        if status := self._enter(ALL_REDUCE, x, out, op, None, algorithm):
            return self._complete(status, ALL_REDUCE, x, out, op, None, algorithm)
        return x if out is None else out

    def reduce(
        self,
        x: Any,
        op: str | MPI.Op = "sum",
        *,
        root: int = 0,
        out: Any = None,
        algorithm: str | None = None,
    ) -> Any:
        """Like `all_reduce` on `root`. Elsewhere it writes nothing and returns None."""
        result = x if out is None else out
        if status := self._enter(REDUCE, x, out, op, root, algorithm):
            result = self._complete(status, REDUCE, x, out, op, root, algorithm)
        return result if root == self.rank else None

    def broadcast(self, x: Value, *, root: int = 0, algorithm: str | None = None) -> Value:
        """Copy `root`'s `x` into every other rank's, and return it."""
        if status := self._enter(BROADCAST, x, None, None, root, algorithm):
            x = self._complete(status, BROADCAST, x, None, None, root, algorithm)
        return x

    def barrier(self) -> None:
        """Return once every rank has called it."""
        self._membership.meet("barrier")

    def empty(
        self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike
    ) -> NDArray[Any]:
        """Return an array that the node's other ranks can reach, so collectives need not copy it.

        Collective, but shapes may differ by rank. The array outlives `close()`.
        """
        return self._membership.empty(shape, dtype)

    def explain(self, name: str, x: Any = None, **kwargs: Any) -> Explanation:
        """Return what the collective called `name` would run on `x`, without communicating."""
        from hpccoll.group.explanation import explain

        return explain(self._membership, name, x, **kwargs)

    def split(self, color: int | None, key: int | None = None) -> Self | None:
        """Make a group of the ranks that give the same `color`, ordered by `key`, then by rank.

        Collective. A rank that gives None joins no group, and gets None.
        """
        child = self._membership.split(color, key)
        return None if child is None else self._create(*child)

    def close(self) -> None:
        """Release the group. Collective, and raises any mismatch that no call has reported."""
        self._membership.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_details: object) -> None:
        # The other ranks may not have this exception, and waiting for them would hide it.
        if kind is None:
            self.close()
        else:
            self._membership.abandon()

    def __repr__(self) -> str:
        return f"<ProcessGroup: rank {self.rank} of {self.size}, on {self.num_nodes} node(s)>"

    def __reduce__(self) -> Any:
        raise TypeError("a ProcessGroup belongs to its process, and cannot be pickled or copied")
