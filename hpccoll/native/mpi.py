"""What mpi4py lacks: a wait like the compiled engine's, and ranks in the world. It has no NumPy."""

import os
import time
from collections.abc import Callable
from functools import cache

from mpi4py import MPI


def poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """Try `is_done` for up to `seconds`, giving the core to any rank that needs it meanwhile."""
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        os.sched_yield()
    return True


@cache
def endless_request() -> MPI.Grequest:
    """Compiled waits ask after it, which makes MPI progress."""
    return MPI.Grequest.Start()


def free_endless_request() -> None:
    if endless_request.cache_info().currsize and endless_request():
        endless_request().Complete()
        endless_request().Wait()


def world_ranks_of(comm: MPI.Comm) -> list[int]:
    """For an intercommunicator, those of its other side. Another job's are MPI.UNDEFINED."""
    group = comm.Get_remote_group() if isinstance(comm, MPI.Intercomm) else comm.Get_group()
    world = MPI.COMM_WORLD.Get_group()
    ranks = group.Translate_ranks(None, world)
    group.Free()
    world.Free()
    return ranks
