"""What stands behind an accelerated handle. It is cached there, as an MPI attribute.

Until a communicator is set up, NumPy is not imported: a program may yet set OMP_NUM_THREADS.
"""

from __future__ import annotations

import itertools
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from mpi4py import MPI

from hpccoll.interop.mpi4py import calls, messages, setup
from hpccoll.interop.mpi4py.calls import (
    NO_RESULT,
    ON_BUFFERS,
    ON_OBJECTS,
    REDUCES_BY_TREE,
    SCATTERS,
)
from hpccoll.interop.mpi4py.layout import Method, Pickling
from hpccoll.native import signals
from hpccoll.native.layout import Status

if TYPE_CHECKING:
    from hpccoll.group.state import GroupState
    from hpccoll.interop.mpi4py.buffers import Buffers
    from hpccoll.interop.mpi4py.objects import Objects

DONE, DECLINED = Status.DONE.value, Status.DECLINED.value
IN_PLACE, SCATTER_OBJECTS = MPI.IN_PLACE, Pickling.scatter

WARMING_UP = "not yet used enough to repay the set-up"
ONE_RANK = "the communicator has one rank"
INTERCOMMUNICATOR = "an intercommunicator"
NOT_OPEN = "the communicator is null or freed, or MPI is not running"
SEVERAL_NODES = "the ranks are not all on one node's shared memory"
OTHER_ORDER = "mpi4py.rc.fast_reduce is off"


def _decline(*_arguments: object) -> int:
    return DECLINED


def _decline_objects(*_arguments: object) -> object:
    return NO_RESULT


