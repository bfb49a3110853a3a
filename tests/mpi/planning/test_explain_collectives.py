"""`explain` names the algorithm that the call then runs."""

import numpy as np
import pytest

from hpccoll.group.calls.elementwise import BUCKET_BYTES
from hpccoll.schedules import registry
from support.scenarios import ON_ROWS, SCANS, Scenario, Trial, uneven

pytestmark = pytest.mark.mpi


def assert_ran(group, explanation):
    last_call = group._state.endpoint.host.recent_calls()[-1]
    assert f"algorithm={explanation.algorithm})" in str(last_call)
    assert all(word in str(explanation) for word in ("levels", "links", "predicted"))


@pytest.mark.parametrize("collective", [*ON_ROWS, *SCANS])
def test_it_names_what_runs(group, collective):
    scenarios = [Scenario(collective, rows) for rows in (1, 100_000, uneven(group.size, 5000))]
    scenarios += [Scenario(collective, 5, algorithm=name) for name in registry.names(collective)]
    for scenario in scenarios:
        trial = Trial(group, scenario)
        explanation = group.explain(trial.name, scenario.x_of(group.rank, 0), **trial.keywords)
        assert scenario.algorithm in (None, explanation.algorithm)
        trial.call()
        assert_ran(group, explanation)


@pytest.mark.parametrize(("x", "op"), [(3, "mean"), (2**70, "sum"), ((1.5, 2), "minloc")])
def test_it_takes_the_scalars_that_the_call_takes(group, x, op):
    explanation = group.explain("all_reduce", x, op=op)
    assert explanation.algorithm in (*registry.names("all_reduce"), "two_level")
    if x != 2**70:  # which goes on to gather the numbers
        group.all_reduce(x, op)
        assert_ran(group, explanation)


def test_a_scatter_needs_an_array_like_the_roots(group):
    with pytest.raises(TypeError, match="like the root's"):
        group.explain("scatter", None)


@pytest.mark.parametrize("lengths", [[1, 2], [BUCKET_BYTES // 16] * 8])
@pytest.mark.parametrize("reproducible", [False, True])
def test_fused_calls(group, lengths, reproducible):
    arrays = [np.ones(length) for length in lengths]
    explanation = group.explain("all_reduce_many", arrays, reproducible=reproducible)
    group.all_reduce_many(arrays, reproducible=reproducible)
    assert_ran(group, explanation)


def test_a_fused_calls_algorithm_goes_by_its_buckets_and_not_its_total(new_group):
    with new_group(tree_threshold_bytes=2 * BUCKET_BYTES) as group:
        arrays = group.all_reduce_many([np.ones(BUCKET_BYTES, "uint8") for _ in range(3)])
        assert_ran(group, group.explain("all_reduce_many", arrays))


def test_one_rank_may_ask_alone(world):
    if world.rank == 0:
        assert world.explain("barrier", algorithm="tree").algorithm == "tree"
        explanation = world.explain("all_gather", np.ones(3), counts="auto")
        assert explanation.algorithm in registry.names("all_gather")
        with pytest.raises(TypeError, match="root"):
            world.explain("all_gather", np.ones(3), root=0)
        with pytest.raises(ValueError, match="counts"):
            world.explain("gather", np.ones(3), counts=[])
    assert world.all_reduce(1) == world.size
