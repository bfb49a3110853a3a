"""All-gathers, reduce-scatters and scans of device arrays, in two levels."""

import ml_dtypes
import pytest
from numpy.testing import assert_array_equal

import hpccoll
from device_support.values import total, whole_numbers
from hpccoll.bootstrap import setup
from hpccoll.planning import selection

pytestmark = pytest.mark.mpi

DTYPE = ml_dtypes.bfloat16


@pytest.fixture
def in_pairs(gpu, config, short_segments, monkeypatch):
    world = hpccoll.init()
    if world.size < 3:
        pytest.skip("needs two nodes, one of them with two ranks")
    monkeypatch.setattr(setup, "_first_rank_on_node", lambda comm: comm.rank - comm.rank % 2)
    for rule in ("blocks_take_two_levels", "scan_takes_two_levels"):
        monkeypatch.setattr(selection, rule, lambda *facts: True)
    with hpccoll.ProcessGroup(world.comm, config) as group:
        yield group


@pytest.mark.parametrize("by_relays", [False, True])
def test_blocks(gpu, in_pairs, monkeypatch, by_relays):
    monkeypatch.setattr(selection, "relays_blocks", lambda *facts: by_relays)
    rank, size = in_pairs.rank, in_pairs.size
    counts = [(150, 0, 9)[peer % 3] for peer in range(size)]
    x = gpu.put(whole_numbers(rank, sum(counts), DTYPE))
    assert ("relay" in str(in_pairs.explain("reduce_scatter", x, counts=counts))) == by_relays
    assert in_pairs.explain("all_gather", x).algorithm == "two_level"
    joined = in_pairs.all_gather(in_pairs.reduce_scatter(x, counts=counts), counts=counts)
    assert_array_equal(gpu.get(joined), total(size, sum(counts), DTYPE))


@pytest.mark.parametrize("exclusive", [False, True])
def test_scan(gpu, in_pairs, exclusive):
    x = gpu.put(whole_numbers(in_pairs.rank, 300))
    assert in_pairs.explain("scan", x, exclusive=exclusive).algorithm == "two_level"
    in_pairs.scan(x, exclusive=exclusive)
    assert_array_equal(gpu.get(x), total(in_pairs.rank + (not exclusive), 300))
