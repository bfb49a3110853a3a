"""A broken job ends soon and non-zero, says why, and leaves no process or shared memory."""

import errno
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import hpccoll
from hpccoll import CollectiveConfig, ProcessGroup
from support import endings, launch, limits
from support.calls import BASIC_COLLECTIVES, Call, check
from support.endings import LAUNCHER, report_ready, run_and_signal, run_to_the_end
from support.jobs import FINISHED, assert_clean
from support.two_nodes import BLOCK

pytestmark = pytest.mark.waits

# Far below the default timeout, which these jobs keep, and far above what a loaded machine needs.
SOON_SECONDS = 20
LONGER_THAN_ANY_TEST = 1000
CONFIGS = {
    "shared": CollectiveConfig(),
    "mpi": CollectiveConfig(shared_memory=False),
    "two nodes": CollectiveConfig(num_nodes=2),
}
TREE_TO_RING_COUNT = 1000


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def note_the_time():
    sys.stdout.write(f"<fault at {time.monotonic()}>\n")  # all processes share this clock
    sys.stdout.flush()


def run_to_failure(ranks, function, *arguments):
    job = run_to_the_end(ranks, function, *arguments)
    fault_times = re.findall(r"<fault at (.*?)>", job.stdout)
    assert fault_times, job
    assert job.status != 0, job
    assert time.monotonic() - max(map(float, fault_times)) < SOON_SECONDS, job
    return job


def assert_shown(job, *fragments):
    assert [fragment for fragment in fragments if fragment not in job.stderr] == [], job


def ones(count=4, dtype="float32"):
    return np.ones(count, dtype)


# Each is given whether this is the last rank, and comes with what the job must show.
MISMATCHES = {
    "lengths": (lambda g, odd: g.all_reduce(ones(2 if odd else 4)), "4 x float32", "2 x float32"),
    "algorithm switch": (
        lambda g, odd: g.all_reduce(ones(TREE_TO_RING_COUNT - odd)),
        f"{TREE_TO_RING_COUNT} x float32",
        f"{TREE_TO_RING_COUNT - 1} x float32",
    ),
    "dtypes": (
        lambda g, odd: g.all_reduce(ones(4, "int32" if odd else "float32")),
        "4 x float32",
        "4 x int32",
    ),
    # In these two every call may return, so the mismatch shows only at exit.
    "own roots": (lambda g, odd: g.broadcast(ones(), root=g.rank), "root=0", "root=1"),
    "extra send": (lambda g, odd: odd and g.broadcast(ones(), root=g.rank), "broadcast(", "close("),
    "extra call": (lambda g, odd: odd and g.all_reduce(ones()), "all_reduce(", "close()"),
}


def disagree(name, links):
    settings = CONFIGS[links].to_dict() | {"tree_threshold_bytes": ones(TREE_TO_RING_COUNT).nbytes}
    world = hpccoll.init(CollectiveConfig.from_dict(settings))
    world.all_reduce(ones())
    world.all_reduce(ones())
    note_the_time()
    MISMATCHES[name][0](world, world.rank == world.size - 1)


@pytest.mark.parametrize(
    ("name", "links", "ranks"),
    [
        ("lengths", "two nodes", 4),
        ("own roots", "shared", 2),
        slow("algorithm switch", "mpi", 2),
        slow("dtypes", "shared", 2),
        slow("extra call", "two nodes", 4),
        slow("extra send", "mpi", 2),
    ],
)
def test_a_mismatch_that_nobody_catches_ends_the_job(name, links, ranks):
    job = run_to_failure(ranks, disagree, name, links)
    assert_shown(job, f"rank {ranks - 1}, call 3", *MISMATCHES[name][1:])


@pytest.mark.slow
def test_a_mismatch_between_real_nodes_ends_the_job_on_both(rig):
    with rig.placing(BLOCK):
        job = run_to_failure(BLOCK.ranks, disagree, "dtypes", "shared")
    assert_shown(job, "MismatchError", "call 3", *MISMATCHES["dtypes"][1:])


def run_out_of_cheese():
    raise RuntimeError("out of cheese")


def finalize_and_carry_on():
    from mpi4py import MPI

    MPI.Finalize()
    time.sleep(1)
    sys.exit()


TOLD_OF_THE_EXIT = ("rank 1", "call 2", "all_reduce(")
# How rank 1 leaves, and what the job must show. After `os._exit`, only the launcher can speak.
DEPARTURES = {
    "exception": (run_out_of_cheese, "rank 1", "in run_out_of_cheese", "Error: out of cheese"),
    "sys.exit(0)": (lambda: sys.exit(0), *TOLD_OF_THE_EXIT),
    "sys.exit(1)": (lambda: sys.exit(1), *TOLD_OF_THE_EXIT),
    "MPI.Finalize()": (finalize_and_carry_on, *TOLD_OF_THE_EXIT),
    "os._exit(0)": (lambda: os._exit(0),),
}


