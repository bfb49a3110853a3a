"""Accelerated communicators that have been used enough to have a group."""

import hpccoll
from hpccoll.interop import admission


def has_group(comm):
    return not comm._hpccoll.reason


def warm_up(comm):
    """Use `comm` until its ranks have decided, and return it."""
    for _ in range(admission.REPAYING_USE):
        comm.Barrier()
        if "not yet" not in comm._hpccoll.reason:
            break
    return comm


def warm(comm):
    fast = warm_up(hpccoll.accelerate(comm))
    assert has_group(fast) or comm.size == 1, fast._hpccoll.reason
    return fast


def calls_made(comm):
    """Return how many calls the engine has run for `comm`."""
    return comm._hpccoll._group.endpoint.host.state.fingerprint.number
