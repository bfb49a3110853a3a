"""Gives each class of communicator a subclass whose common collectives are taken over.

Those methods are a hot path: each is one call of a builtin. Where one will never be taken over,
mpi4py's own is put in the instance's dictionary, so that it costs nothing.
"""
# ruff: noqa: N802

import contextlib
import ctypes
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

from mpi4py import MPI

from hpccoll.interop.mpi4py import report
from hpccoll.interop.mpi4py.calls import NO_RESULT
from hpccoll.interop.mpi4py.layout import Method, Pickling
from hpccoll.interop.mpi4py.state import NOT_OPEN, UNATTACHED, WARMING_UP, State, states_of
from hpccoll.native.mpi import world_ranks_of

ALLREDUCE, REDUCE, BCAST = Method.Allreduce, Method.Reduce, Method.Bcast
ALLGATHER, ALLTOALL, BARRIER = Method.Allgather, Method.Alltoall, Method.Barrier
SCAN, EXSCAN = Method.Scan, Method.Exscan
REDUCE_SCATTER, REDUCE_SCATTER_BLOCK = Method.Reduce_scatter, Method.Reduce_scatter_block
GATHER, GATHERV, SCATTER, SCATTERV = Method.Gather, Method.Gatherv, Method.Scatter, Method.Scatterv
ALLGATHERV, ALLTOALLV, ALLTOALLW = Method.Allgatherv, Method.Alltoallv, Method.Alltoallw
ALLREDUCE_OBJECTS, REDUCE_OBJECTS = Pickling.allreduce, Pickling.reduce
BCAST_OBJECTS, ALLGATHER_OBJECTS = Pickling.bcast, Pickling.allgather
GATHER_OBJECTS, SCATTER_OBJECTS = Pickling.gather, Pickling.scatter

Comm = TypeVar("Comm", bound=MPI.Comm)

# `Dup`, `Idup` and `Clone` keep the class by themselves. What `Spawn`, `Accept` and `Connect`
# return reaches other jobs, which may know nothing of hpccoll.
DERIVING = (
    "Create",
    "Create_cart",
    "Create_dist_graph",
    "Create_dist_graph_adjacent",
    "Create_graph",
    "Create_group",
    "Create_intercomm",
    "Merge",
    "Split",
    "Split_type",
    "Sub",
)
PREDEFINED = ("COMM_WORLD", "COMM_SELF", "COMM_NULL")


