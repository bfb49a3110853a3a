"""Ranks that disagree are told so, on both links, and no array is overrun."""

import itertools

import numpy as np
import pytest

import hpccoll
from hpccoll import CollectiveConfig, GroupBrokenError, MismatchError, ProcessGroup
from hpccoll.diagnostics import fingerprints
from support.calls import assert_usable
from support.jobs import assert_finished, in_job

both_links = pytest.mark.parametrize("shared_memory", [True, False])


def ones(count=4, dtype="float32"):
    return np.ones(count, dtype)


def refused(group):
    with pytest.raises(ValueError, match="op"):
        group.all_reduce(ones(), "add")
    group.all_reduce(ones())


def all_reduce(group):
    group.all_reduce(ones())


# What the other ranks do, what the last rank does, and what the error must show.
DISAGREEMENTS = [
    (all_reduce, lambda g: g.all_reduce(ones(2)), ["4 x float32", "2 x float32"]),
    (all_reduce, lambda g: g.all_reduce(ones(0)), ["4 x float32", "0 x float32"]),
    (all_reduce, lambda g: g.all_reduce(ones(4, "int32")), ["4 x float32", "4 x int32"]),
    (all_reduce, lambda g: g.all_reduce(ones(), "max"), ["op=sum", "op=max"]),
    (all_reduce, lambda g: g.broadcast(ones()), ["all_reduce(", "broadcast("]),
    (all_reduce, lambda g: g.barrier(), ["all_reduce(", "barrier()"]),
    (all_reduce, lambda g: g.close(), ["all_reduce(", "close()"]),
    (all_reduce, lambda g: g.split(0), ["all_reduce(", "split()"]),
    (
        lambda g: g.all_reduce_many([(a := ones()), ones(), a]),
        lambda g: g.all_reduce_many([ones(), (b := ones()), b]),
        ["all_reduce_many("],
    ),
    (all_reduce, refused, ["call 3"]),
    (lambda g: g.all_reduce(0), lambda g: g.all_reduce(ones(1)), ["a number", "1 x float32"]),
    (lambda g: g.all_reduce(np.int8(0)), lambda g: g.all_reduce(np.int64(0)), ["int8 and int64"]),
    (
        lambda g: g.all_reduce(ones(), algorithm="ring"),
        lambda g: g.all_reduce(ones(), algorithm="tree"),
        ["algorithm=ring", "algorithm=tree"],
    ),
    (
        lambda g: g.all_to_all(ones((3, 3, 3)), split_axis=1),
        lambda g: g.all_to_all(ones((3, 3, 3)), split_axis=2),
        ["all_to_all(", "counts and shape #"],
    ),
    (
        lambda g: g.all_reduce(1, hpccoll.reduction(max)),
        lambda g: g.all_reduce(1, hpccoll.reduction(min)),
        ["op=reduction(f)"],
    ),
    (  # every rank waits to receive, so no message shows the mismatch
        lambda g: g.broadcast(ones(), root=g.size - 1),
        lambda g: g.broadcast(ones(), root=0),
        ["root=0", "root=2"],
    ),
]


def new_group(**settings):
    """A mismatch that goes unnoticed then fails as a timeout."""
    return ProcessGroup(hpccoll.init().comm, CollectiveConfig(timeout=30, **settings))


def error_of(group, call):
    """Return the mismatch's text. A rank that only sends learns of it when it next waits."""
    try:
        call(group)
        group.barrier()
    except (MismatchError, GroupBrokenError) as error:
        errors = group.comm.allgather(error)
        return next(str(each) for each in errors if isinstance(each, MismatchError))
    pytest.fail("the mismatch went unnoticed")


@both_links
@in_job(3, check=assert_finished)
def test_the_error_shows_each_sides_call(shared_memory):
    for usual, odd, fragments in DISAGREEMENTS:
        group = new_group(shared_memory=shared_memory)
        assert_usable(group)
        message = error_of(group, odd if group.rank == group.size - 1 else usual)
        assert all(fragment in message for fragment in fragments), (fragments, message)
        for later_call in (all_reduce, ProcessGroup.barrier):
            with pytest.raises(GroupBrokenError):
                later_call(group)
        group.close()
    assert_usable(hpccoll.init())


