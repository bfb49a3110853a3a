"""Calls over CUDA IPC that go wrong midway. After each test, every stream is checked to end."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import hpccoll
from device_support.backends import IS_SIMULATED

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.skipif(not IS_SIMULATED, reason="needs the stand-in"),
    pytest.mark.parametrize("route", ["ipc"], indirect=True),
]

COUNT = 700
CALLS = {
    "length": lambda group, x, is_odd: group.all_reduce(x[is_odd:], algorithm="ring"),
    "op": lambda group, x, is_odd: group.all_reduce(x, "max" if is_odd else "sum"),
    "collective": lambda group, x, is_odd: (group.scan if is_odd else group.all_reduce)(x),
    "root": lambda group, x, is_odd: group.broadcast(x, root=int(is_odd)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("is_from_empty", [False, True])
def test_a_mismatch_behind_work_that_is_still_queued(
    gpu, group, short_segments, call, is_from_empty
):
    x = gpu.put(np.ones(COUNT, np.float32))
    if is_from_empty:
        x = group.empty(COUNT, np.float32, device="cuda")
    for _ in range(2):
        group.all_reduce(x, algorithm="ring", async_op=True).block_current_stream()

    def call_and_meet():
        call(group, x, group.rank == 1)
        group.barrier()  # a broadcast's root need not hear of it sooner

    with pytest.raises(hpccoll.MismatchError, match="on the GPU"):
        call_and_meet()
    gpu.driver.synchronise()
    hpccoll.init().barrier()


@pytest.mark.parametrize("launches", [0, 3])
def test_a_rank_that_stops_midway_is_named(gpu, config, short_segments, monkeypatch, launches):
    world, counter = hpccoll.init(), itertools.count()
    x = world.all_reduce(gpu.put(np.ones(COUNT, np.float32)), algorithm="ring")
    group = hpccoll.ProcessGroup(world.comm, replace(config, timeout=1.5))
    group.all_reduce(x, algorithm="ring")

    def stop_until_the_others_have_left(name, *_):
        if name == "cuLaunchKernel" and next(counter) == launches:
            world.comm.Barrier()

    if group.rank == 1:
        monkeypatch.setattr(gpu.driver, "ignores", stop_until_the_others_have_left)
        with pytest.raises(hpccoll.HpccollError):
            group.all_reduce(x, algorithm="ring")
    else:
        with pytest.raises(hpccoll.CollectiveTimeout) as caught:
            group.all_reduce(x, algorithm="ring")
        gpu.driver.synchronise()  # while rank 1 still queues nothing
        world.comm.Barrier()
        assert caught.value.missing_ranks == [1]
    world.barrier()
