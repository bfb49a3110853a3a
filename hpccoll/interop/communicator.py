"""The methods that are taken over. This is a hot path: each is one call of a lean builtin."""
# ruff: noqa: N802

from typing import Any

from mpi4py import MPI

from hpccoll.engine.takeover_layout import Method
from hpccoll.interop.pickling import NO_RESULT
from hpccoll.interop.state import UNATTACHED, states_of

ALLREDUCE, REDUCE, BCAST = Method.Allreduce, Method.Reduce, Method.Bcast
ALLGATHER, ALLTOALL, BARRIER = Method.Allgather, Method.Alltoall, Method.Barrier


class Accelerated(MPI.Comm):
    # They are attached at the first call, since a handle from `Idup` may not be touched at once.
    _hpccoll, _hpccoll_allreduce = UNATTACHED

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> None:
        if self._hpccoll.enter(ALLREDUCE, sendbuf, recvbuf, op, None):
            _attached(self)._hpccoll.call(self, ALLREDUCE, sendbuf, recvbuf, op, None)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, root: int = 0) -> None:
        if self._hpccoll.enter(REDUCE, sendbuf, recvbuf, op, root):
            _attached(self)._hpccoll.call(self, REDUCE, sendbuf, recvbuf, op, root)

    def Bcast(self, buf: Any, root: int = 0) -> None:
        if self._hpccoll.enter(BCAST, buf, None, None, root):
            _attached(self)._hpccoll.call(self, BCAST, buf, None, None, root)

    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        if self._hpccoll.enter(ALLGATHER, sendbuf, recvbuf, None, None):
            _attached(self)._hpccoll.call(self, ALLGATHER, sendbuf, recvbuf, None, None)

    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        if self._hpccoll.enter(ALLTOALL, sendbuf, recvbuf, None, None):
            _attached(self)._hpccoll.call(self, ALLTOALL, sendbuf, recvbuf, None, None)

    def Barrier(self) -> None:
        if self._hpccoll.enter(BARRIER, None, None, None, None):
            _attached(self)._hpccoll.call(self, BARRIER, None, None, None, None)

    def barrier(self) -> None:
        """mpi4py makes the same call for both, so ranks may mix them."""
        Accelerated.Barrier(self)

    def allreduce(self, sendobj: Any, op: Any = MPI.SUM) -> Any:
        result = self._hpccoll_allreduce.exchange(ALLGATHER, sendobj, op, None)
        if result is not NO_RESULT:
            return result
        return _attached(self)._hpccoll_allreduce.allreduce(self, sendobj, op)

    def bcast(self, obj: Any, root: int = 0) -> Any:
        if (result := self._hpccoll.exchange(BCAST, obj, None, root)) is not NO_RESULT:
            return result
        return _attached(self)._hpccoll.bcast(self, obj, root)


def _attached(comm: Accelerated) -> Accelerated:
    if comm._hpccoll is UNATTACHED.others:
        comm._hpccoll, comm._hpccoll_allreduce = states_of(comm)
    return comm
