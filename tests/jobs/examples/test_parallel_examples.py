"""The training examples, which check themselves, and `hpccoll.parallel` with its defaults."""

import importlib.util
import re
import sys

import numpy as np
import pytest

import hpccoll
from hpccoll.parallel import ColumnParallelLinear, ShardedParameters, sync_gradients
from support import launch
from support.jobs import in_job

EXAMPLES = launch.TESTS.parent / "examples"
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks"), [("train_3d.py", 8), pytest.param("train_sharded.py", 3, marks=needs_torch)]
)
def test_an_example_learns_as_one_process_does(name, ranks):
    job = launch.mpiexec(ranks, EXAMPLES / name, timeout=240)
    assert job.status == 0, job
    first, last = map(float, re.findall(r"\d+\.\d+", job.stdout))
    assert last < first / 2, job


@in_job(4)
def test_default_groups_come_from_the_mesh_and_numpy_needs_no_torch():
    world = hpccoll.init()
    assert ColumnParallelLinear(3, 8, dtype=float).group is world
    assert ShardedParameters([np.ones(8)]).group is world

    mesh = hpccoll.init_model_parallel(tp=2)
    layer = ColumnParallelLinear(3, 8, dtype=float)
    assert layer.group is mesh["tp"]
    assert ShardedParameters([layer.weight]).group is mesh["dp"]

    # With both dp and ep above 1, the two kinds of gradient have different groups.
    mesh = hpccoll.init_model_parallel(ep=2)
    assert ShardedParameters([np.ones(8)]).group is mesh["dp", "ep"]
    dense, expert = np.array([10.0**world.rank]), np.array([10.0**world.rank])
    sync_gradients([dense], [expert])
    assert dense == 1111 / 4
    assert expert == [101, 1010][mesh.coords["ep"]] / 4
    assert "torch" not in sys.modules
