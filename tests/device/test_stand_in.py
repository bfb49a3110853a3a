"""What only the stand-in GPU can show: the executor's ordering, routes and memory."""

import inspect
import re
import sys

import numpy as np
import pytest

import hpccoll
from device_support.backends import IS_SIMULATED
from hpccoll.bootstrap import launchers
from hpccoll.runtime.cuda import executor
from hpccoll.runtime.cuda import gpu as gpu_module
from hpccoll.transport import links

pytestmark = [pytest.mark.mpi, pytest.mark.skipif(not IS_SIMULATED, reason="needs the stand-in")]

SYNCHRONISATIONS = [
    (module.__name__, number)
    for module in (executor, gpu_module)
    for number, line in enumerate(inspect.getsource(module).splitlines(), start=1)
    if re.search(r"\.(drain|_await_event)\(", line)
]


def gives_right_result(gpu, group):
    """Make calls with late input, packing, several rounds, and a kernel as the last step."""
    values = np.arange(1200, dtype=np.float32)
    is_right = True
    for step, algorithm in ((2, "ring"), (1, "one_shot")):
        x = gpu.put(np.zeros_like(values))
        with gpu.slowly_writing(x, values):
            group.all_reduce(x[::step], algorithm=algorithm)
        is_right &= np.array_equal(gpu.get(x)[::step], values[::step] * group.size)
        gpu.runtime.forget_queued_work()
    return group.all_reduce(is_right, "land")


def unless_removed(wait, removed):
    def maybe_wait(self, target):
        caller = sys._getframe(1)
        is_removed = (caller.f_globals["__name__"], caller.f_lineno) == removed
        return iter(()) if is_removed else wait(self, target)

    return maybe_wait


@pytest.mark.parametrize("removed", [None, *SYNCHRONISATIONS], ids=str)
def test_every_synchronisation_is_needed(gpu, group, short_segments, monkeypatch, removed):
    assert len(SYNCHRONISATIONS) == 4
    for name in ("drain", "_await_event"):
        wait = getattr(gpu_module.Gpu, name)
        monkeypatch.setattr(gpu_module.Gpu, name, unless_removed(wait, removed))
    assert gives_right_result(gpu, group) == (removed is None)


@pytest.fixture
def posted(gpu, monkeypatch):
    """The addresses that MPI is given. Each also leaves a mark in the stand-in's log."""
    addresses = []
    post = executor._post

    def record(function, payloads, channel):
        payloads = list(payloads)
        addresses.extend(address for _, address, _ in payloads)
        gpu.runtime.log.append("post")
        return post(function, payloads, channel)

    monkeypatch.setattr(executor, "_post", record)
    return addresses


def test_only_the_direct_route_gives_mpi_device_memory(gpu, group, route, posted):
    x = group.all_reduce(gpu.put(np.ones(100, np.float32)))
    assert (gpu.get(x) == group.size).all()
    on_device = {gpu.runtime.device_of(address) is not None for address in posted}
    assert on_device == {route == "direct"}


def test_a_second_segment_is_in_transit_before_the_first_is_reduced(
    gpu, group, short_segments, posted
):
    gpu.runtime.log.clear()
    group.all_reduce(gpu.put(np.ones(1000, np.float32)), algorithm="one_shot")
    before_any_kernel = gpu.runtime.log[: gpu.runtime.log.index("kernel")]
    assert before_any_kernel.count("post") >= 4  # the receives and the sends of two segments


def test_scratch_is_reused_whatever_the_length(gpu, group, short_segments):
    group.all_reduce(gpu.put(np.ones(10, np.float32)))
    allocated = gpu.runtime.allocated_bytes
    for count in (5, 700, 3000):
        group.all_reduce(gpu.put(np.ones(count, np.float32)))
    assert gpu.runtime.allocated_bytes == allocated


def test_one_unaware_rank_makes_all_stage(gpu, monkeypatch):
    world = hpccoll.init()
    x = gpu.put(np.ones(4, np.float32))
    for unaware_rank, route in ((None, "CUDA-aware MPI"), (1, "pinned memory")):
        monkeypatch.setattr(links, "mpi_is_cuda_aware", lambda r=unaware_rank: world.rank != r)
        with hpccoll.ProcessGroup(world.comm) as group:
            assert route in str(group.explain("all_reduce", x))


@pytest.mark.parametrize("visible", [1, 2, 8])
def test_each_rank_takes_its_own_gpu(gpu, monkeypatch, visible):
    monkeypatch.setattr(gpu.runtime, "_device_count", visible)
    monkeypatch.setattr(gpu.runtime, "selected", None)
    world = hpccoll.init(device="cuda")
    assert launchers.launcher_local_rank() == world.local_rank
    assert gpu.runtime.selected == world.local_rank % visible
