"""`init_model_parallel`, which works on the world and sets the process's default mesh."""

import pytest

import hpccoll
from hpccoll.group.mesh import default_mesh
from support.jobs import in_job

MEGATRON_GROUPS = {
    "tp": [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9], [10, 11], [12, 13], [14, 15]],
    "dp": [[0, 2], [1, 3], [4, 6], [5, 7], [8, 10], [9, 11], [12, 14], [13, 15]],
    "pp": [[0, 4, 8, 12], [1, 5, 9, 13], [2, 6, 10, 14], [3, 7, 11, 15]],
    ("tp", "pp"): [[0, 1, 4, 5, 8, 9, 12, 13], [2, 3, 6, 7, 10, 11, 14, 15]],
}


def assert_groups(world, mesh, groups_by_axes):
    for axes, groups in groups_by_axes.items():
        (members,) = [group for group in groups if world.rank in group]
        assert mesh[axes].comm.allgather(world.rank) == members, axes
        assert mesh[axes].all_reduce(world.rank) == sum(members), axes


@in_job(4)
def test_the_latest_mesh_is_the_default_until_it_is_closed():
    world = hpccoll.init()
    assert default_mesh() is None
    first = hpccoll.init_model_parallel()
    assert first.shape == {"pp": 1, "dp": 4, "ep": 1, "tp": 1}
    with pytest.raises(ValueError, match="multiple of 3 ranks"):
        hpccoll.init_model_parallel(tp=3)
    assert default_mesh() is first

    with hpccoll.init_model_parallel(ep=2) as second:
        first.close()
        assert default_mesh() is second
        groups = {"ep": [[0, 1], [2, 3]], "dp": [[0, 2], [1, 3]], ("dp", "ep"): [[0, 1, 2, 3]]}
        assert_groups(world, second, groups)
    assert default_mesh() is None


@pytest.mark.slow
@in_job(16, timeout=300)
def test_sixteen_ranks_get_megatrons_groups():
    world = hpccoll.init()
    assert_groups(world, hpccoll.init_model_parallel(tp=2, pp=4), MEGATRON_GROUPS)
