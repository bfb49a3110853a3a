"""Tells whether two ranks' cores share a cache just now, by timing a flag between them.

A virtual machine's host moves its cores about, and the best way to copy depends on where they are.
"""

import time

import numba

from hpccoll import ProcessGroup
from hpccoll.native.intrinsics import load_acquire, store_release
from hpccoll.native.layout import LINE_BYTES
from hpccoll.transport.shm.node import share

CROSSINGS = 200
NEAR_BELOW_SECONDS = 110e-9


@numba.njit
def rally(flag: int, rank: int, first: int) -> None:
    for count in range(first + rank, first + CROSSINGS, 2):
        while load_acquire(flag) != count:
            pass
        store_release(flag, count + 1)


class CoreDistance:
    def __init__(self, pair: ProcessGroup) -> None:
        self._comm = pair.comm
        memory = share(pair.comm, pair._state.topology.local, LINE_BYTES)
        if memory is None or pair.local_size != 2:
            raise RuntimeError("this needs two ranks that share memory")
        self._mapping = memory.mapping
        self._count = 0

    def crossing_seconds(self) -> float:
        for _ in range(2):  # the first rally only brings the ranks together
            start = time.perf_counter()
            rally(self._mapping.address, self._comm.rank, self._count)
            self._count += CROSSINGS
        return self._comm.bcast((time.perf_counter() - start) / CROSSINGS)

    def name(self) -> str:
        return "near" if self.crossing_seconds() < NEAR_BELOW_SECONDS else "far"
