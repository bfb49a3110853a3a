"""The collectives on rows, fused calls, overlap and point-to-point, on device arrays."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hpccoll
from device_support.values import total, whole_numbers
from hpccoll.bootstrap import setup
from hpccoll.schedules.registry import names

pytestmark = pytest.mark.mpi

COLUMNS = 3
DTYPES = [np.float32, ml_dtypes.bfloat16]


def uneven(size, shift=0):
    return [(70, 0, 9)[(rank + shift) % 3] for rank in range(size)]


def block(array, counts, rank):
    return np.split(array, np.cumsum(counts))[rank]


@pytest.mark.parametrize(
    ("collective", "algorithm"), [(c, a) for c in ("all_gather", "gather") for a in names(c)]
)
def test_gathers(gpu, group, short_segments, collective, algorithm):
    blocks = [whole_numbers(rank, (n, COLUMNS)) for rank, n in enumerate(uneven(group.size))]
    joined = getattr(group, collective)(
        gpu.put(blocks[group.rank]), counts="auto", algorithm=algorithm
    )
    if collective == "gather" and group.rank != 0:
        assert joined is None
    else:
        assert_array_equal(gpu.get(joined), np.concatenate(blocks), strict=True)


@pytest.mark.parametrize("algorithm", names("scatter"))
def test_scatter_gives_the_senders_kind(gpu, group, short_segments, algorithm):
    counts = uneven(group.size)
    whole = whole_numbers(0, (sum(counts), COLUMNS))
    x = gpu.put(whole) if group.rank == 1 else None
    rows = group.scatter(x, root=1, counts=counts, algorithm=algorithm)
    assert_array_equal(gpu.get(rows), block(whole, counts, group.rank), strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("algorithm", [*names("reduce_scatter"), None])
def test_reduce_scatter(gpu, group, short_segments, algorithm, dtype):
    counts = uneven(group.size, shift=2)
    shape = (sum(counts), COLUMNS)
    x = gpu.put(whole_numbers(group.rank, shape, dtype))
    rows = group.reduce_scatter(x, counts=counts, algorithm=algorithm, reproducible=not algorithm)
    assert_array_equal(gpu.get(rows), block(total(group.size, shape, dtype), counts, group.rank))


@pytest.mark.parametrize("algorithm", names("all_to_all"))
def test_all_to_all(gpu, group, short_segments, algorithm):
    counts = [uneven(group.size, shift=rank) for rank in range(group.size)]
    inputs = [whole_numbers(rank, (sum(sent), COLUMNS)) for rank, sent in enumerate(counts)]
    x = gpu.put(inputs[group.rank])
    rows = group.all_to_all(x, send_counts=counts[group.rank], algorithm=algorithm)
    expected = [block(array, sent, group.rank) for array, sent in zip(inputs, counts, strict=True)]
    assert_array_equal(gpu.get(rows), np.concatenate(expected))


def test_all_to_all_in_place(gpu, group):
    x = gpu.put(np.full(group.size, group.rank, np.int32))
    group.all_to_all(x, out=x)
    assert_array_equal(gpu.get(x), range(group.size))


def test_counts_that_disagree_are_a_mismatch(gpu, group):
    x = gpu.put(np.ones(group.size, np.float32))
    expected = [1 if peer == group.rank else 2 for peer in range(group.size)]
    with pytest.raises(hpccoll.MismatchError, match=r"sends 4 bytes .* expects 8"):
        group.all_to_all(x, recv_counts=expected)


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("algorithm", names("scan"))
def test_scan(gpu, group, short_segments, algorithm, exclusive):
    x = gpu.put(whole_numbers(group.rank, 600))
    group.scan(x[::2], exclusive=exclusive, algorithm=algorithm)
    assert_array_equal(gpu.get(x)[::2], total(group.rank + (not exclusive), 600)[::2])


def test_all_reduce_many(gpu, group):
    kinds = [((4, 5), np.float32), (0, np.float32), (7, np.int64), (9, np.float32)]
    arrays = [gpu.put(whole_numbers(group.rank, *kind)) for kind in kinds]
    group.all_reduce_many([arrays[0].transpose(), *arrays[1:]])
    for array, kind in zip(arrays, kinds, strict=True):
        assert_array_equal(gpu.get(array), total(group.size, *kind))


def test_async_calls_and_plans_see_the_work_queued_before_them(gpu, group):
    x = group.all_reduce(gpu.put(np.zeros(100, np.float32)))
    plan = group.plan("all_reduce", x)
    for start in (lambda: group.all_reduce(x, async_op=True), plan.start):
        with gpu.slowly_writing(x, whole_numbers(group.rank, 100)):
            work = start()
        assert work.wait() is x
        assert_array_equal(gpu.get(x), total(group.size, 100))


def test_the_progress_thread_runs_device_calls(gpu, config):
    config = replace(config, progress_thread=True)
    x = gpu.put(whole_numbers(hpccoll.init().rank, 100))
    with hpccoll.ProcessGroup(hpccoll.init().comm, config) as group:
        work = group.all_reduce(x, async_op=True)
        if group.rank != 0:
            work.wait()
        group.comm.Barrier()  # rank 0 only gets past this if its thread has done the work
        assert_array_equal(gpu.get(work.wait()), total(group.size, 100))


def test_two_levels(gpu, config, short_segments, monkeypatch):
    world = hpccoll.init()
    if world.size < 3:
        pytest.skip("needs two nodes, one of them with two ranks")
    monkeypatch.setattr(setup, "_first_rank_on_node", lambda comm: comm.rank % 2)
    with hpccoll.ProcessGroup(world.comm, config) as group:
        x = group.all_reduce(gpu.put(whole_numbers(group.rank, 601)))
        assert group.explain("all_reduce", x).algorithm == "two_level"
    assert_array_equal(gpu.get(x), total(world.size, 601))


def test_point_to_point(gpu, group, monkeypatch):
    monkeypatch.setattr(group._state.endpoint.point_to_point.context, "piece_bytes", 256)
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    own, theirs = (whole_numbers(rank, (50, COLUMNS)) for rank in (group.rank, before))
    received = group.sendrecv(gpu.put(own).transpose(), after, None, before)
    assert_array_equal(gpu.get(received), theirs.T, strict=True)
    from_host = group.sendrecv(own, after, gpu.put(np.zeros_like(own)), before)
    assert_array_equal(gpu.get(from_host), theirs)
    assert_array_equal(group.sendrecv(gpu.put(own), after, np.zeros_like(own), before), theirs)


def test_a_call_that_exchanges_counts_first_sees_the_work_queued_before_it(gpu, group):
    x = gpu.put(np.zeros(10, np.float32))
    with gpu.slowly_writing(x, whole_numbers(group.rank, 10)):
        work = group.all_gather(x, counts="auto", async_op=True)
    expected = np.concatenate([whole_numbers(rank, 10) for rank in range(group.size)])
    assert_array_equal(gpu.get(work.wait()), expected)


@pytest.mark.parametrize(("split", "concat"), [(0, 2), (2, 1)])
def test_a_transpose(gpu, group, split, concat):
    whole = whole_numbers(0, (4, 5, 7))
    x = gpu.put(np.array_split(whole, group.size, concat)[group.rank])
    result = group.all_to_all(x, split_axis=split, concat_axis=concat)
    assert_array_equal(gpu.get(result), np.array_split(whole, group.size, split)[group.rank])
