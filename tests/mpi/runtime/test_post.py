"""Every collective of `post`, in every form of call, against NumPy."""

import array
import gc
import random
import sys
import time

import numpy as np
import pytest

from hpccoll.native.post_layout import Form
from hpccoll.planning.assembler import STREAM_OUTPUT_FROM_BYTES
from hpccoll.runtime.post import CALLS
from hpccoll.schedules import registry
from hpccoll.schedules.collectives import COLLECTIVES
from support.calls import python_calls_in

pytestmark = pytest.mark.mpi

PUBLIC = list(COLLECTIVES)
HANDFUL = 6
MANY_CALLS = 96
LONGEST = (9, 9, 9, 3000)  # rows, of which each call draws one


class Subclass(np.ndarray):
    pass


def strided(values):
    memory = np.full([2 * length + 1 for length in values.shape[::-1]], -1, values.dtype).T
    view = memory[(slice(-2, None, -2),) * values.ndim] if values.size else values.copy()
    view[...] = values
    return view


def with_buffer_protocol(values):
    if not values.size:
        return values.copy()
    return memoryview(array.array("q", values.ravel())).cast("B").cast("q", values.shape)


def tensor(values):
    return pytest.importorskip("torch").tensor(values)


ARRAYS = {
    "contiguous": np.copy,
    "strided": strided,
    "subclass": lambda values: values.copy().view(Subclass),
    "buffer": with_buffer_protocol,
    "torch": tensor,
}
MODES = {
    "blocking": lambda group, name, x, options: lambda: getattr(group, name)(x, **options),
    "async": lambda group, name, x, options: (
        lambda: getattr(group, name)(x, async_op=True, **options).wait()
    ),
    "planned": lambda group, name, x, options: group.plan(name, x, **options).run,
}


def draw_call(dice, name, rank, size, longest):
    """Return this rank's input, the keywords, and its result. All ranks draw the same."""
    form, options, root = CALLS[name].form, {}, dice.randrange(size)
    if name in ("reduce", "broadcast", "gather", "scatter"):
        options["root"] = root
    if dice.random() < 0.5:
        options["algorithm"] = dice.choice(registry.names(name))
    row_shape = dice.choice([(), (3,), (2, 4)])
    has_counts = dice.random() < 0.6
    kind_of_counts = dice.choice([list, tuple, np.array, np.int32])

    def lengths():
        return [dice.randrange(longest) for _ in range(size)]

    def values(*shape):
        return np.random.default_rng(dice.randrange(2**32)).integers(-99, 99, shape, np.longlong)

    def cut(whole, counts, axis=0):
        return np.split(whole, np.cumsum(counts)[:-1], axis)

    counts = lengths() if has_counts else [dice.randrange(longest)] * size
    if form == Form.ELEMENTS:
        xs = [values(counts[0], *row_shape) for _ in range(size)]
        stop = {"scan": rank + 1, "exclusive_scan": rank}.get(name, size)
        result = xs[root] if name == "broadcast" else sum(xs[:stop], np.zeros_like(xs[0]))
        return xs[rank], options, None if name == "reduce" and rank != root else result
    if form == Form.JOIN:
        xs = [values(count, *row_shape) for count in counts]
        if has_counts:
            options["counts"] = dice.choice(["auto", kind_of_counts(counts)])
        return xs[rank], options, None if name == "gather" and rank != root else np.concatenate(xs)
    if form != Form.TRANSPOSE:
        xs = [values(sum(counts), *row_shape) for _ in range(size)]
        if has_counts and (name != "scatter" or dice.random() < 0.5 or rank == root):
            options["counts"] = kind_of_counts(counts)
        whole = xs[root] if name == "scatter" else sum(xs)
        return xs[rank], options, cut(whole, counts)[rank]

    ndim = 1 + len(row_shape)
    split, concat = dice.randrange(ndim), dice.randrange(ndim)
    xs, pieces = [], []
    for own_length in lengths():
        counts = lengths() if has_counts and split == concat else counts
        shape = [2, *row_shape]
        shape[concat] = own_length % 7
        shape[split] = sum(counts)
        xs.append((values(*shape), counts))
        pieces.append(cut(xs[-1][0], counts, split)[rank])
    options |= {"split_axis": split, "concat_axis": concat - ndim}
    if has_counts:
        options["send_counts"] = kind_of_counts(xs[rank][1])
    if dice.random() < 0.5:
        options["recv_counts"] = kind_of_counts([piece.shape[concat] for piece in pieces])
    return xs[rank][0], options, np.concatenate(pieces, concat)


