"""What stands behind an accelerated handle. It is cached there, as an MPI attribute."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from mpi4py import MPI

from hpccoll.engine.shortcuts import decline
from hpccoll.engine.takeover_layout import Method
from hpccoll.group.membership import Membership
from hpccoll.interop import admission, calls, tally
from hpccoll.interop.buffers import DECLINED, Buffers
from hpccoll.interop.objects import NOT_REDUCED, Objects

WARMING_UP = "not yet used enough to repay the set-up"
ONE_RANK = "the communicator has one rank"
INTERCOMMUNICATOR = "an intercommunicator"
NOT_OPEN = "the communicator is null or freed, or MPI is not running"
NOT_NUMBERS = "not plain numbers with a predefined op"

IN_MPI: dict[Method, Callable[[MPI.Comm, Any, Any, Any, Any], None]] = {
    Method.Allreduce: lambda comm, x, out, op, _: MPI.Comm.Allreduce(comm, x, out, op),
    Method.Reduce: MPI.Comm.Reduce,
    Method.Bcast: lambda comm, x, _out, _op, root: MPI.Comm.Bcast(comm, x, root),
    Method.Allgather: lambda comm, x, out, _op, _root: MPI.Comm.Allgather(comm, x, out),
    Method.Alltoall: lambda comm, x, out, _op, _root: MPI.Comm.Alltoall(comm, x, out),
    Method.Barrier: lambda comm, *_: MPI.Comm.Barrier(comm),
}


class State:
    """`enter` and `exchange` are the lean entries. The methods go on from their `status`.

    Attributes:
        reason: Why all calls go to MPI just now, or "" if there is a group.
    """

    def __init__(self, reason: str, rank: int = 0, size: int = 0) -> None:
        self.reason = reason
        self.enter: Callable[..., int] = decline
        self.exchange: Callable[..., int] = decline
        self.values: Sequence[Sequence[Any]] = ()
        self._rank, self._size = rank, size
        self._use, self._use_needed = 0, admission.FIRST_USE
        self._has_device_buffers = False
        self._group: Membership | None = None
        self._buffers: Buffers
        self._objects: Objects

    def call(
        self, comm: MPI.Comm, status: int, method: Method, x: Any, out: Any, op: Any, root: Any
    ) -> None:
        if status != DECLINED:
            return self._buffers.finish(status)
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
        IN_MPI[method](comm, x, out, op, root)
        if call is not None and reason is WARMING_UP:
            self._has_device_buffers |= any(message.on_device for message in call.messages)
            self._note_use(comm, call.block_bytes)
        return None

    def allreduce(self, comm: MPI.Comm, status: int, sendobj: Any, op: Any) -> Any:
        reason = self._reason_now() if status == DECLINED else ""
        if not reason:
            result = self._objects.allreduce(status, sendobj, op)
            if result is not NOT_REDUCED:
                tally.count("allreduce")
                return result
        tally.count("allreduce", reason or NOT_NUMBERS)
        result = MPI.Comm.allreduce(comm, sendobj, op)
        if reason is WARMING_UP:
            self._note_use(comm)
        return result

    def bcast(self, comm: MPI.Comm, status: int, obj: Any, root: Any) -> Any:
        reason = self._reason_now() if status == DECLINED else ""
        if not reason:
            try:
                root = calls.check_root(root, self._size)
            except (TypeError, ValueError):
                reason = calls.INVALID
        if tally.is_enabled:
            tally.count("bcast", reason)
        if not reason:
            return self._objects.bcast(status, obj, root)
        result = MPI.Comm.bcast(comm, obj, root)
        if reason is WARMING_UP:
            self._note_use(comm)
        return result

    def release(self) -> None:
        group, self._group = self._group, None
        self.reason, self.enter, self.exchange, self.values = NOT_OPEN, decline, decline, ()
        if group is not None:
            del self._buffers, self._objects
            admission.release(group, self._use)

    def _reason_now(self) -> str:
        """Groups close as MPI is about to be finalized, but finalizers may still make calls."""
        if self._group is not None and self._group.endpoint.is_closed:
            return NOT_OPEN
        return self.reason

    def _note_use(self, comm: MPI.Comm, nbytes: int = 0) -> None:
        """Count a call that has succeeded, and so is one that all ranks have made."""
        self._use += 1 + nbytes // admission.BYTES_PER_CALL
        if self._use < self._use_needed:
            return
        self.reason = admission.NO_RESOURCES  # if the set-up raises, it is not tried again
        outcome = admission.apply(MPI.Intracomm(comm), self._use, self._has_device_buffers)
        if isinstance(outcome, int):
            self.reason, self._use_needed = WARMING_UP, outcome
        elif isinstance(outcome, str):
            self.reason = outcome
        else:
            self._take_over(outcome)

    def _take_over(self, group: Membership) -> None:
        self._buffers = Buffers(group)
        self._objects = Objects(self._buffers)
        self._group, self.reason, self.values = group, "", self._objects.values
        self.enter, self.exchange = self._buffers.enter, self._objects.exchange
        if tally.is_enabled:
            self._count_lean_calls(self.enter, self.exchange)

    def _count_lean_calls(self, enter: Callable[..., int], exchange: Callable[..., int]) -> None:
        def counting_enter(method: Method, *arguments: object) -> int:
            if (status := enter(method, *arguments)) != DECLINED:
                tally.count(method.name)
            return status

        def counting_exchange(method: Method, *arguments: object) -> int:
            if (status := exchange(method, *arguments)) < 0:
                tally.count("bcast" if method is Method.Bcast else "allreduce")
            return status

        self.enter, self.exchange = counting_enter, counting_exchange


UNATTACHED = State(NOT_OPEN)
_keyval = MPI.KEYVAL_INVALID
_keyval_lock = threading.Lock()


def state_of(comm: MPI.Comm) -> State:
    """Return the state that all aliases of `comm` share."""
    global _keyval
    if not comm or not MPI.Is_initialized() or MPI.Is_finalized():
        return UNATTACHED
    with _keyval_lock:
        if _keyval == MPI.KEYVAL_INVALID:
            _keyval = MPI.Comm.Create_keyval(delete_fn=lambda _comm, _key, state: state.release())
    state: State | None = comm.Get_attr(_keyval)  # type: ignore[assignment]
    if state is None:
        reason = INTERCOMMUNICATOR if comm.is_inter else ONE_RANK if comm.size == 1 else WARMING_UP
        state = State(reason, comm.rank, comm.size)
        comm.Set_attr(_keyval, state)
    return state
