"""A result whose offsets pass what a C int can count, though no rank's block does."""

import numpy as np
import pytest

import hpccoll
from hpccoll import CollectiveConfig
from support.jobs import in_job

ROW = np.arange(1024)
ROWS = 2**30 // ROW.nbytes + 1


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [True, False])
@in_job(3, timeout=300)
def test_a_gather_whose_total_passes_2_gib(shared_memory):
    world = hpccoll.init(CollectiveConfig(shared_memory=shared_memory))
    counts = [ROWS, ROWS, 3]
    labels = np.arange(sum(counts)) * len(ROW)
    x = np.split(labels, np.cumsum(counts))[world.rank][:, None] + ROW
    result = world.gather(x, root=2, counts=counts)
    if world.rank == 2:
        assert result[:-3].nbytes > 2**31
        result -= ROW
        assert (result == labels[:, None]).all()
