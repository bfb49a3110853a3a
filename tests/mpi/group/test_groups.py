"""Making, splitting, configuring and closing groups."""

import gc
import pickle
import time

import numpy as np
import pytest
from mpi4py import MPI

from hpccoll import CollectiveConfig, ConfigError, ProcessGroup
from hpccoll.diagnostics.watchdog import FIRST_QUESTION_SECONDS
from hpccoll.schedules import registry
from support.calls import BASIC_COLLECTIVES, Call, assert_usable, check

pytestmark = pytest.mark.mpi


def test_attributes_agree_with_mpi(world):
    node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    assert (world.rank, world.size) == (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)
    assert (world.local_rank, world.local_size) == (node.rank, node.size)
    assert world.num_nodes == world.comm.allreduce(int(node.rank == 0))
    node.Free()


def test_declared_layouts_and_their_subgroups(world, new_group):
    for per_node in (n for n in range(1, world.size + 1) if world.local_size % n == 0):
        with new_group(num_devices=per_node) as group:
            assert (group.node, group.local_rank) == divmod(group.rank, per_node)
            assert (group.num_nodes, group.local_size) == (group.size // per_node, per_node)
            for collective in BASIC_COLLECTIVES:
                check(group, Call(collective, 50_000, root=group.size - 1))
            with group.split(group.local_rank) as across:
                assert (across.num_nodes, across.local_size) == (group.num_nodes, 1)
                assert_usable(across)


def test_a_layout_that_does_not_fit_is_refused(world, new_group):
    with pytest.raises(ConfigError, match="num_devices"):
        new_group(num_devices=world.size + 1)


def test_split_orders_by_key(group):
    members = list(range(group.rank % 2, group.size, 2))[::-1]
    with group.split(group.rank % 2, key=-group.rank) as half:
        assert (half.rank, half.size) == (members.index(group.rank), len(members))
        assert half.comm.allgather(group.rank) == members
        assert half.broadcast(group.rank) == members[0]
        assert half.all_reduce(group.rank) == sum(members)
        assert half.config.shared_memory == group.config.shared_memory


def test_a_subgroups_communicator_outlives_it(world):
    comm = world.split(0).comm
    gc.collect()
    for _ in range(2):  # each of these takes the dropped group's finalization further
        world.split(0).close()
    assert comm.allgather(world.rank) == list(range(world.size))


def test_a_rank_without_a_color_joins_no_group(world):
    rest = world.split(None if world.rank == 0 else 0)
    assert (rest is None) == (world.rank == 0)
    if rest is not None:
        with rest:
            assert rest.all_reduce(1) == world.size - 1


@pytest.mark.mpi(min_size=2)
def test_differing_configs_are_refused_on_every_rank(world, new_group):
    with pytest.raises(ConfigError, match=r"tree_arity is \d on rank \d and \d on rank"):
        new_group(tree_arity=3 if world.rank == 1 else 2)


def test_one_ranks_bad_variable_is_raised_on_every_rank(world, monkeypatch):
    if world.rank == 0:
        monkeypatch.setenv("HPCCOLL_TREE_ARITY", "many")
    with pytest.raises(ConfigError, match=r"(?i)tree_arity"):
        ProcessGroup(world.comm)


@pytest.mark.parametrize(("comm", "error"), [(None, TypeError), (MPI.COMM_NULL, ValueError)])
def test_only_a_live_communicator_makes_a_group(comm, error):
    with pytest.raises(error, match="comm"):
        ProcessGroup(comm)


def test_a_closed_group_refuses_calls_and_closes_again(new_group):
    with new_group() as group:
        assert_usable(group)
    group.close()
    with pytest.raises(ValueError, match="closed"):
        assert_usable(group)


def test_a_group_cannot_be_pickled(world):
    with pytest.raises(TypeError, match="ProcessGroup"):
        pickle.dumps(world)


def test_the_programs_wildcard_receive_never_gets_our_messages(group):
    inbox = np.zeros(1, np.int64)
    request = group.comm.Irecv(inbox, MPI.ANY_SOURCE, MPI.ANY_TAG)
    assert_usable(group)
    group.comm.Send(np.array([42]), group.rank)
    request.Wait()
    assert inbox.tolist() == [42]


def test_no_rank_leaves_a_barrier_before_the_last_has_come(group):
    for algorithm in (None, *registry.names("all_reduce")):
        group.barrier(algorithm=algorithm)  # planning it would make every rank late
        for late in {0, group.size // 2, group.size - 1}:
            time.sleep(0.01 if group.rank == late else 0)
            arrived = time.monotonic()
            group.barrier(algorithm=algorithm)
            left = time.monotonic()
            assert left >= group.comm.allreduce(arrived, MPI.MAX), algorithm


@pytest.mark.mpi(min_size=2)
def test_a_barrier_keeps_the_programs_own_send_moving(group):
    message = np.full(2**23, group.rank, np.uint8)
    request = group.comm.Isend(message, 1) if group.rank == 0 else MPI.REQUEST_NULL
    if group.rank == 1:
        group.comm.Recv(message, 0)
        assert not message.any()
    group.barrier()
    request.Wait()


@pytest.mark.mpi(min_size=2)
def test_a_slow_rank_is_not_a_mismatch(group):
    if group.rank == 1:
        time.sleep(2 * FIRST_QUESTION_SECONDS)
    for count in range(100):  # lets the root run ahead, and leaves questions to be read late
        check(group, Call("broadcast", count % 3))
    assert_usable(group)


@pytest.mark.parametrize("threshold", [None, 3000])
def test_explain_and_the_config_name_the_same_algorithm(new_group, threshold):
    with new_group(tree_threshold_bytes=threshold) as group:
        for nbytes in (0, 2999, 3000, *(2**power for power in range(24))):
            explanation = group.explain("all_reduce", np.empty(nbytes, np.uint8))
            assert explanation.algorithm == group.config.select_all_reduce(nbytes, group.size)
            assert explanation.algorithm in str(explanation)


def test_explain_does_not_communicate(world):
    if world.rank == 0:
        assert world.explain("reduce", 1.0, algorithm="ring").algorithm == "ring"
        with pytest.raises(ValueError, match="name"):
            world.explain("allreduce", 1.0)
    assert_usable(world)


def test_configured_strategies_are_followed(world):
    config = CollectiveConfig(local_all_reduce="ring", local_reduce="tree", local_broadcast="ring")
    with ProcessGroup(world.comm, config) as group:
        chosen = [group.explain(name, 1.0).algorithm for name in BASIC_COLLECTIVES]
    assert chosen == ["ring", "tree", "ring"]
