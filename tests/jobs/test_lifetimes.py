"""Importing, starting, forking, and leaving groups behind."""

import gc
import multiprocessing
import os
import sys

import pytest

import hpccoll
from hpccoll import CollectiveConfig, GroupBrokenError, ProcessGroup
from support import launch, memory
from support.calls import Call, assert_equal, assert_usable, check, contribution
from support.jobs import in_job


def test_importing_starts_neither_mpi_nor_numba():
    program = "import sys, hpccoll; hpccoll.CollectiveConfig().validate(); print(*sys.modules)"
    modules = set(launch.run([sys.executable, "-c", program]).stdout.split())
    assert "hpccoll" in modules
    assert not modules & {"mpi4py.MPI", "numba", "llvmlite", "cupy", "torch"}


@in_job(2)
def test_only_init_changes_the_process_and_it_returns_one_world():
    from mpi4py import MPI

    hook = sys.excepthook
    ProcessGroup(MPI.COMM_WORLD).close()
    assert sys.excepthook is hook
    world = hpccoll.init()
    assert hpccoll.init() is world
    with pytest.warns(UserWarning, match="config is not used"):
        assert hpccoll.init(CollectiveConfig(tree_arity=3)) is world


@in_job(2, env={"HPCCOLL_NUM_DEVICES": "1", "HPCCOLL_TREE_ARITY": "3"})
def test_a_layout_from_the_environment_applies_only_to_init():
    world = hpccoll.init()
    with ProcessGroup(world.comm) as group:
        assert (world.num_nodes, group.num_nodes) == (2, 1)
        assert world.config.tree_arity == group.config.tree_arity == 3


def test_processes_that_are_each_alone_are_a_launch_error():
    program = "import hpccoll; hpccoll.init()"
    job = launch.run([sys.executable, "-c", program], env={"SLURM_STEP_NUM_TASKS": "4"})
    assert "LaunchError: srun started 4 processes" in job.stderr, job


@in_job(2)
def test_a_forked_child_that_exits_leaves_its_parent_unharmed():
    world = hpccoll.init()
    x = world.empty(100_000, "float32")
    x[...] = values = contribution(world.rank, x.size, "float32")
    assert_usable(world)
    if world.rank == 0:
        if (child := os.fork()) == 0:
            with pytest.raises(GroupBrokenError, match="forked"):
                assert_usable(world)
            del x
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert_equal(x, values)
    assert_usable(world)
    with ProcessGroup(world.comm, CollectiveConfig(shared_memory=False)) as group:
        check(group, Call("all_reduce", 100_000))


def default_arity():
    return CollectiveConfig().tree_arity


@in_job(2)
def test_multiprocessing_children_leave_their_parent_unharmed():
    world = hpccoll.init()
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply(default_arity) == default_arity()
        assert_usable(world)


def holdings():
    gc.collect()
    return len(os.listdir("/proc/self/fd")), len(memory.shared_mappings())


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("one_rank_forgets", [False, True])
@in_job(2, timeout=300)
def test_groups_come_and_go_without_a_leak(count, one_rank_forgets):
    """MPICH runs out of communicators at about 2,000."""
    world = hpccoll.init()

    def churn(times):
        for index in range(times):
            group = world.split(0) if index % 2 else ProcessGroup(world.comm)
            assert group.all_reduce(1) == 2
            if not (one_rank_forgets and world.rank == 0):
                group.close()
            del group

    churn(50)
    held, resident = holdings(), memory.resident_bytes()
    churn(count)
    assert holdings() == held
    assert memory.resident_bytes() - resident < 16 * 2**20


KEPT_UNTIL_EXIT = []


@in_job(3)
def test_a_job_may_end_with_groups_open_forgotten_or_half_closed():
    world = hpccoll.init()
    for shared_memory in (True, False):
        config = CollectiveConfig(shared_memory=shared_memory)
        KEPT_UNTIL_EXIT.append(ProcessGroup(world.comm, config))
        assert_usable(KEPT_UNTIL_EXIT[-1])
        assert_usable(ProcessGroup(world.comm, config))
        group = ProcessGroup(world.comm, config)
        assert_usable(group)
        if world.rank != 0:
            group.close()
        del group