class Accelerated(MPI.Comm):
    # They are attached at the first call, since a handle from `Idup` may not be touched at once.
    _hpccoll, _hpccoll_allreduce = UNATTACHED

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> None:
        if self._hpccoll.enter(ALLREDUCE, self, sendbuf, recvbuf, op, None):
            _call(ALLREDUCE, self, sendbuf, recvbuf, op, None)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, root: int = 0) -> None:
        if self._hpccoll.enter(REDUCE, self, sendbuf, recvbuf, op, root):
            _call(REDUCE, self, sendbuf, recvbuf, op, root)

    def Bcast(self, buf: Any, root: int = 0) -> None:
        if self._hpccoll.enter(BCAST, self, buf, None, None, root):
            _call(BCAST, self, buf, None, None, root)

    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        if self._hpccoll.enter(ALLGATHER, self, sendbuf, recvbuf, None, None):
            _call(ALLGATHER, self, sendbuf, recvbuf, None, None)

    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        if self._hpccoll.enter(ALLTOALL, self, sendbuf, recvbuf, None, None):
            _call(ALLTOALL, self, sendbuf, recvbuf, None, None)

    def Reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> None:
        if self._hpccoll.enter(REDUCE_SCATTER_BLOCK, self, sendbuf, recvbuf, op, None):
            _call(REDUCE_SCATTER_BLOCK, self, sendbuf, recvbuf, op, None)

    def Reduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: MPI.Op = MPI.SUM
    ) -> None:
        if self._hpccoll.enter(REDUCE_SCATTER, self, sendbuf, recvbuf, op, recvcounts):
            _call(REDUCE_SCATTER, self, sendbuf, recvbuf, op, recvcounts)

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        if self._hpccoll.enter(GATHER, self, sendbuf, recvbuf, None, root):
            _call(GATHER, self, sendbuf, recvbuf, None, root)

    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        if self._hpccoll.enter(GATHERV, self, sendbuf, recvbuf, None, root):
            _call(GATHERV, self, sendbuf, recvbuf, None, root)

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        if self._hpccoll.enter(SCATTER, self, sendbuf, recvbuf, None, root):
            _call(SCATTER, self, sendbuf, recvbuf, None, root)

    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        if self._hpccoll.enter(SCATTERV, self, sendbuf, recvbuf, None, root):
            _call(SCATTERV, self, sendbuf, recvbuf, None, root)

    def Allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        if self._hpccoll.enter(ALLGATHERV, self, sendbuf, recvbuf, None, None):
            _call(ALLGATHERV, self, sendbuf, recvbuf, None, None)

    def Alltoallv(self, sendbuf: Any, recvbuf: Any) -> None:
        if self._hpccoll.enter(ALLTOALLV, self, sendbuf, recvbuf, None, None):
            _call(ALLTOALLV, self, sendbuf, recvbuf, None, None)

    def Alltoallw(self, sendbuf: Any, recvbuf: Any) -> None:
        if self._hpccoll.enter(ALLTOALLW, self, sendbuf, recvbuf, None, None):
            _call(ALLTOALLW, self, sendbuf, recvbuf, None, None)

    def Barrier(self) -> None:
        if self._hpccoll.enter(BARRIER, self, None, None, None, None):
            _call(BARRIER, self, None, None, None, None)

    def barrier(self) -> None:
        """mpi4py makes the same call for both, so ranks may mix them."""
        Accelerated.Barrier(self)

    def allreduce(self, sendobj: Any, op: Any = MPI.SUM) -> Any:
        result = self._hpccoll_allreduce.exchange(ALLREDUCE_OBJECTS, self, sendobj, op, None)
        if result is not NO_RESULT:
            return result
        return _on_objects(ALLREDUCE_OBJECTS, self, sendobj, op, None)

    def reduce(self, sendobj: Any, op: Any = MPI.SUM, root: int = 0) -> Any:
        result = self._hpccoll_allreduce.exchange(REDUCE_OBJECTS, self, sendobj, op, root)
        if result is not NO_RESULT:
            return result
        return _on_objects(REDUCE_OBJECTS, self, sendobj, op, root)

    def bcast(self, obj: Any, root: int = 0) -> Any:
        result = self._hpccoll.exchange(BCAST_OBJECTS, self, obj, None, root)
        if result is not NO_RESULT:
            return result
        return _on_objects(BCAST_OBJECTS, self, obj, None, root)

    def allgather(self, sendobj: Any) -> Any:
        result = self._hpccoll.exchange(ALLGATHER_OBJECTS, self, sendobj, None, None)
        if result is not NO_RESULT:
            return result
        return _on_objects(ALLGATHER_OBJECTS, self, sendobj, None, None)

    def gather(self, sendobj: Any, root: int = 0) -> Any:
        result = self._hpccoll.exchange(GATHER_OBJECTS, self, sendobj, None, root)
        if result is not NO_RESULT:
            return result
        return _on_objects(GATHER_OBJECTS, self, sendobj, None, root)

    def scatter(self, sendobj: Any, root: int = 0) -> Any:
        result = self._hpccoll.exchange(SCATTER_OBJECTS, self, sendobj, None, root)
        if result is not NO_RESULT:
            return result
        return _on_objects(SCATTER_OBJECTS, self, sendobj, None, root)


