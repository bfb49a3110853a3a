"""Halo exchanges that break their group."""

import numpy as np
import pytest

import hpccoll
from hpccoll import CollectiveConfig, Mesh, MismatchError, ProcessGroup
from support.jobs import assert_finished, in_job


def two_plans(world, **settings):
    group = ProcessGroup(world.comm, CollectiveConfig(**settings))
    mesh = Mesh(group, {"x": 2})
    fields = [np.full((4, 5), float(world.rank)) for _ in range(2)]
    return group, fields, [mesh.halo(u, periodic=True) for u in fields]


@in_job(2, check=assert_finished)
def test_ranks_that_run_different_calls_or_none_get_errors_and_no_ghosts():
    world = hpccoll.init()
    for shared_memory in (True, False):
        _, fields, plans = two_plans(world, shared_memory=shared_memory)
        with pytest.raises(MismatchError, match="disagree about call"):
            plans[world.rank].run()
        assert np.all(np.equal(fields, world.rank))
        with pytest.raises(hpccoll.GroupBrokenError):
            plans[0].run()

    group, fields, plans = two_plans(world)
    group.broadcast(np.ones(1), root=world.rank)  # two roots, which only send
    with pytest.raises(MismatchError, match="disagree about call"):
        plans[0].run()
    assert np.all(np.equal(fields, world.rank))

    group, fields, plans = two_plans(world)
    with pytest.raises((MismatchError, hpccoll.GroupBrokenError), match="disagree"):
        plans[0].run() if world.rank == 0 else group.all_reduce(1.0)
    assert np.all(np.equal(fields, world.rank))

    _, _, plans = two_plans(world, timeout=3)
    if world.rank == 0:
        with pytest.raises(hpccoll.CollectiveTimeout) as raised:
            plans[0].run()
        assert raised.value.missing_ranks == [1]
    world.comm.Barrier()


@in_job(2, check=assert_finished)
def test_ranks_that_run_different_plans_of_ghosts_write_nothing():
    world = hpccoll.init()
    for shared_memory in (True, False):
        group = ProcessGroup(world.comm, CollectiveConfig(shared_memory=shared_memory))
        ghosts = hpccoll.Ghosts(group, 1, [1 - world.rank])
        fields = [np.full((2, width), float(world.rank)) for width in (1, 5000)]
        plans = [ghosts.halo(fields[0]), ghosts.halo(fields[1], accumulate="sum")]
        with pytest.raises(MismatchError, match="disagree about call"):
            plans[world.rank].run()
        assert all(np.all(field == world.rank) for field in fields)