def check_calls(group, name, mode, make, repeats, longest=9, around=lambda call: call()):
    dice = random.Random(f"{name} {mode}")
    for _ in range(repeats):
        values, options, expected = draw_call(dice, name, group.rank, group.size, longest)
        x = make(values)
        has_out = dice.random() < 0.5 and name != "broadcast"
        if has_out and expected is not None:
            options["out"] = make(np.full_like(expected, 77))
        if name == "exclusive_scan":
            options["exclusive"] = True
        result = around(MODES[mode](group, name.removeprefix("exclusive_"), x, options))
        if expected is None:
            assert result is None
            continue
        assert np.array_equal(np.asarray(result), expected), options
        assert result is options.get("out", x if CALLS[name].form == Form.ELEMENTS else result)
        if result is not x:
            assert np.array_equal(np.asarray(x), values)


@pytest.mark.parametrize("kind", ARRAYS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PUBLIC)
def test_every_form_of_call(world, name, mode, kind):
    check_calls(world, name, mode, ARRAYS[kind], repeats=10)


@pytest.mark.parametrize("name", PUBLIC)
def test_arrays_too_long_for_the_staging_buffers(group, name):
    check_calls(group, name, "blocking", strided, repeats=4, longest=30_000)


def swapped(values):
    return strided(values.astype(values.dtype.newbyteorder()))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.parametrize("parity", [0, 1])
def test_a_declined_call_meets_one_that_is_not(world, name, mode, parity):
    check_calls(world, name, mode, swapped if world.rank % 2 == parity else strided, repeats=8)


@pytest.mark.parametrize("name", PUBLIC)
def test_python_can_take_over_at_any_wait(world, name):
    def late_on_one_rank(call):
        if world.rank == world.size - 1:
            time.sleep(0.002)  # far longer than a call that is only started waits
        return call()

    check_calls(world, name, "async", strided, repeats=20, around=late_on_one_rank)


@pytest.mark.parametrize("kind", ARRAYS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PUBLIC)
def test_a_warm_call_makes_a_handful_of_python_calls(alone, name, mode, kind):
    def counting(call):
        result, calls = python_calls_in(call)
        assert len(calls) <= HANDFUL, calls
        return result

    program_cache_of(alone).clear()
    check_calls(alone, name, mode, ARRAYS[kind], repeats=6)
    check_calls(alone, name, mode, ARRAYS[kind], repeats=6, around=counting)


def program_cache_of(group):
    return group._state.endpoint.program_cache


def test_calls_keep_no_references(world):
    x, out, counts = strided(np.ones((world.size, 3))), np.ones((world.size, 3)), [1] * world.size
    foreign = with_buffer_protocol(np.ones(4, np.longlong))

    def make_calls():
        world.all_reduce(x, "max", out=out)
        world.all_to_all(x, send_counts=counts, return_counts=True, async_op=True).wait()
        world.all_gather(foreign, counts="auto")
        world.scatter(x, counts=counts)
        with pytest.raises(ValueError, match="op"):
            world.all_reduce(x, "no such op")

    def references():
        gc.collect()
        return [sys.getrefcount(each) for each in (x, out, counts, foreign)]

    make_calls()
    before, blocks = references(), sys.getallocatedblocks()
    dtype_references = sys.getrefcount(x.dtype)
    for _ in range(repeats := 200):
        make_calls()
    assert references() == before
    assert abs(sys.getrefcount(x.dtype) - dtype_references) < repeats  # which others use too
    assert sys.getallocatedblocks() - blocks < repeats


