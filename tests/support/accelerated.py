"""Accelerated communicators that have been used enough to have a group."""

import hpccoll
from hpccoll.interop.mpi4py import setup
from hpccoll.interop.mpi4py.setup import REPAYING_USE


def has_group(comm, method=None):
    return not (comm._hpccoll_allreduce if method == "allreduce" else comm._hpccoll).reason


def warm_up(comm):
    """Use `comm` until its ranks have decided, and return it."""
    for _ in range(REPAYING_USE):
        comm.Barrier()
        if "not yet" not in comm._hpccoll.reason:
            break
    return comm


def warm_up_allreduce(comm):
    """The same for the pickling `allreduce`, which has a group of its own."""
    for _ in range(REPAYING_USE):
        comm.allreduce(0)
        if "not yet" not in comm._hpccoll_allreduce.reason:
            break
    return comm


def warm(comm):
    setup._use_needed = setup.FIRST_USE  # earlier tests have freed communicators too soon
    fast = warm_up_allreduce(warm_up(hpccoll.accelerate(comm)))
    assert has_group(fast) or comm.size == 1, fast._hpccoll.reason
    return fast


def calls_made(comm):
    """Return how many calls the engine has run for `comm`."""
    groups = (comm._hpccoll._group, comm._hpccoll_allreduce._group)
    return sum(group.endpoint.host.state.fingerprint.number for group in groups if group)
