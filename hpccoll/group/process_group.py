"""The class that users call. Importing it does not start MPI."""

from __future__ import annotations

import weakref
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeAlias

from hpccoll.arrays.buffer import NOTHING
from hpccoll.group.plan import Plan
from hpccoll.native import signals
from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.registry import fix_order

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from contextlib import AbstractContextManager

    from mpi4py import MPI
    from numpy.typing import DTypeLike, NDArray

    from hpccoll.bootstrap.setup import Origin
    from hpccoll.config import CollectiveConfig
    from hpccoll.group.explanation import Explanation
    from hpccoll.group.state import GroupState
    from hpccoll.runtime.post import Arguments

    Counts: TypeAlias = Sequence[SupportsIndex] | NDArray[Any]


class ProcessGroup:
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
        from hpccoll.bootstrap.setup import Origin

        self._set_up(comm, config, Origin())

    @classmethod
    def _create(cls, comm: MPI.Intracomm, config: CollectiveConfig | None, origin: Origin) -> Self:
        group = cls.__new__(cls)
        group._set_up(comm, config, origin)
        return group

    @signals.deferred
    def _set_up(self, comm: MPI.Intracomm, config: CollectiveConfig | None, origin: Origin) -> None:
        from hpccoll.group.state import GroupState
        from hpccoll.native import machine_code

        machine_code.load_together(*machine_code.FOR_A_GROUP)
        group_state = GroupState(comm, config, origin)
        self._bind(group_state)
        group_state.connect_gpus()
        weakref.finalize(self, signals.finalize, group_state.endpoint.abandon).atexit = False

        topology = group_state.topology
        self.comm = comm
        self.config = group_state.config
        self.size: int = comm.size
        self.local_rank = topology.local.ranks.index(self.rank)
        self.local_size = len(topology.local.ranks)
        self.node = topology.node_of[self.rank]
        self.num_nodes = topology.num_nodes

    def _bind(self, group_state: GroupState) -> None:
        """Keep what the hot paths use one look-up away."""
        self.rank: int = group_state.endpoint.comm.rank
        self._state = group_state
        self._post = group_state.dispatcher.post

    def all_reduce(
        self,
        x: Any,
        op: str | MPI.Op = "sum",
        *,
        out: Any = None,
        reproducible: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Combine every rank's `x` with `op`, and give all ranks the same bits.

        The result goes to `x`, or to `out` with `x` untouched, and is returned. A scalar gives a
        scalar. With `reproducible`, rounding depends only on the group's size.
        """
        choice = fix_order(algorithm) if reproducible else algorithm
        return self._post("all_reduce", x, out, op, None, choice, async_op)

    def reduce(
        self,
        x: Any,
        op: str | MPI.Op = "sum",
        *,
        root: int = 0,
        out: Any = None,
        reproducible: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Like `all_reduce` on `root`. Elsewhere it writes nothing and returns None."""
        choice = fix_order(algorithm) if reproducible else algorithm
        return self._post("reduce", x, out, op, root, choice, async_op)

    def broadcast(
        self, x: Any, *, root: int = 0, algorithm: str | None = None, async_op: bool = False
    ) -> Any:
        """Copy `root`'s `x` into every other rank's, and return it."""
        return self._post("broadcast", x, None, None, root, algorithm, async_op)

    def scan(
        self,
        x: Any,
        op: str | MPI.Op = "sum",
        *,
        exclusive: bool = False,
        out: Any = None,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Combine the `x` of ranks up to this one, or with `exclusive` of those before it.

        The result goes to `x` or `out`. An exclusive scan gives rank 0 the op's identity.
        """
        collective = "exclusive_scan" if exclusive else "scan"
        return self._post(collective, x, out, op, None, algorithm, async_op)

    def all_reduce_many(
        self,
        arrays: Iterable[Any],
        op: str | MPI.Op = "sum",
        *,
        reproducible: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """All-reduce each array in place, in few messages. Shapes and dtypes may differ."""
        choice = fix_order(algorithm) if reproducible else algorithm
        return self._post("all_reduce_many", arrays, None, op, None, choice, async_op)

    def exact_sum(self, x: Any) -> float:
        """Return the sum of all elements of every rank's real `x`, rounded once.

        It depends neither on the number of ranks, nor on how the elements are divided among them.
        """
        return self._state.exact_sum.run(x, x)

    def exact_dot(self, x: Any, y: Any) -> float:
        """Like `exact_sum` of `x * y`, with no product rounded. The two have the same shape."""
        return self._state.exact_dot.run(x, y)

    def all_gather(
        self,
        x: Any,
        *,
        counts: Counts | str | None = None,
        out: Any = None,
        return_counts: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Return every rank's rows, joined in rank order.

        Ranks with different numbers of rows give all of them as `counts`, or `counts="auto"`.
        """
        return self._post(
            "all_gather", x, out, None, None, algorithm, async_op, counts, None, return_counts
        )

    def gather(
        self,
        x: Any,
        *,
        root: int = 0,
        counts: Counts | str | None = None,
        out: Any = None,
        return_counts: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Like `all_gather` on `root`. Elsewhere it returns None."""
        return self._post(
            "gather", x, out, None, root, algorithm, async_op, counts, None, return_counts
        )

    def scatter(
        self,
        x: Any,
        *,
        root: int = 0,
        counts: Counts | None = None,
        out: Any = None,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Return this rank's rows of `root`'s `x`. The other ranks pass None."""
        return self._post("scatter", x, out, None, root, algorithm, async_op, counts, None, False)

    def reduce_scatter(
        self,
        x: Any,
        op: str | MPI.Op = "sum",
        *,
        counts: Counts | None = None,
        out: Any = None,
        reproducible: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Return this rank's rows of what `all_reduce` would give."""
        choice = fix_order(algorithm) if reproducible else algorithm
        return self._post("reduce_scatter", x, out, op, None, choice, async_op, counts, None, False)

    def all_to_all(
        self,
        x: Any,
        *,
        send_counts: Counts | None = None,
        recv_counts: Counts | None = None,
        split_axis: int = 0,
        concat_axis: int = 0,
        out: Any = None,
        return_counts: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send each rank its rows of `x`, and return the rows sent here, in rank order.

        Given axes, it cuts `x` along `split_axis`, and joins the pieces along `concat_axis`.
        """
        return self._post(
            "all_to_all",
            x,
            out,
            None,
            None,
            algorithm,
            async_op,
            send_counts,
            recv_counts,
            return_counts,
            split_axis,
            concat_axis,
        )

    def send(self, x: Any, dest: int | None, *, tag: int = 0, async_op: bool = False) -> Any:
        """Send `x` to `dest`, or do nothing if that is None. It may block until received."""
        return self._post("send", x, None, dest, None, tag, async_op)

    def recv(self, x: Any, source: int | None, *, tag: int = 0, async_op: bool = False) -> Any:
        """Receive into `x` and return it. With None, return a new array like the sender's."""
        return self._post("recv", None, x, None, source, tag, async_op)

    def sendrecv(
        self,
        x: Any,
        dest: int | None,
        out: Any,
        source: int | None,
        *,
        tag: int = 0,
        async_op: bool = False,
    ) -> Any:
        """Send `x` and receive into `out` at once, so that neither waits for the other."""
        return self._post("sendrecv", x, out, dest, source, tag, async_op)

    def barrier(self, *, algorithm: str | None = None, async_op: bool = False) -> Any:
        """Return once every rank has called it."""
        return self._post("barrier", NOTHING, None, None, None, algorithm, async_op)

    def broadcast_object(self, obj: Any, *, root: int = 0) -> Any:
        """Return `root`'s `obj`, which may be anything that pickles."""
        return self._state.broadcast_object(obj, root)

    def gather_object(self, obj: Any, *, root: int = 0) -> list[Any] | None:
        """Return every rank's `obj` on `root`, and None elsewhere."""
        return self._state.gather_objects("gather_object", obj, root)

    def all_gather_object(self, obj: Any) -> list[Any]:
        """Return every rank's `obj`."""
        return self._state.gather_objects("all_gather_object", obj, None) or []

    @signals.deferred
    def plan(self, name: str, /, *args: Any, **kwargs: Any) -> Plan:
        """Prepare the collective called `name` on fixed buffers, to be run often. Collective."""

        def arguments() -> Arguments:
            if "async_op" in kwargs:
                raise TypeError("a plan takes no argument 'async_op': use its start()")
            return _arguments_of(name, *args, **kwargs)

        return Plan(self, self._state.dispatcher, self._state.plan(arguments))

    def empty(
        self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike, device: str = "cpu"
    ) -> Any:
        """Return an array that the node's other ranks can reach, so collectives need not copy it.

        Collective, but shapes may differ by rank. The array outlives `close()`. With
        `device="cuda"` it is a CuPy array.
        """
        return self._state.empty(shape, dtype, device)

    @signals.deferred
    def explain(self, name: str, x: Any = None, **kwargs: Any) -> Explanation:
        """Return what the collective called `name` would run on `x`, without communicating."""
        from hpccoll.group.explanation import explain

        arrays = () if name == "barrier" else (x,)
        return explain(self._state, name, _arguments_of(name, *arrays, **kwargs))

    @signals.deferred
    def split(self, color: int | None, key: int | None = None) -> Self | None:
        """Make a group of the ranks that give the same `color`, ordered by `key`, then by rank.

        Collective. A rank that gives None joins no group, and gets None.
        """
        child = self._state.split(color, key)
        return None if child is None else self._create(*child)

    def close(self) -> None:
        """Release the group. Collective, and raises any mismatch that no call has reported."""
        self._state.close(self.comm)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object = None, *_: object) -> None:
        # The other ranks may not have this exception, and waiting for them would hide it.
        if kind is None:
            self.close()
        else:
            self._state.endpoint.abandon(exception=repr(error or kind))

    def _refusing_on_error(self) -> AbstractContextManager[None]:
        """Surround the checks of a call that is built on these. A refused one takes a number."""
        return self._state.endpoint.refusing_on_error()

    def _sign(self, *purpose: int) -> None:
        """Make the next collective a mismatch unless all ranks give the same `purpose`."""
        self._state.endpoint.sign(purpose)

    @cached_property
    @signals.deferred
    def _numba_type_(self) -> object:
        """Numba asks for it when the group is passed to compiled code."""
        from hpccoll.interop import numba

        self._jit_objects = numba.TABLE
        return numba.GROUP

    def __repr__(self) -> str:
        return f"<ProcessGroup: rank {self.rank} of {self.size}, on {self.num_nodes} node(s)>"

    def __reduce__(self) -> Any:
        raise TypeError("a ProcessGroup belongs to its process, and cannot be pickled or copied")


# Those that can be planned, as they are before a program has wrapped any.
_METHODS = {
    name: vars(ProcessGroup)[name]
    for name in (*COLLECTIVES, "barrier", "all_reduce_many")
    if name in vars(ProcessGroup)
}


def _arguments_of(name: str, /, *args: Any, **kwargs: Any) -> Arguments:
    """Return what the method called `name` would post."""
    from hpccoll.runtime.post import Arguments

    if not isinstance(name, str) or name not in _METHODS:
        raise ValueError(f"name must be one of {', '.join(_METHODS)}, not {name!r}")
    given: Arguments = _METHODS[name](SimpleNamespace(_post=Arguments), *args, **kwargs)
    return given
