"""HPCCOLL_TRACE in real jobs, and what `hpccoll trace` makes of them."""

import itertools
import os
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import hpccoll
from support.jobs import assert_clean, assert_finished, run_function
from support.traces import merge

LATE_SECONDS = 0.4
REPEATS = 50


def traced_job(directory, ranks, function, **env):
    return run_function(ranks, function, env={"HPCCOLL_TRACE": str(directory), **env})


def rank_2_is_late():
    world = hpccoll.init()
    x = np.zeros(100, np.float32)

    def dawdle():
        world.barrier()
        time.sleep(LATE_SECONDS * (world.rank == 2))

    for _ in range(REPEATS):
        world.all_reduce(x)
    dawdle()
    for work in [world.all_reduce(x.copy(), op="max", async_op=True) for _ in range(3)]:
        work.wait()
    with world.split(world.rank % 2, key=-world.rank) as half:
        dawdle()
        half.broadcast(x, root=0)  # from rank 2 to rank 0, and from rank 1 to itself
        if world.rank != 1:
            peer = 1 - half.rank
            receives = [half.recv(None, peer, tag=tag, async_op=True) for tag in (7, 8)]
            time.sleep(LATE_SECONDS * (world.rank == 2))
            half.send(np.zeros(1000), peer, tag=8)
            half.send(np.zeros(3), peer, tag=7)
            assert [work.wait().size for work in receives] == [3, 1000]
    world.all_to_all(np.zeros(3 * (world.rank + 1)))
    dawdle()
    world.close()


def test_every_call_is_recorded_and_the_late_rank_is_named(tmp_path):
    directory = tmp_path / "made" / "on demand"
    assert_clean(traced_job(directory, 3, rank_2_is_late), 3)
    merged = merge(directory)

    assert merged.stderr == ""
    assert "never ended" not in merged.stdout
    assert merged.totals("all_reduce") == (3 * (REPEATS + 3), 3 * (REPEATS + 3) * 400)
    assert merged.totals("all_to_all") == (3, (3 + 6 + 9) * 8)
    assert merged.totals("send") == merged.totals("recv") == (4, 2 * 1003 * 8)
    assert "waited longest for rank 2 " in merged.stdout
    in_collectives, in_receives = merged.waited_for(2)
    assert in_collectives > 2 * LATE_SECONDS
    assert in_receives > LATE_SECONDS / 2

    [broadcast] = merged.of(0, "broadcast")
    assert broadcast["track"].endswith("(ranks 0, 2)")
    assert broadcast["args"].items() >= {"number": 1, "root": 0, "dtype": "float32"}.items()
    assert merged.of(1, "all_reduce")[-1]["args"]["op"] == "max"
    assert {call["args"]["peer"] for call in merged.of(0, "recv")} == {2}
    assert max(call["dur"] for call in merged.of(0, "close")) > LATE_SECONDS / 4 * 1e6
    for rank in range(3):
        in_world = [call for call in merged.of(rank) if call["track"] == "group 0 (ranks 0-2)"]
        assert [call["args"]["number"] for call in in_world] == list(range(1, len(in_world) + 1))
    for first, second in itertools.pairwise(merged.calls):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"] + 1e-3


def rank_1_is_killed():
    world = hpccoll.init()
    for _ in range(REPEATS):
        world.barrier()
    is_waiting = Path(os.environ["HPCCOLL_TRACE"], "rank 0 is waiting")
    if world.rank == 0:
        works = [world.recv(None, 1, tag=5, async_op=True), world.barrier(async_op=True)]
        is_waiting.touch()
        works[1].wait()
    while not is_waiting.exists():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_job_shows_where_each_rank_was(tmp_path):
    assert traced_job(tmp_path, 2, rank_1_is_killed).status != 0
    merged = merge(tmp_path)
    assert f"call {REPEATS + 1}: rank 0 stopped in barrier; rank 1 never began it" in merged.stdout
    assert "rank 0 stopped in recv from rank 1, tag 5" in merged.stdout
    assert len(merged.of(1, "barrier")) == REPEATS
    assert len(merged.of(0, "barrier (never ended)")) == 1


def only_rank_1_traces_many_groups_and_forks():
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank == 0:
        del os.environ["HPCCOLL_TRACE"]
    world = hpccoll.init()
    world.split(0).close()
    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(10):
        world.split(0).close()
    assert len(os.listdir("/proc/self/fd")) < descriptors + 10
    if (child := os.fork()) == 0:
        try:
            world.barrier()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    world.barrier()


def one_barrier():
    hpccoll.init().barrier()


def test_some_ranks_only_and_a_second_run(tmp_path):
    assert_finished(traced_job(tmp_path, 2, only_rank_1_traces_many_groups_and_forks), 2)
    assert_clean(traced_job(tmp_path, 2, one_barrier), 2)

    first, second = merge(tmp_path, "--run", "1"), merge(tmp_path)
    assert "rank 0 left no trace" in first.stderr
    assert "never ended" not in first.stdout
    assert (first.totals("split"), first.totals("barrier")) == ((11, 0), (1, 0))
    assert "holds 2 runs. This is run 2" in second.stdout
    assert [call["name"] for call in second.calls] == ["barrier", "close"] * 2


def rank_0_cannot_start_and_rank_1_runs_out_of_space():
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank == 0:
        os.environ["HPCCOLL_TRACE"] = os.path.join(__file__, "below a file")
    world = hpccoll.init()
    world.split(0).close()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_001, limits[1]))
    for _ in range(200):
        world.barrier()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert world.all_reduce(1) == 2


def test_a_trace_that_cannot_be_written_costs_one_warning(tmp_path):
    job = traced_job(tmp_path, 2, rank_0_cannot_start_and_rank_1_runs_out_of_space)
    assert_finished(job, 2)
    assert job.status == 0, job
    cannot_start, cannot_go_on = sorted(job.stderr.splitlines())
    assert "rank 0 is not tracing" in cannot_start
    assert "Not a directory" in cannot_start
    assert "rank 1 has stopped tracing" in cannot_go_on
    assert "File too large" in cannot_go_on
    merged = merge(tmp_path)
    assert 10 < len(merged.of(1, "barrier")) < 200
    assert not merged.of(1, "all_reduce")


def device_calls():
    from device_support.backends import SimulatedGpu

    gpu = SimulatedGpu()
    world = hpccoll.init(device="cuda")
    x = gpu.put(np.ones(8, np.float32))
    world.all_to_all(x)
    time.sleep(LATE_SECONDS * world.rank)
    world.all_reduce(x)


@pytest.mark.slow
def test_a_device_call_lasts_until_its_result_is_there(tmp_path):
    assert_finished(traced_job(tmp_path, 2, device_calls, NUMBA_ENABLE_CUDASIM="1"), 2)
    merged = merge(tmp_path)
    [early], [late] = merged.of(0, "all_reduce"), merged.of(1, "all_reduce")
    assert early["args"].items() >= {"device": "cuda", "bytes": 32}.items()
    assert early["ts"] + early["dur"] > late["ts"]
    assert merged.totals("all_to_all") == (2, 64)
