"""The methods that are taken over. This is a hot path: each is one call of a lean builtin."""
# ruff: noqa: N802

from typing import Any

from mpi4py import MPI

from hpccoll.engine.takeover_layout import Method
from hpccoll.interop.pickling import NO_RESULT
from hpccoll.interop.state import UNATTACHED, State, state_of

ALLREDUCE, REDUCE, BCAST = Method.Allreduce, Method.Reduce, Method.Bcast
ALLGATHER, ALLTOALL, BARRIER = Method.Allgather, Method.Alltoall, Method.Barrier


class Accelerated(MPI.Comm):
    # It is attached at the first call, since a handle from `Idup` may not be touched at once.
    _hpccoll = UNATTACHED

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> None:
        if status := self._hpccoll.enter(ALLREDUCE, sendbuf, recvbuf, op, None):
            _state(self).call(self, status, ALLREDUCE, sendbuf, recvbuf, op, None)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, root: int = 0) -> None:
        if status := self._hpccoll.enter(REDUCE, sendbuf, recvbuf, op, root):
            _state(self).call(self, status, REDUCE, sendbuf, recvbuf, op, root)

    def Bcast(self, buf: Any, root: int = 0) -> None:
        if status := self._hpccoll.enter(BCAST, buf, None, None, root):
            _state(self).call(self, status, BCAST, buf, None, None, root)

    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        if status := self._hpccoll.enter(ALLGATHER, sendbuf, recvbuf, None, None):
            _state(self).call(self, status, ALLGATHER, sendbuf, recvbuf, None, None)

    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        if status := self._hpccoll.enter(ALLTOALL, sendbuf, recvbuf, None, None):
            _state(self).call(self, status, ALLTOALL, sendbuf, recvbuf, None, None)

    def Barrier(self) -> None:
        if status := self._hpccoll.enter(BARRIER, None, None, None, None):
            _state(self).call(self, status, BARRIER, None, None, None, None)

    def barrier(self) -> None:
        """mpi4py makes the same call for both, so ranks may mix them."""
        Accelerated.Barrier(self)

    def allreduce(self, sendobj: Any, op: Any = MPI.SUM) -> Any:
        if (result := self._hpccoll.exchange(ALLGATHER, sendobj, op, None)) is not NO_RESULT:
            return result
        return _state(self).allreduce(self, sendobj, op)

    def bcast(self, obj: Any, root: int = 0) -> Any:
        if (result := self._hpccoll.exchange(BCAST, obj, None, root)) is not NO_RESULT:
            return result
        return _state(self).bcast(self, obj, root)


def _state(comm: Accelerated) -> State:
    if comm._hpccoll is UNATTACHED:
        comm._hpccoll = state_of(comm)
    return comm._hpccoll