class State:
    """`enter` and `exchange` make a whole call or decline it. `call` and `on_objects` do the rest.

    Once there is a group, the first two enter compiled code. Until then they only count calls.

    Attributes:
        reason: Why all calls go to MPI just now, or "" if there is a group.
    """

    def __init__(self, reason: str, rank: int = 0, size: int = 0) -> None:
        self.reason = reason
        self.enter: Callable[..., int] = _decline
        self.exchange: Callable[..., Any] = _decline_objects
        if reason is WARMING_UP:
            self.enter, self.exchange = self._count, self._count_objects
        # mpi4py lets threads share a pickling call. Every rank must count them in the order made.
        self._turn = threading.RLock()
        self._rank, self._size = rank, size
        self._calls, self._nbytes, self._next_vote = 0, 0, setup.FIRST_VOTE
        self._has_device_buffers = self._is_one_node = False
        self._group: GroupState | None = None
        self._buffers: Buffers
        self._objects: Objects

    def reason_for(self, method: Method | Pickling) -> str:
        """Return why `method` goes to MPI whatever its arguments, or "" if it does not."""
        if self._group is None or self.reason:
            return self.reason
        if self._group.endpoint.is_closed:  # as MPI is about to be finalized
            return NOT_OPEN
        return "" if self._is_one_node or not method.needs_one_node else SEVERAL_NODES

    @property
    def has_passed_on(self) -> bool:
        """Whether the last reduction of objects went to mpi4py, though there is a group."""
        return self._group is not None and self._objects.has_passed_on

    def call(self, method: Method, comm: MPI.Comm, x: Any, out: Any, op: Any, root: Any) -> None:
        reason = self.reason_for(method)
        if reason is WARMING_UP:
            if self._count(method, comm, x, out, op, root):
                self._count_and_vote(method, comm, x, out, op, root)
        elif reason:
            ON_BUFFERS[method].call(comm, x, out, op, root)
        elif self._buffers.enter_with_arrays(method, comm, x, out, op, root):
            self._call(method, comm, x, out, op, root)

    @signals.deferred_to_end
    def _call(self, method: Method, comm: MPI.Comm, x: Any, out: Any, op: Any, root: Any) -> None:
        call = calls.examine(method, x, out, op, root, self._rank, self._size)
        if isinstance(call, str) or not self._buffers.is_valid(call):
            ON_BUFFERS[method].call(comm, x, out, op, root)
        else:
            self._buffers.run(call)

    def on_objects(self, method: Pickling, comm: MPI.Comm, obj: Any, op: Any, root: Any) -> Any:
        obj = self._listed(obj, root) if method is SCATTER_OBJECTS else obj
        result = NO_RESULT
        if self.reason is WARMING_UP:
            result = self._count_objects(method, comm, obj, op, root)
        if result is NO_RESULT and self.reason is WARMING_UP:
            result = self._count_objects_and_vote(method, comm, obj, op, root)
        if result is not NO_RESULT:
            return result
        if self.reason_for(method) or not self._is_valid(method, obj, root):
            return ON_OBJECTS[method].call(comm, obj, op, root)
        result = self.exchange(method, comm, obj, op, None if root is None else int(root))
        if result is NO_RESULT:
            self._buffers.finish(DECLINED)
        return result

    def release(self) -> None:
        group, self._group = self._group, None
        self.reason, self.enter, self.exchange = NOT_OPEN, _decline, _decline_objects
        if group is not None:
            del self._buffers, self._objects
            setup.release(group, setup.use_of(self._calls, self._nbytes))

    def _listed(self, items: Any, root: Any) -> Any:
        """The root of a `scatter` may give any iterable, or None."""
        if self.reason not in ("", WARMING_UP) or not self._is_root(root):
            return items
        return [None] * self._size if items is None else list(items)

    def _is_root(self, root: Any) -> bool:
        return calls.rank_of(root, self._size) == self._rank

    def _is_valid(self, method: Pickling, obj: Any, root: Any) -> bool:
        if method not in calls.ROOTED_ON_OBJECTS:
            return True
        rank = calls.rank_of(root, self._size)
        deals = method is SCATTER_OBJECTS and rank == self._rank
        return rank is not None and not (deals and len(obj) != self._size)

    def _count(
        self,
        method: Method,
        comm: MPI.Comm,
        x: Any,
        out: Any,
        op: Any,
        root: Any,
        may_vote: bool = False,
    ) -> int:
        """Pass a call on, unless a vote must follow it.

        Python runs no signal's handler between the count and the call, so none need be deferred.
        """
        function, operands_of = ON_BUFFERS[method]
        operands = operands_of((comm, x, out, op, root))
        if self._calls + 1 >= self._next_vote and not may_vote:
            return DECLINED
        self._calls += 1
        try:
            function(*operands)
        except Exception as error:
            self._calls -= _is_from_mpi4py(error)  # other ranks need not know of a refused call
            raise
        self._weigh(out if x is IN_PLACE or x is None or method in SCATTERS else x)
        return DONE

    def _weigh(self, spec: Any) -> None:
        owner = messages.owner_of(spec)
        if owner is not None:
            try:
                self._nbytes += memoryview(owner).nbytes
            except (BufferError, TypeError, ValueError):
                self._nbytes += getattr(owner, "nbytes", 0)
                self._has_device_buffers |= messages.is_on_device(owner)

    @signals.deferred_to_end
    def _count_and_vote(self, method: Method, comm: MPI.Comm, *arguments: Any) -> None:
        x, out, op, root = arguments
        self._count(method, comm, x, out, op, root, may_vote=True)
        self._vote(comm)

    def _count_objects(
        self, method: Pickling, comm: MPI.Comm, obj: Any, op: Any, root: Any, may_vote: bool = False
    ) -> Any:
        """The same for objects. It declines a `scatter` whose items are yet to be listed."""
        if method is SCATTER_OBJECTS and type(obj) is not list and self._is_root(root):
            return NO_RESULT
        function, operands_of = ON_OBJECTS[method]
        operands = operands_of((comm, obj, op, root))
        with self._turn:
            if self._calls + 1 >= self._next_vote and not may_vote:
                return NO_RESULT
            self._calls += 1
            try:
                return function(*operands)
            except Exception as error:
                self._calls -= not self._has_travelled(method, obj, root, error)
                raise

    def _has_travelled(self, method: Pickling, obj: Any, root: Any, error: Exception) -> bool:
        """Tell it of a call that has raised, which it may have done as it unpickled."""
        return self._is_valid(method, obj, root) and not _is_from_pickling(error)

    @signals.deferred_to_end
    def _count_objects_and_vote(self, method: Pickling, comm: MPI.Comm, *arguments: Any) -> Any:
        obj, op, root = arguments
        with self._turn:
            if self.reason is not WARMING_UP:  # another thread has voted meanwhile
                return NO_RESULT
            try:
                return self._count_objects(method, comm, obj, op, root, may_vote=True)
            finally:
                self._vote(comm)  # on all ranks, though only some may fail to unpickle

    def _vote(self, comm: MPI.Comm) -> None:
        if self._calls < self._next_vote or self.reason is not WARMING_UP:
            return
        outcome: GroupState | str | int = setup.NO_RESOURCES  # if this raises, there is no retry
        try:
            outcome = self._apply(MPI.Intracomm(comm))
        finally:
            self._adopt(outcome)

    def _apply(self, comm: MPI.Intracomm) -> GroupState | str | int:
        return setup.apply(comm, self._calls, self._nbytes, self._has_device_buffers)

    def _adopt(self, outcome: GroupState | str | int) -> None:
        """The reason is set last, since other threads go by it."""
        if isinstance(outcome, int):
            self._next_vote = outcome
        elif isinstance(outcome, str):
            self.enter, self.exchange, self.reason = _decline, _decline_objects, outcome
        else:
            from hpccoll.interop.mpi4py.buffers import Buffers
            from hpccoll.interop.mpi4py.objects import Objects

            self._buffers = buffers = Buffers(outcome)
            self._objects = Objects(buffers)
            self._group, self._is_one_node = outcome, buffers.is_one_node
            self.enter, self.exchange, self.reason = buffers.enter, self._entry_for_objects(), ""

    def _entry_for_objects(self) -> Callable[..., Any]:
        return self._objects.deliver


