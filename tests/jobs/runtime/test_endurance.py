"""What a process holds stays flat over a million calls of varying size."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest

import hpccoll
from support import memory
from support.jobs import in_job

CALLS = 1_000_000
WARM_UP_CALLS = 100_000  # enough to fill every cache, and to touch every buffer
SHORT_CALLS_PER_ROUND = 200
LONGEST = 300_000
MOST_ROWS = 2000
# Two bytes a call. The heap settles by a fraction of that.
MOST_GROWTH_BYTES = 2 * 2**20
SPARE_MAPPINGS = 4  # the allocators map and unmap arenas


def one_round(world, rng, x):
    """Return the number of calls. Every rank draws the same sizes, and most are new."""
    peer = 1 - world.rank
    for count in rng.integers(1, 1000, SHORT_CALLS_PER_ROUND // 2).tolist():
        world.all_reduce(x[:count], "max")
        world.broadcast(x[:count], root=count % 2)

    long = x[: int(LONGEST ** rng.random())]
    long[...] = world.rank
    work = world.all_reduce(long, async_op=True)
    counts = rng.integers(MOST_ROWS, size=2)
    mine = np.full(counts[world.rank], world.rank)
    joined = np.repeat([0, 1], counts)
    checks = [
        (world.all_gather(mine, counts=counts), joined),
        (world.reduce_scatter(joined, counts=counts), 2 * mine),
        (world.all_to_all(joined, send_counts=counts), np.tile(mine, 2)),
        (world.sendrecv(mine, peer, None, peer), np.full(counts[peer], peer)),
        (work.wait(), np.ones(long.size)),
    ]
    assert all(np.array_equal(result, expected) for result, expected in checks)
    return SHORT_CALLS_PER_ROUND + len(checks)


def holdings_after(calls, world, rng, x):
    while calls > 0:
        calls -= one_round(world, rng, x)
    gc.collect()
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return np.array([len(os.listdir("/proc/self/fd")), len(mappings), memory.resident_bytes()])


@pytest.mark.slow
@in_job(2, timeout=300)
def test_memory_descriptors_and_mappings_stay_flat():
    state = hpccoll.init(), np.random.default_rng(0), np.ones(LONGEST, np.float32)
    before = holdings_after(WARM_UP_CALLS, *state)
    descriptors, mappings, resident = growth = holdings_after(CALLS, *state) - before
    assert descriptors == 0, growth
    assert mappings <= SPARE_MAPPINGS, growth
    assert resident < MOST_GROWTH_BYTES, growth
