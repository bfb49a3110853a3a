"""The compiled entry, and the bounds on what a group keeps."""

import gc
import tracemalloc

import numpy as np
import pytest

from hpccoll.group.calls.dispatch import Dispatcher
from hpccoll.planning import planner
from hpccoll.planning.assembler import AssembledProgram
from hpccoll.runtime import program_cache
from support import memory
from support.calls import BASIC_ALGORITHMS, BASIC_COLLECTIVES, Call, check

pytestmark = pytest.mark.mpi

MIB = 2**20


@pytest.fixture
def general_calls(monkeypatch):
    """The collectives that have taken the general path."""
    seen, submit = [], Dispatcher.submit

    def spy(self, recipe, arguments, **keywords):
        seen.append(arguments.collective)
        return submit(self, recipe, arguments, **keywords)

    monkeypatch.setattr(Dispatcher, "submit", spy)
    return seen


def test_a_miss_is_planned_and_not_made_a_job(new_group, general_calls):
    with new_group() as group:
        for collective in BASIC_COLLECTIVES:
            check(group, Call(collective, 100_000))
        for number in (1.5, 3, True, 2j, np.float64(2), np.int32(4)):
            assert group.all_reduce(number) == number * group.size
    assert general_calls == []


def test_a_size_class_may_have_two_algorithms(new_group):
    with new_group(tree_threshold_bytes=3000) as group:
        for count in (749, 750, 600, 1000, 749):
            check(group, Call("all_reduce", count))


def test_a_root_that_changes_in_place_is_read_on_every_call(world):
    root = np.array(0)
    for rank in [*range(world.size)] * 2:
        root[...] = rank
        assert world.broadcast(np.full(4, world.rank), root=root).tolist() == [rank] * 4
        assert (world.reduce(np.ones(4), root=root) is not None) == (world.rank == rank)


def live_programs():
    gc.collect()
    return sum(type(thing) is AssembledProgram for thing in gc.get_objects())


def test_plans_are_forgotten_and_made_again(new_group, monkeypatch):
    most = 4
    monkeypatch.setattr(planner, "MOST_ENTRIES", most)
    monkeypatch.setattr(program_cache, "MOST_CACHED_PROGRAMS", most)
    with new_group() as group:
        before = live_programs()
        for entry in BASIC_ALGORITHMS * 2:
            check(group, Call(entry.collective, 100, algorithm=entry.name))
        assert live_programs() - before <= 2 * most


@pytest.mark.parametrize("shared_memory", [True, False])
def test_buffers_stay_under_16_mib_a_rank(new_group, shared_memory):
    x = np.zeros(32 * MIB // 4, np.float32)
    mapped_before = memory.shared_mappings()
    with new_group(shared_memory=shared_memory) as warm_up:  # compiling would count as buffers
        check(warm_up, Call("all_reduce", 1))
    tracemalloc.start()
    with new_group(shared_memory=shared_memory) as group:
        for collective in BASIC_COLLECTIVES:
            for count in (1000, 100_000, x.size):
                getattr(group, collective)(x[:count])
        _, private = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        mappings = memory.shared_mappings().items()
        shared = sum(size for start, (size, _) in mappings if start not in mapped_before)
        assert private + shared / group.local_size < 16 * MIB
