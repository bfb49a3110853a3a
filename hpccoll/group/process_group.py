"""The class that users call. Importing it does not start MPI."""

from __future__ import annotations

import weakref
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

from hpccoll.engine import signals
from hpccoll.group.elementwise_calls import ElementwiseCalls
from hpccoll.group.message_calls import MessageCalls
from hpccoll.group.plan import Plan
from hpccoll.group.row_calls import RowCalls

if TYPE_CHECKING:
    from collections.abc import Sequence

    from mpi4py import MPI
    from numpy.typing import DTypeLike, NDArray

    from hpccoll.config import CollectiveConfig
    from hpccoll.group.explanation import Explanation
    from hpccoll.group.founding import Origin


class ProcessGroup(ElementwiseCalls, RowCalls, MessageCalls):
    """The ranks of an mpi4py intracommunicator, with collectives of their own.

    Making one is collective. It works on a duplicate of `comm`, so its messages never meet the
    program's. Without `config`, it reads HPCCOLL_CONFIG and the HPCCOLL_<FIELD> variables.

    Collectives run the named `algorithm` if given one. With `async_op=True` they return a `Work`.

    Attributes:
        rank, size: This rank's number in the group, and how many there are.
        local_rank, local_size: The same, among the group's ranks on this node.
        node, num_nodes: This node's number, and how many the group spans.
        config: The settings that all ranks share.
        comm: A communicator of the same ranks, for the program's own MPI calls.
    """

    @signals.deferred
    def __init__(self, comm: MPI.Intracomm, config: CollectiveConfig | None = None) -> None:
        from hpccoll.group.founding import Origin

        self._set_up(comm, config, Origin())

    @classmethod
    def _create(cls, comm: MPI.Intracomm, config: CollectiveConfig | None, origin: Origin) -> Self:
        group = cls.__new__(cls)
        group._set_up(comm, config, origin)
        return group

    @signals.deferred
    def _set_up(self, comm: MPI.Intracomm, config: CollectiveConfig | None, origin: Origin) -> None:
        from hpccoll.group.membership import Membership

        membership = Membership(comm, config, origin)
        self._bind(membership)
        weakref.finalize(self, signals.finalize, membership.endpoint.abandon).atexit = False

        topology = membership.topology
        self.comm = comm
        self.config = membership.config
        self.size: int = comm.size
        self.local_rank = topology.local.ranks.index(self.rank)
        self.local_size = len(topology.local.ranks)
        self.node = topology.node_of[self.rank]
        self.num_nodes = topology.num_nodes

    def barrier(self, *, algorithm: str | None = None, async_op: bool = False) -> Any:
        """Return once every rank has called it."""
        if algorithm is None and not async_op:
            return self._repeats.barrier()
        return self._submit(self._recipes.barrier, algorithm=algorithm, async_op=async_op)

    def broadcast_object(self, obj: Any, *, root: int = 0) -> Any:
        """Return `root`'s `obj`, which may be anything that pickles."""
        return self._membership.broadcast_object(obj, root)

    def gather_object(self, obj: Any, *, root: int = 0) -> list[Any] | None:
        """Return every rank's `obj` on `root`, and None elsewhere."""
        return self._membership.gather_objects("gather", obj, root)

    def all_gather_object(self, obj: Any) -> list[Any]:
        """Return every rank's `obj`."""
        return self._membership.gather_objects("all_gather", obj, None) or []

    @signals.deferred
    def plan(self, name: str, /, *args: Any, **kwargs: Any) -> Plan:
        """Prepare the collective called `name` on fixed buffers, to be run often. Collective."""
        return Plan(self, self._membership.dispatcher, self._membership.plan(name, *args, **kwargs))

    def empty(
        self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike
    ) -> NDArray[Any]:
        """Return an array that the node's other ranks can reach, so collectives need not copy it.

        Collective, but shapes may differ by rank. The array outlives `close()`.
        """
        return self._membership.empty(shape, dtype)

    @signals.deferred
    def explain(self, name: str, x: Any = None, **kwargs: Any) -> Explanation:
        """Return what the collective called `name` would run on `x`, without communicating."""
        from hpccoll.group.explanation import explain

        return explain(self._membership, name, x, **kwargs)

    @signals.deferred
    def split(self, color: int | None, key: int | None = None) -> Self | None:
        """Make a group of the ranks that give the same `color`, ordered by `key`, then by rank.

        Collective. A rank that gives None joins no group, and gets None.
        """
        child = self._membership.split(color, key)
        return None if child is None else self._create(*child)

    def close(self) -> None:
        """Release the group. Collective, and raises any mismatch that no call has reported."""
        self._membership.close(self.comm)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object = None, *_: object) -> None:
        # The other ranks may not have this exception, and waiting for them would hide it.
        if kind is None:
            self.close()
        else:
            self._membership.endpoint.abandon(exception=repr(error or kind))

    @cached_property
    @signals.deferred
    def _numba_type_(self) -> object:
        """Numba asks for it when the group is passed to compiled code."""
        from hpccoll.group.jit import doorways, methods

        self._jit_door = doorways.GroupDoor(self._membership)
        self._jit_doorway, self._jit_result = self._jit_door.address, None
        return methods.GROUP

    def __repr__(self) -> str:
        return f"<ProcessGroup: rank {self.rank} of {self.size}, on {self.num_nodes} node(s)>"

    def __reduce__(self) -> Any:
        raise TypeError("a ProcessGroup belongs to its process, and cannot be pickled or copied")