def _frames_in_mpi4py(error: Exception) -> list[str]:
    """Name the functions of the mpi4py call that raised `error`, outermost first."""
    _catcher, *callees = (frame for frame, _line in traceback.walk_tb(error.__traceback__))
    in_mpi4py = itertools.takewhile(lambda frame: frame.f_globals is vars(MPI), callees)
    return [frame.f_code.co_name for frame in in_mpi4py]


def _is_from_mpi4py(error: Exception) -> bool:
    """Otherwise a signal's handler has raised it, after the call."""
    return bool(_frames_in_mpi4py(error))


def _is_from_pickling(error: Exception) -> bool:
    """Go by the traceback, since pickling again could have effects, or succeed."""
    return any("pickle_dump" in name for name in _frames_in_mpi4py(error))


class AllreduceState(State):
    """mpi4py keeps `allreduce` and `reduce` apart, so a thread may call them beside other calls.

    So they have a count of their own here, and a group. That is set up on a private
    communicator, made in the first call, when mpi4py makes its own.
    """

    def __init__(self, reason: str, rank: int = 0, size: int = 0) -> None:
        is_other_order = reason is WARMING_UP and not REDUCES_BY_TREE
        super().__init__(OTHER_ORDER if is_other_order else reason, rank, size)
        self._next_vote = 1
        self._private: MPI.Intracomm | None = None

    def release(self) -> None:
        super().release()
        self._free_private()

    def _entry_for_objects(self) -> Callable[..., Any]:
        return self._objects.exchange

    def _has_travelled(self, method: Pickling, obj: Any, root: Any, error: Exception) -> bool:
        return self._is_valid(method, obj, root)

    def _apply(self, comm: MPI.Intracomm) -> GroupState | str | int:
        if self._private is None:
            outcome = setup.private_copy(comm)
            if isinstance(outcome, str):
                return outcome
            self._private = outcome
            return setup.FIRST_USE
        return super()._apply(self._private)

    def _adopt(self, outcome: GroupState | str | int) -> None:
        super()._adopt(outcome)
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
