"""What stands behind an accelerated handle. It is cached there, as an MPI attribute.

Until a communicator is set up, NumPy is not imported: a program may yet set OMP_NUM_THREADS.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from mpi4py import MPI

from hpccoll.interop.mpi4py import calls, setup, tally
from hpccoll.interop.mpi4py.layout import Method, Pickling
from hpccoll.interop.mpi4py.pickling import NO_RESULT, REDUCES_BY_TREE, can_pickle
from hpccoll.native import signals
from hpccoll.native.layout import Status

if TYPE_CHECKING:
    from hpccoll.group.state import GroupState
    from hpccoll.interop.mpi4py.buffers import Buffers
    from hpccoll.interop.mpi4py.objects import Objects

DECLINED = Status.DECLINED.value
SIGNALS_ARE_DEFERRED = True

WARMING_UP = "not yet used enough to repay the set-up"
ONE_RANK = "the communicator has one rank"
INTERCOMMUNICATOR = "an intercommunicator"
NOT_OPEN = "the communicator is null or freed, or MPI is not running"
SEVERAL_NODES = "the ranks are not all on one node's shared memory"
NOT_NUMBERS = "the op is the program's own, or the objects are no plain numbers"
OTHER_ORDER = "mpi4py.rc.fast_reduce is off"
ROOTED_ON_OBJECTS = (Pickling.reduce, Pickling.bcast, Pickling.gather, Pickling.scatter)


def in_mpi(comm: MPI.Comm, method: Method, x: Any, out: Any, op: Any, root: Any) -> None:
    arguments: tuple[Any, ...] = (x, out)
    if method is Method.Barrier:
        arguments = ()
    elif method is Method.Bcast:
        arguments = (x,)
    elif method is Method.Reduce_scatter:
        arguments = (x, out, root)  # its counts
    arguments += (op,) * (method in calls.REDUCING) + (root,) * (method in calls.ROOTED)
    owner = MPI.Intracomm if method in (Method.Scan, Method.Exscan) else MPI.Comm
    getattr(owner, method.name)(comm, *arguments)


def objects_in_mpi(comm: MPI.Comm, method: Pickling, obj: Any, op: Any, root: Any) -> Any:
    arguments = (op,) * (method <= Pickling.reduce) + (root,) * (method in ROOTED_ON_OBJECTS)
    return getattr(MPI.Comm, method.name)(comm, obj, *arguments)


def _decline(*_arguments: object) -> int:
    return DECLINED


def _decline_objects(*_arguments: object) -> object:
    return NO_RESULT


class State:
    """`enter` and `exchange` are the compiled entries. The methods take what those decline.

    Attributes:
        reason: Why all calls go to MPI just now, or "" if there is a group.
    """

    def __init__(self, reason: str, rank: int = 0, size: int = 0) -> None:
        self.reason = reason
        self.enter: Callable[..., int] = _decline
        self.exchange: Callable[..., Any] = _decline_objects
        # mpi4py lets threads share a pickling call. Every rank must count them in the order made.
        self._turn = threading.RLock()
        self._rank, self._size = rank, size
        self._use, self._use_needed = 0, setup.FIRST_USE
        self._has_device_buffers = self._is_one_node = False
        self._group: GroupState | None = None
        self._buffers: Buffers
        self._objects: Objects

    def call(self, comm: MPI.Comm, method: Method, x: Any, out: Any, op: Any, root: Any) -> None:
        reason = self.reason or SEVERAL_NODES * (method >= Method.Gather and not self._is_one_node)
        if reason and reason is not WARMING_UP:
            tally.count(method.name, reason)
            in_mpi(comm, method, x, out, op, root)
        else:
            self._call(comm, method, x, out, op, root)

    @signals.deferred_to_end
    def _call(self, comm: MPI.Comm, method: Method, x: Any, out: Any, op: Any, root: Any) -> None:
        reason, call = self._reason_now(), None
        if not reason or reason is WARMING_UP:
            examined = calls.examine(method, x, out, op, root, self._rank, self._size)
            reason, call = (examined, None) if isinstance(examined, str) else (reason, examined)
        if call is not None and not reason:
            if self._buffers.is_valid(call):
                tally.count(method.name)
                return self._buffers.run(call)
            reason = calls.INVALID
        if tally.is_enabled:
            tally.count(method.name, reason)
        in_mpi(comm, method, x, out, op, root)
        if call is not None and reason is WARMING_UP:
            self._has_device_buffers |= any(message.on_device for message in call.messages)
            self._note_use(comm, call.block_bytes)
        return None

    def on_objects(self, comm: MPI.Comm, method: Pickling, obj: Any, op: Any, root: Any) -> Any:
        reason = self._reason_for(method)
        if not reason or reason is WARMING_UP:
            return self._on_objects(comm, method, obj, op, root)
        tally.count(method.name, reason)
        return objects_in_mpi(comm, method, obj, op, root)

    def _reason_for(self, method: Pickling) -> str:
        needs_one_node = method > Pickling.bcast and not self._is_one_node
        return self._reason_now() or SEVERAL_NODES * needs_one_node

    @signals.deferred_to_end
    def _on_objects(self, comm: MPI.Comm, method: Pickling, obj: Any, op: Any, root: Any) -> Any:
        try:
            root = calls.check_root(root, self._size) if method in ROOTED_ON_OBJECTS else None
        except (TypeError, ValueError, OverflowError):
            tally.count(method.name, calls.INVALID)
            return objects_in_mpi(comm, method, obj, op, root)
        if method is Pickling.scatter and root == self._rank:
            obj = [None] * self._size if obj is None else list(obj)
            if len(obj) != self._size:
                tally.count(method.name, calls.INVALID)
                return objects_in_mpi(comm, method, obj, op, root)
        with self._turn if self.reason is WARMING_UP else contextlib.nullcontext():
            if self.reason is WARMING_UP:
                tally.count(method.name, WARMING_UP)
                return self._pass_on_and_count(comm, method, obj, op, root)
        if reason := self._reason_for(method):
            tally.count(method.name, reason)
            return objects_in_mpi(comm, method, obj, op, root)
        result = self._objects.exchange(method, comm, obj, op, root, SIGNALS_ARE_DEFERRED)
        if result is NO_RESULT:
            self._buffers.finish(DECLINED)
        has_passed_on = method <= Pickling.reduce and self._objects.has_passed_on
        tally.count(method.name, NOT_NUMBERS * has_passed_on)
        return result

    def release(self) -> None:
        group, self._group = self._group, None
        self.reason, self.enter, self.exchange = NOT_OPEN, _decline, _decline_objects
        if group is not None:
            del self._buffers, self._objects
            setup.release(group, self._use)

    def _reason_now(self) -> str:
        """Groups close as MPI is about to be finalized, but finalizers may still make calls."""
        if self._group is not None and self._group.endpoint.is_closed:
            return NOT_OPEN
        return self.reason

    def _pass_on_and_count(
        self, comm: MPI.Comm, method: Pickling, obj: Any, op: Any, root: int | None
    ) -> Any:
        try:
            result = objects_in_mpi(comm, method, obj, op, root)
        except Exception:
            sends = root == self._rank or method in (Pickling.allgather, Pickling.gather)
            if not sends or can_pickle(obj):  # it has travelled, but cannot be unpickled
                self._note_use(comm)
            raise
        self._note_use(comm)
        return result

    def _note_use(self, comm: MPI.Comm, nbytes: int = 0) -> None:
        """Count a call that all ranks make."""
        self._use += 1 + nbytes // setup.BYTES_PER_CALL
        if self._use < self._use_needed or self.reason is not WARMING_UP:
            return
        reason = setup.NO_RESOURCES  # if the set-up raises, it is not tried again
        try:
            outcome = setup.apply(MPI.Intracomm(comm), self._use, self._has_device_buffers)
            if isinstance(outcome, int):
                reason, self._use_needed = WARMING_UP, outcome
            elif isinstance(outcome, str):
                reason = outcome
            else:
                self._take_over(outcome)
                reason = ""
        finally:
            self.reason = reason  # only now, since other threads go by it

    def _take_over(self, group: GroupState) -> None:
        from hpccoll.interop.mpi4py.buffers import Buffers
        from hpccoll.interop.mpi4py.objects import Objects

        self._buffers = Buffers(group)
        self._objects = Objects(self._buffers)
        self._is_one_node = self._buffers.is_one_node
        self._group = group
        if tally.is_enabled:  # pickling calls are counted on the way that declined ones take
            self.enter = _counting(self._buffers.enter)
        else:
            self.enter, self.exchange = self._buffers.enter, self._objects.exchange


class AllreduceState(State):
    """mpi4py keeps `allreduce` and `reduce` apart, so a thread may call them beside other calls.

    So they have a count of their own here, and a group. That is set up on a private
    communicator, made in the first call, when mpi4py makes its own.
    """

    _private: MPI.Intracomm | None = None

    def _reason_for(self, method: Pickling) -> str:
        return self._reason_now() if REDUCES_BY_TREE else OTHER_ORDER

    def _pass_on_and_count(
        self, comm: MPI.Comm, method: Pickling, obj: Any, op: Any, root: int | None
    ) -> Any:
        try:
            return objects_in_mpi(comm, method, obj, op, root)
        finally:
            self._warm_up(comm)  # on all ranks, though only some may fail to unpickle

    def release(self) -> None:
        super().release()
        self._free_private()

    def _warm_up(self, comm: MPI.Comm) -> None:
        if self._private is None:
            outcome = setup.private_copy(MPI.Intracomm(comm))
            if isinstance(outcome, str):
                self.reason = outcome
                return
            self._private = outcome
        self._note_use(self._private)
        if self.reason is not WARMING_UP:
            self._free_private()

    def _free_private(self) -> None:
        if self._private is not None:
            self._private.free()


class States(NamedTuple):
    others: State
    allreduce: AllreduceState

    @classmethod
    def of(cls, reason: str, rank: int = 0, size: int = 0) -> States:
        return cls(State(reason, rank, size), AllreduceState(reason, rank, size))

    def release(self) -> None:
        for state in self:
            state.release()


def _counting(enter: Callable[..., int]) -> Callable[..., int]:
    def counting_enter(method: Method, *arguments: object) -> int:
        if (status := enter(method, *arguments)) != DECLINED:
            tally.count(method.name)
        return status

    return counting_enter


UNATTACHED = States.of(NOT_OPEN)
_keyval = MPI.KEYVAL_INVALID
_attaching = threading.RLock()


@signals.deferred_to_end
def states_of(comm: MPI.Comm) -> States:
    """Return the states that all aliases of `comm` share."""
    global _keyval
    if not comm or not MPI.Is_initialized() or MPI.Is_finalized():
        return UNATTACHED
    with _attaching:
        if _keyval == MPI.KEYVAL_INVALID:
            _keyval = MPI.Comm.Create_keyval(delete_fn=_release)
        states: States | None = comm.Get_attr(_keyval)  # type: ignore[assignment]
        if states is None:
            states = States.of(_first_reason(comm), comm.rank, comm.size)
            comm.Set_attr(_keyval, states)
    return states


def _release(_comm: MPI.Comm, _key: int, states: States) -> None:
    signals.finalize(states.release)  # MPI would turn a handler's exception into one of its own


def _first_reason(comm: MPI.Comm) -> str:
    if comm.is_inter:
        return INTERCOMMUNICATOR
    return ONE_RANK if comm.size == 1 else WARMING_UP
