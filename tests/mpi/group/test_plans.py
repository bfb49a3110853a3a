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


@pytest.mark.parametrize(("is_available", "times"), [(True, 0), (False, 2)])
def test_calls_are_queued_only_where_post_cannot_read_arrays(
    new_group, monkeypatch, general_calls, is_available, times
):
    if not is_available:
        monkeypatch.setattr(program_cache, "array_header_is_as_expected", lambda: False)
    with new_group() as group:
        for collective in BASIC_COLLECTIVES:
            check(group, Call(collective, 100_000))
    assert general_calls == [name for name in BASIC_COLLECTIVES for _ in range(times)]


def test_ranks_may_take_different_paths(new_group, monkeypatch, world):
    monkeypatch.setattr(program_cache, "array_header_is_as_expected", lambda: world.rank % 2)
    with new_group(tree_threshold_bytes=3000) as group:
        # One size class, with a switch of algorithm inside it.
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
