"""Importing, starting, forking, and leaving groups behind."""

import atexit
import contextlib
import gc
import importlib.metadata
import multiprocessing
import os
import sys
import time

import pytest

import hpccoll
from hpccoll import CollectiveConfig, GroupBrokenError, ProcessGroup
from support import launch, memory
from support.calls import Call, assert_equal, assert_usable, check, contribution, use_the_world
from support.jobs import assert_clean, in_job, run_function

pytestmark = pytest.mark.waits

IS_MPICH = any(importlib.metadata.distributions(name="mpich"))


def test_importing_starts_neither_mpi_nor_numba():
    program = (
        "import sys; from hpccoll import *; CollectiveConfig().validate(); print(*sys.modules)"
    )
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


@pytest.mark.parametrize(
    ("count", "forgets_one_in"),
    [(100, None), (100, 1), pytest.param(3000, 5, marks=pytest.mark.slow)],
)
@in_job(2, timeout=300)
def test_groups_come_and_go_without_a_leak(count, forgets_one_in):
    """MPICH runs out of communicators at about 2,000."""
    world = hpccoll.init()

    def churn(times):
        for index in range(times):
            group = world.split(0) if index % 2 else ProcessGroup(world.comm)
            assert group.all_reduce(1) == 2
            if not (world.rank == 0 and forgets_one_in and index % forgets_one_in == 0):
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


@in_job(2)
def test_a_rank_may_close_a_group_long_after_the_others_dropped_it_and_exited():
    group = hpccoll.init().split(0)
    assert_usable(group)
    if group.rank == 0:
        time.sleep(3)  # longer than a hasty exit or a finalization's last step would wait
        group.close()


def use_the_world_at_exit():
    atexit.register(lambda: print(f"<sum {hpccoll.init().all_reduce(1)}>", flush=True))
    assert_usable(hpccoll.init())


def test_an_exit_handler_older_than_the_group_can_use_it():
    """Handlers run newest first, so this one runs after any that hpccoll registers."""
    job = run_function(2, use_the_world_at_exit)
    assert (job.status, job.stderr, job.stdout.count("<sum 2>")) == (0, "", 2), job


def test_init_starts_and_finalizes_mpi_when_mpi4py_is_told_not_to():
    job = run_function(2, use_the_world, env={"MPI4PY_RC_INITIALIZE": "0"})
    assert_clean(job, 2)


@in_job(3)
def test_only_some_ranks_need_finalize_explicitly():
    from mpi4py import MPI

    world = hpccoll.init()
    group = world.split(0)
    assert_usable(group)
    if world.rank == 1:
        MPI.Finalize()
        group.close()


def spare_communicators():
    from mpi4py import MPI

    taken = []
    with contextlib.suppress(MPI.Exception):
        while True:
            taken.append(MPI.COMM_SELF.Dup())
    for comm in taken:
        comm.Free()
    return len(taken)


@pytest.mark.skipif(not IS_MPICH, reason="other MPIs have too many communicators to count")
@in_job(2)
def test_a_group_takes_one_communicator_and_a_subgroup_two():
    """Counting what is left also finds the duplicates that mpi4py makes unasked."""
    world = hpccoll.init()
    spare = spare_communicators()
    with ProcessGroup(world.comm) as group:
        group.empty(1, "int8")
        assert spare - spare_communicators() == 1
    with world.split(0):
        assert spare - spare_communicators() == 2
    assert spare_communicators() == spare