POINT = [("x", "f4"), ("y", "f4")]
DIFFERENT_DTYPES = [
    (POINT, POINT[::-1]),
    (POINT, [("x", "f4"), ("z", "f4")]),
    (POINT, [("x", "f4"), ("y", "i4")]),
    (POINT, {"names": ["x", "y"], "formats": ["f4", "f4"], "offsets": [4, 0]}),
    ([("p", POINT)], [("p", POINT[::-1])]),
    ([("p", POINT, (2, 3))], [("p", POINT, (3, 2))]),
    ([("t", "M8[s]")], [("t", "M8[ms]")]),
    ("m8[s]", "m8[10s]"),
    ("S8", "U2"),
    ("V8", POINT),
]
MOVES = [
    lambda g, x: g.all_gather(x),
    lambda g, x: g.broadcast(x),
    lambda g, x: g.all_to_all(x),
    lambda g, x: g.gather(x, counts="auto"),
    lambda g, x: g.recv(x, 0) if g.rank else g.send(x, 1),
]


@pytest.mark.parametrize("shared_memory", [True, pytest.param(False, marks=pytest.mark.slow)])
@in_job(2, check=assert_finished)
def test_the_error_shows_both_dtypes(shared_memory):
    first, *others = (tuple(map(np.dtype, pair)) for pair in DIFFERENT_DTYPES)
    for move, pair in [*((move, first) for move in MOVES), *zip(itertools.cycle(MOVES), others)]:
        group = new_group(shared_memory=shared_memory)
        x = np.zeros(2, pair[group.rank])
        message = error_of(group, lambda g, move=move, x=x: move(g, x))
        assert all(str(dtype) in message for dtype in pair), message


def look_alikes(make, encode):
    """Return two things that differ, yet give a call the same signature."""
    seen = {}
    for number in itertools.count():
        if (earlier := seen.setdefault(encode(make(number)), number)) != number:
            return make(earlier), make(number)
    return None


@in_job(2, check=assert_finished)
def test_ops_and_dtypes_are_told_apart_by_more_than_the_signature():
    ops = look_alikes(
        lambda cap: hpccoll.reduction(lambda a, b: min(a + b, cap)),
        lambda op: fingerprints.encode("all_reduce", op),
    )
    dtypes = look_alikes(
        lambda number: np.dtype([(f"field{number}", "f8")]),
        lambda dtype: fingerprints.encode("broadcast", dtype=dtype),
    )
    for call in (
        lambda g: g.all_reduce(ones(), ops[g.rank]),
        lambda g: g.all_reduce_many([ones()], ops[g.rank]),
        lambda g: g.reduce_scatter(ones(), ops[g.rank]),
        lambda g: g.plan("all_reduce", ones(), ops[g.rank]),
        lambda g: g.broadcast(np.zeros(2, dtypes[g.rank])),
        lambda g: g.all_gather(np.zeros(2, dtypes[g.rank])),
    ):
        assert "disagree about" in error_of(new_group(), call)


@in_job(2)
def test_records_may_differ_in_byte_order_and_in_how_they_were_spelt():
    world = hpccoll.init()
    swapped = np.dtype([("x", ">f4"), ("y", ">f4")], align=True, metadata={"unit": "m"})
    x = np.array([(world.rank, 5)], swapped if world.rank else POINT)
    assert world.all_gather(x).tolist() == [(0, 5), (1, 5)]


@both_links
@in_job(2, check=assert_finished)
def test_nothing_of_a_mismatched_peer_is_written_anywhere(shared_memory):
    switch = 1000  # elements, between the tree and the ring
    for counts in [(4, 2), (switch - 1, switch), (10, 500_000), (500_000, 400_000)]:
        for name in ("all_reduce", "broadcast"):
            group = new_group(shared_memory=shared_memory, tree_threshold_bytes=4 * switch)
            arena = np.full(3 * max(counts), group.rank + 1, np.float32)
            x = arena[max(counts) :][: counts[group.rank]]
            message = error_of(group, lambda g, name=name, x=x: getattr(g, name)(x))
            assert all(f"{count} x float32" in message for count in counts), message
            assert (arena == group.rank + 1).all()


@both_links
@in_job(2, check=assert_finished)
def test_close_reports_that_every_rank_was_its_own_root(shared_memory):
    group = new_group(shared_memory=shared_memory)
    group.broadcast(ones(), root=group.rank)
    with pytest.raises(MismatchError, match=r"(?s)call 1.*root=0.*root=1"):
        group.close()


@in_job(3, check=assert_finished)
def test_an_exception_that_leaves_the_with_block_is_a_mismatch_for_those_who_wait():
    world = hpccoll.init()
    for shared_memory in (True, False):
        group = new_group(shared_memory=shared_memory)
        if world.rank == 0:
            with pytest.raises(ZeroDivisionError), group:
                raise ZeroDivisionError
        else:
            with pytest.raises(MismatchError, match=r"(?s)close\(\).*all_reduce\("), group:
                all_reduce(group)
        world.comm.Barrier()  # rank 0 waits here, where it answers no questions