def leave_while_awaited(how, links):
    world = hpccoll.init(CONFIGS[links])
    world.all_reduce(ones())
    if world.rank == 1:
        note_the_time()
        DEPARTURES[how][0]()
    world.all_reduce(ones())


@pytest.mark.parametrize(
    ("how", "links", "ranks"),
    [
        ("sys.exit(0)", "shared", 3),
        ("MPI.Finalize()", "mpi", 2),
        slow("exception", "mpi", 3),
        slow("sys.exit(1)", "two nodes", 4),
    ],
)
def test_a_rank_that_leaves_while_others_wait_ends_the_job(how, links, ranks):
    job = run_to_failure(ranks, leave_while_awaited, how, links)
    assert_shown(job, *DEPARTURES[how][1:])
    assert FINISHED not in job.stdout, job


def test_a_rank_that_vanishes_with_status_zero_fails_the_job(request):
    job = run_to_the_end(2, leave_while_awaited, "os._exit(0)", "shared")
    assert "<fault at" in job.stdout, job
    assert FINISHED not in job.stdout, job
    if launch.is_hydra():
        request.applymarker(pytest.mark.xfail(strict=True, reason="the launcher reports success"))
    assert job.status != 0, job


def wait_for_ever(folder, links):
    """Rank 0 waits in a collective on shared memory that rank 1 never joins."""
    world = hpccoll.init(CONFIGS[links])
    x = world.empty(2**20, "float32")
    world.all_reduce(x)
    if world.rank == 0:
        work = world.all_reduce(x, async_op=True)
        report_ready(folder, world.rank)
        work.wait()
    time.sleep(0.1)  # for rank 0 to reach its wait
    report_ready(folder, world.rank)
    time.sleep(LONGER_THAN_ANY_TEST)


@pytest.mark.parametrize(
    ("target", "links"), [(LAUNCHER, "shared"), slow(0, "mpi"), slow(1, "shared")]
)
def test_ctrl_c_ends_the_job(tmp_path, target, links):
    job, seconds = run_and_signal(2, wait_for_ever, tmp_path, links, target=target)
    assert job.status != 0, job
    assert seconds < SOON_SECONDS, job
    if target != LAUNCHER:  # which may end the ranks without passing the signal on
        assert_shown(job, f"rank {target}", "KeyboardInterrupt")


def reduce_for_ever(folder):
    world = hpccoll.init()
    shared, private = world.empty(2**20, "float32"), np.zeros(2**20, "float32")
    world.all_reduce(shared, "max")
    report_ready(folder, world.rank)
    while True:
        world.all_reduce(shared, "max")
        world.all_gather(private)


def test_a_rank_killed_in_a_collective_takes_the_job_with_it(tmp_path):
    job, seconds = run_and_signal(2, reduce_for_ever, tmp_path, target=0, number=signal.SIGKILL)
    assert job.status != 0, job
    assert seconds < SOON_SECONDS, job


def fill(path):
    with path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(2**20))


def work_with_little_shared_memory(mebibytes):
    world = hpccoll.init()

    def work():
        with ProcessGroup(world.comm) as group:
            for collective in BASIC_COLLECTIVES:
                check(group, Call(collective, limits.MANY_SEGMENTS_BYTES // 4))
            x = group.empty(mebibytes * 2**20, "uint8")
            x[...] = 1
            assert (group.all_reduce(x) == group.size).all()

    work()  # MPI, too, gets the pages that it needs
    if world.rank == 0:
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            fill(endings.SHARED_MEMORY / "filler")
    world.barrier()
    work()


@pytest.mark.slow
def test_a_small_dev_shm_that_fills_up_is_no_bus_error(rig):
    mebibytes, small = 64, rig.nodes[0]
    remount = small.run("mount", "-o", f"remount,size={mebibytes}m", endings.SHARED_MEMORY)
    assert remount.status == 0, remount
    try:
        with rig.placing(BLOCK):
            job = run_to_the_end(BLOCK.ranks, work_with_little_shared_memory, mebibytes)
    finally:
        small.run("rm", "-f", endings.SHARED_MEMORY / "filler")
    assert_clean(job, BLOCK.ranks)


def leave_a_process():
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.Popen(["sleep", str(LONGER_THAN_ANY_TEST)], start_new_session=True, **quiet)


def leave_a_file(path):
    Path(path).touch()


def test_the_check_notices_what_is_left(monkeypatch, tmp_path):
    monkeypatch.setattr(endings, "DYING_SECONDS", 0)
    monkeypatch.setattr(endings, "SHARED_MEMORY", tmp_path)
    with pytest.raises(AssertionError, match=r"outlived their job.*sleep"):
        run_to_the_end(1, leave_a_process)
    with pytest.raises(AssertionError, match=r"left in .*'segment'"):
        run_to_the_end(1, leave_a_file, str(tmp_path / "segment"))