@pytest.fixture(params=[None, MANY_CALLS // 2], ids=["in post", "half handed over"])
def hand_over_at(request):
    return request.param


@pytest.mark.parametrize("kind", ARRAYS)
@pytest.mark.parametrize("is_late", [False, True])
def test_requests_queue_behind_unfinished_ones(world, kind, is_late, hand_over_at):
    """Their counts are overwritten at once."""
    dice, started = random.Random(kind), []
    if is_late and world.rank == 0:
        time.sleep(0.01)
    for index in range(MANY_CALLS):
        if index == hand_over_at:
            world._state.endpoint.queues.take_posted()
        name = dice.choice(PUBLIC)
        values, options, expected = draw_call(
            dice, name, world.rank, world.size, dice.choice(LONGEST)
        )
        if name == "exclusive_scan":
            options["exclusive"] = True
        method = getattr(world, name.removeprefix("exclusive_"))
        started.append((method(ARRAYS[kind](values), async_op=True, **options), expected))
        for counts in options.values():
            if isinstance(counts, list | np.ndarray):
                counts[:] = [-1] * world.size
    random.Random(world.rank).shuffle(started)
    for work, expected in started:
        result = work.wait()
        assert result is None if expected is None else np.array_equal(np.asarray(result), expected)


def test_a_queued_request_reads_what_the_one_before_has_written(world):
    x = strided(np.ones((3, 2)))
    if world.rank == 0:
        time.sleep(0.002)
    works = [world.all_reduce(x, async_op=True), world.all_reduce_many([x], async_op=True)]
    assert (world.all_gather(x) == world.size**2).all()
    assert all(work.done() for work in works)


@pytest.mark.parametrize("kind", ARRAYS)
def test_messages_keep_their_order_in_every_form(group, kind, hand_over_at):
    dice, make = random.Random(kind), ARRAYS[kind]
    following, preceding = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    started = []
    for index in range(MANY_CALLS):
        if index == hand_over_at:
            group._state.endpoint.queues.take_posted()
        shape, tag = (dice.randrange(dice.choice(LONGEST)), 3), dice.randrange(3)
        x, expected = (
            np.full(shape, 1000 * r + index, np.longlong) for r in (group.rank, preceding)
        )
        out = None if dice.random() < 0.3 else make(np.zeros_like(x))
        if dice.random() < 0.2:
            assert np.array_equal(
                group.sendrecv(make(x), following, out, preceding, tag=tag), expected
            )
            continue
        started.append((group.recv(out, preceding, tag=tag, async_op=True), expected))
        started.append((group.send(make(x), following, tag=tag, async_op=True), None))
    random.Random(group.rank).shuffle(started)
    for work, expected in started:
        result = work.wait()
        assert result is None if expected is None else np.array_equal(result, expected)


def test_warm_messages_buckets_and_queued_calls_make_a_handful_of_python_calls(alone):
    x, out, others = strided(np.ones((4, 2))), strided(np.zeros((4, 2))), [np.ones(3), np.ones(5)]
    receives = []
    calls = [
        lambda: receives.append(alone.recv(out, 0, async_op=True)),
        lambda: alone.all_reduce(x, async_op=True).wait(),
        lambda: alone.send(x, 0),
        lambda: receives.pop().wait(),
        lambda: alone.sendrecv(x, 0, None, 0),
        lambda: alone.send(x, None),
        lambda: alone.all_reduce_many([x, *others]),
    ]
    # The progress thread takes over whatever it finds unfinished, which is rare.
    counts = [[len(python_calls_in(call)[1]) for call in calls] for _ in range(9)]
    assert np.median(counts, axis=0).max() <= HANDFUL
    assert (out == 1).all()


@pytest.mark.parametrize("name", ["broadcast", "all_gather", "scatter", "all_to_all"])
def test_elements_of_no_bytes_are_counted(world, name):
    x = np.zeros(2 * world.size, np.dtype([]))
    rows = {"all_gather": len(x) * world.size, "scatter": 2}.get(name, len(x))
    assert getattr(world, name)(x).shape == (rows,)


def test_a_group_that_was_left_with_a_call_unfinished_is_closed_only_once(new_group, world):
    for _ in range(3):
        with pytest.raises(KeyError), new_group() as group:  # noqa: PT012
            time.sleep(0.01 * world.rank)
            work = group.all_reduce(np.ones(4), async_op=True)
            raise KeyError
        group.close()
        assert (work.wait() == world.size).all()
    new_group().close()


@pytest.mark.parametrize("run_bytes", [255, 256, 1001])
def test_short_runs_of_a_long_transpose_go_past_the_cache(world, run_bytes):
    rows = STREAM_OUTPUT_FROM_BYTES // run_bytes + 1
    shape = (world.size * rows, world.size * run_bytes)
    whole = np.random.default_rng(run_bytes).integers(256, size=shape, dtype=np.uint8)
    own_rows = np.split(whole, world.size)[world.rank]
    columns = world.all_to_all(own_rows, split_axis=1, concat_axis=0)
    assert np.array_equal(columns, np.split(whole, world.size, axis=1)[world.rank])
    assert np.array_equal(world.all_to_all(columns, split_axis=0, concat_axis=1), own_rows)
