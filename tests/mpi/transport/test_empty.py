"""Arrays from `empty()`, which peers read and write where they lie."""

import numpy as np
import pytest

from hpccoll.native.layout import STAGING_BYTES
from hpccoll.planning.assembler import CHANNELS_ON_ONE_LINK, SHARED_MESSAGE_BYTES, WINDOW_FROM_BYTES
from support import limits, memory
from support.calls import BASIC_ALGORITHMS, Call, assert_equal, check, contribution, reduction
from support.layouts import plain

pytestmark = pytest.mark.mpi

COUNT = max(limits.SEGMENT_BYTES) // 4 + 1001


def placed_in(array, offset=0):
    def layout(values):
        view = array[offset : offset + values.size]
        view[...] = values
        return view

    return layout


def test_shapes_may_differ_by_rank(group):
    x = group.empty((group.rank, 3), "int16")
    x[...] = group.rank
    group.barrier()
    assert (type(x), x.dtype, x.flags.c_contiguous) == (np.ndarray, np.int16, True)
    assert x.tolist() == [[group.rank] * 3] * group.rank


@pytest.mark.parametrize("shared_memory", [True, False])
def test_it_is_shared_only_where_that_is_wanted_and_useful(new_group, shared_memory):
    with new_group(shared_memory=shared_memory) as group:
        assert memory.is_shared(group.empty(10, "int8")) == (shared_memory and group.size > 1)


@pytest.mark.parametrize("ordinary", ["none", "odd ranks", "x", "out"])
def test_every_algorithm_on_views_mixed_with_ordinary_arrays(group, ordinary):
    x_layout, out_layout = (
        placed_in(group.empty(COUNT + group.rank, "float32"), offset=group.rank) for _ in range(2)
    )
    if ordinary == "odd ranks" and group.rank % 2:
        x_layout = out_layout = plain
    layouts = {"x": [(plain, out_layout)], "out": [(x_layout, plain)]}.get(
        ordinary, [(x_layout, None), (x_layout, out_layout)]
    )
    for count in (3, WINDOW_FROM_BYTES // 4, COUNT):
        for entry in BASIC_ALGORITHMS:
            for pair in layouts:
                root = group.size - 1
                check(
                    group, Call(entry.collective, count, "float32", "sum", root, entry.name, *pair)
                )


@pytest.mark.parametrize("ordinary", ["none", "the last rank's", "the last rank's out"])
def test_all_ranks_lengthen_their_segments_or_none_does(world, ordinary):
    """The lengths end within the first segments, and just after them or a long one."""
    first = CHANNELS_ON_ONE_LINK * SHARED_MESSAGE_BYTES * world.size // 4
    long = STAGING_BYTES // 4
    counts = [first - 1, first, first + 1, first + long + 3, first + 2 * long + 1500]
    x_layout, out_layout = (placed_in(world.empty(max(counts), "float32")) for _ in range(2))
    if world.rank == world.size - 1 and ordinary != "none":
        x_layout, out_layout = (x_layout, plain) if "out" in ordinary else (plain, None)
    elif world.rank == 0:
        out_layout = None
    for count in counts:
        layouts = {"x_layout": x_layout, "out_layout": out_layout}
        check(world, Call("all_reduce", count, algorithm="two_shot", **layouts))
        check(world, Call("broadcast", count, x_layout=x_layout))


@pytest.mark.mpi(min_size=2)
def test_it_takes_fewer_segments_and_gives_the_same_bits(world):
    engine = world._state.endpoint.host.state
    ordinary = np.random.default_rng(world.rank).standard_normal(4 * COUNT, np.float32)
    shared = placed_in(world.empty(ordinary.size, "float32"))(ordinary)
    instructions = []
    for x in (ordinary, shared):
        before = engine.progress
        world.all_reduce(x, algorithm="two_shot")
        instructions.append(engine.progress - before)
    assert_equal(shared, ordinary)
    is_lengthened = SHARED_MESSAGE_BYTES * world.size < STAGING_BYTES
    assert (instructions[1] < instructions[0]) == is_lengthened
    explanation = str(world.explain("all_reduce", shared, algorithm="two_shot"))
    assert (f"later ones up to {STAGING_BYTES} bytes if all arrays" in explanation) == is_lengthened


def test_it_serves_subgroups_and_parents(world):
    with world.split(world.rank % 2) as half:
        for maker, user in ((world, half), (half, world)):
            layout = placed_in(maker.empty(COUNT, "float32"))
            check(user, Call("all_reduce", COUNT, x_layout=layout))


def test_it_outlives_its_group(world, new_group):
    with new_group() as group:
        x = group.empty(COUNT, "float32")
        x[...] = contribution(world.rank, COUNT, "float32")
    del group
    assert_equal(world.all_reduce(x), reduction("sum", world.size, COUNT, "float32"))


def test_one_rank_may_drop_it_while_the_others_use_theirs(world):
    layout = placed_in(world.empty(COUNT, "float32"))
    if world.rank == 0:
        layout = plain
    later = world.empty(COUNT, "float32")  # would take over the first one's slot, were that free
    later[...] = 7
    check(world, Call("all_reduce", COUNT, x_layout=layout))
    assert (later == 7).all()


@pytest.mark.mpi(min_size=2)
def test_dropping_it_gives_the_memory_back(world):
    x = world.empty(2**23, "uint8")
    x[...] = 1
    held = memory.resident_bytes()
    del x
    assert held - memory.resident_bytes() > 2**22

    counts = []
    for _ in range(5):
        world.empty(100, "uint8")
        counts.append(len(memory.shared_mappings()))
    assert counts[-1] <= counts[0]
