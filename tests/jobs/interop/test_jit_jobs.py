"""Compiled callers: their errors, and Numba's cache."""

import numpy as np
import pytest

import hpccoll
from hpccoll import CollectiveConfig, ProcessGroup
from support.jobs import assert_clean, assert_finished, in_job, run_function


def add_up(group, x):
    return group.all_reduce(x)


@in_job(2, check=assert_finished)
def test_timeouts_and_mismatches_are_raised_as_exceptions():
    import numba

    world = hpccoll.init()
    for compiled in (numba.njit(add_up), numba.njit(add_up, nogil=True)):
        compiled(world, np.ones(4))
        group = ProcessGroup(world.comm, CollectiveConfig(timeout=0.3))
        compiled(group, np.ones(4))
        if world.rank == 0:
            with pytest.raises(hpccoll.CollectiveTimeout) as raised:
                compiled(group, np.ones(4))
            assert raised.value.missing_ranks == [1]
            with pytest.raises(hpccoll.GroupBrokenError):
                compiled(group, np.ones(4))
        world.comm.Barrier()

        group = ProcessGroup(world.comm)
        compiled(group, np.ones(4))
        with pytest.raises(hpccoll.MismatchError, match="5 x float64"):
            compiled(group, np.ones(4 + world.rank))


def count_cache_hits(expected):
    import numba

    compiled = numba.njit(add_up, cache=True)
    assert compiled(hpccoll.init(), 1.5) == 1.5
    assert sum(compiled.stats.cache_hits.values()) == expected


def test_a_second_run_loads_the_function_from_numbas_cache(tmp_path):
    for hits in (0, 1):
        job = run_function(1, count_cache_hits, hits, env={"NUMBA_CACHE_DIR": str(tmp_path)})
        assert_clean(job, 1)
