"""Scans and reduce-scatters, in which each rank gets a different reduction."""

import ml_dtypes
import numpy as np
import pytest

from hpccoll.arrays.dtypes import DTYPES_OF_OP
from hpccoll.schedules import registry
from support import layouts, limits
from support.calls import assert_equal
from support.scenarios import SCANS, Scenario, play, reduced, uneven

pytestmark = pytest.mark.mpi


def every_algorithm(*collectives):
    pairs = [(each, name) for each in collectives for name in (None, *registry.names(each))]
    return pytest.mark.parametrize(("collective", "algorithm"), pairs)


@every_algorithm(*SCANS)
def test_scans_of_every_length(group, collective, algorithm):
    for count in (0, 1, *limits.counts_around(limits.THRESHOLD_BYTES, 4)):
        play(group, Scenario(collective, count, algorithm=algorithm))
        play(group, Scenario(collective, count, algorithm=algorithm, out_layout=None))
    longest = limits.MANY_SEGMENTS_BYTES // 4
    play(group, Scenario(collective, longest, algorithm=algorithm, out_layout=None), times=1)


@pytest.mark.parametrize("op", DTYPES_OF_OP)
def test_every_op_on_every_dtype(world, op):
    for collective in ("reduce_scatter", *(() if op == "mean" else SCANS)):
        names = registry.names(collective)
        for index, dtype in enumerate(DTYPES_OF_OP[op]):
            algorithm = names[index % len(names)]
            play(world, Scenario(collective, uneven(world.size), (5,), dtype, op, 0, algorithm), 1)


@pytest.mark.parametrize("collective", SCANS)
def test_scans_match_elements_by_index(group, collective):
    choices = (*layouts.LAYOUTS, None)
    for turn in range(len(choices)):
        x_layout = layouts.LAYOUTS[(turn + group.rank) % len(layouts.LAYOUTS)]
        play(
            group,
            Scenario(collective, 4, (3,), op="min", x_layout=x_layout, out_layout=choices[turn]),
        )


@pytest.mark.parametrize("kind", [int, float, complex, np.int8, np.float16])
def test_a_scan_of_scalars_gives_their_type(world, kind):
    for exclusive in (False, True) * 2:
        result = world.scan(kind(2), exclusive=exclusive)
        assert (type(result), result) == (kind, 2 * (world.rank + (not exclusive)))


def test_a_scan_has_no_mean(world):
    with pytest.raises(TypeError, match="mean"):
        world.scan(np.ones(3), "mean")


@every_algorithm("reduce_scatter", *SCANS)
@pytest.mark.parametrize(("dtype", "big"), [(ml_dtypes.bfloat16, 256), (np.float16, 2048)])
def test_half_types_are_rounded_once(group, collective, algorithm, dtype, big):
    """Adding 1 to `big` changes nothing in the half type itself."""
    size, rank = group.size, group.rank
    inputs = [
        np.tile(np.where(np.arange(size) == r, big, 1), size).astype(dtype) for r in range(size)
    ]
    x = inputs[rank].copy()
    if collective == "reduce_scatter":
        assert_equal(group.reduce_scatter(x, algorithm=algorithm), reduced("sum", inputs)[:size])
        return
    exclusive = collective == "exclusive_scan"
    expected = reduced("sum", [np.zeros_like(x), *inputs[: rank + (not exclusive)]])
    assert_equal(group.scan(x, exclusive=exclusive, algorithm=algorithm), expected)
