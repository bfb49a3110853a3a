"""The calls that are timed, as users would write them. Each takes the root."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from mpi4py import MPI

from hpccoll import ProcessGroup
from hpccoll.arrays.dtypes import HALVES

FUSED_ARRAY_BYTES = 1024  # all_reduce_many gets the message as arrays of this size

Timed: TypeAlias = Callable[[int], object]


def _cut_up(collective: str, x: Any) -> list[Any]:
    step = FUSED_ARRAY_BYTES // x.dtype.itemsize
    starts = range(0, x.size, step) if collective == "all_reduce_many" else ()
    return [x[start : start + step] for start in starts]


def ours(
    group: ProcessGroup, collective: str, x: Any, out: Any, op: str, algorithm: str | None
) -> Timed:
    arrays = _cut_up(collective, x)
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    calls: dict[str, Timed] = {
        "all_reduce": lambda root: group.all_reduce(x, op, algorithm=algorithm),
        "reduce": lambda root: group.reduce(x, op, root=root, algorithm=algorithm),
        "broadcast": lambda root: group.broadcast(x, root=root, algorithm=algorithm),
        "scan": lambda root: group.scan(x, op, algorithm=algorithm),
        "all_gather": lambda root: group.all_gather(x, out=out, algorithm=algorithm),
        "gather": lambda root: group.gather(x, root=root, out=out, algorithm=algorithm),
        "scatter": lambda root: group.scatter(x, root=root, out=out, algorithm=algorithm),
        "reduce_scatter": lambda root: group.reduce_scatter(x, op, out=out, algorithm=algorithm),
        "all_to_all": lambda root: group.all_to_all(x, out=out, algorithm=algorithm),
        "all_reduce_many": lambda root: group.all_reduce_many(arrays, op, algorithm=algorithm),
        "barrier": lambda root: group.barrier(algorithm=algorithm),
        "sendrecv": lambda root: group.sendrecv(x, after, out, before),
    }
    return calls[collective]


def mpi(comm: MPI.Intracomm, collective: str, x: Any, out: Any, op_name: str) -> Timed:
    if x.dtype in HALVES:  # MPI can only move them
        x, out = x.view(np.uint16), out.view(np.uint16)
    op = getattr(MPI, op_name.upper(), MPI.OP_NULL)
    arrays = _cut_up(collective, x)
    in_place, rank = MPI.IN_PLACE, comm.rank
    after, before = (rank + 1) % comm.size, (rank - 1) % comm.size

    def one_by_one(_root: int) -> None:
        for array in arrays:
            comm.Allreduce(in_place, array, op)

    calls: dict[str, Timed] = {
        "all_reduce": lambda root: comm.Allreduce(in_place, x, op),
        "reduce": lambda root: comm.Reduce(in_place if root == rank else x, x, op, root),
        "broadcast": lambda root: comm.Bcast(x, root),
        "scan": lambda root: comm.Scan(in_place, x, op),
        "all_gather": lambda root: comm.Allgather(x, out),
        "gather": lambda root: comm.Gather(x, out, root),
        "scatter": lambda root: comm.Scatter(x, out, root),
        "reduce_scatter": lambda root: comm.Reduce_scatter_block(x, out, op),
        "all_to_all": lambda root: comm.Alltoall(x, out),
        "all_reduce_many": one_by_one,
        "barrier": lambda root: comm.Barrier(),
        "sendrecv": lambda root: comm.Sendrecv(x, after, recvbuf=out, source=before),
    }
    return calls[collective]