class WithScans(MPI.Intracomm, Accelerated):
    """Only an intracommunicator has them."""

    def Scan(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> None:
        if self._hpccoll.enter(SCAN, self, sendbuf, recvbuf, op, None):
            _call(SCAN, self, sendbuf, recvbuf, op, None)

    def Exscan(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> None:
        if self._hpccoll.enter(EXSCAN, self, sendbuf, recvbuf, op, None):
            _call(EXSCAN, self, sendbuf, recvbuf, op, None)


def _call(method: Method, comm: Accelerated, *arguments: Any) -> None:
    _state_for(comm, method).call(method, comm, *arguments)


def _on_objects(method: Pickling, comm: Accelerated, *arguments: Any) -> Any:
    return _state_for(comm, method).on_objects(method, comm, *arguments)


def _state_for(comm: Accelerated, method: Method | Pickling) -> State:
    if comm._hpccoll is UNATTACHED.others:
        comm._hpccoll, comm._hpccoll_allreduce = states_of(comm)
    is_apart = method is ALLREDUCE_OBJECTS or method is REDUCE_OBJECTS
    state = comm._hpccoll_allreduce if is_apart else comm._hpccoll
    if state.reason_for(method) not in ("", WARMING_UP, NOT_OPEN):
        for name in ("Barrier", "barrier") if method is BARRIER else (method.name,):
            _leave_to_mpi(comm, name)
    return state


def _leave_to_mpi(comm: Accelerated, name: str) -> None:
    is_overridden = getattr(type(comm), name) is not getattr(WithScans, name)
    if not is_overridden:
        vars(comm).setdefault(name, MethodType(getattr(MPI.Intracomm, name), comm))


def accelerated(comm: Comm) -> Comm:
    if not isinstance(comm, MPI.Comm):
        raise TypeError(f"comm must be an mpi4py communicator, not {type(comm).__name__}")
    if isinstance(comm, Accelerated):
        return comm
    original: Any = type(comm)
    subclass = _subclass_of(original)
    alias = _alias_of(comm, subclass)
    _copy_attributes(comm, alias)
    return cast(Comm, alias)


def _alias_of(comm: MPI.Comm, subclass: type) -> Any:
    # The constructor of a program's own subclass may take anything, so mpi4py's is called.
    construct = _mpi4py_base(subclass).__new__
    if MPI.Is_initialized() and not MPI.Is_finalized():
        return construct(subclass, comm)
    # Given a handle, the constructor would ask MPI what kind it is, which would end the job.
    alias = construct(subclass)
    ctypes.memmove(MPI._addressof(alias), MPI._addressof(comm), MPI._sizeof(MPI.Comm))
    return alias


def _copy_attributes(comm: MPI.Comm, alias: MPI.Comm) -> None:
    vars(alias).update(getattr(comm, "__dict__", {}))
    for kind in type(comm).__mro__:
        for slot in filter(inspect.ismemberdescriptor, vars(kind).values()):
            with contextlib.suppress(AttributeError):  # it may be empty
                slot.__set__(alias, slot.__get__(comm))


def _mpi4py_base(kind: Any) -> Any:
    is_mpi4pys = getattr(MPI, kind.__name__, None) is kind
    return kind if is_mpi4pys else _mpi4py_base(kind.__base__)


@functools.cache
def _subclass_of(original: Any) -> type:
    """`Accelerated` comes just before `MPI.Comm`, so a program's overrides reach it by `super`."""
    members: dict[str, Any] = {
        name: _deriving(getattr(original, name)) for name in DERIVING if hasattr(original, name)
    }
    members.update(__module__=original.__module__, __doc__=original.__doc__)
    if original.__reduce__ is MPI.Comm.__reduce__:
        members["__reduce__"] = _reduce
    ours: type = WithScans if issubclass(original, MPI.Intracomm) else Accelerated
    bases = (ours,) if issubclass(ours, original) else (original, ours)
    subclass = type(original.__name__, bases, members)
    if report.is_enabled:
        report.time_methods(subclass, _state_for)
    return subclass


def _deriving(method: Callable[..., MPI.Comm]) -> Callable[..., MPI.Comm]:
    @functools.wraps(method)
    def derive(parent: MPI.Comm, /, *args: Any, **kwargs: Any) -> MPI.Comm:
        child = method(parent, *args, **kwargs)
        is_bridge = method.__name__ == "Create_intercomm"
        if not child or (is_bridge and _may_reach_plain_ranks(cast(MPI.Intercomm, child))):
            return child
        return accelerated(child)

    return derive


def _may_reach_plain_ranks(bridge: MPI.Intercomm) -> bool:
    """A side of one rank may have started from `COMM_SELF`, which is seldom accelerated."""
    is_other_job = MPI.UNDEFINED in world_ranks_of(bridge)
    return is_other_job or 1 in (bridge.size, bridge.remote_size)


def _reduce(comm: MPI.Comm) -> Any:
    for name in PREDEFINED:
        predefined = getattr(MPI, name)
        if comm == predefined:
            return name if comm is predefined else (accelerated, (predefined,))
    return MPI.Comm.__reduce__(comm)
