"""Messages between two ranks. They go round a ring, in which a lone rank is its own peer."""

import random

import numpy as np
import pytest

from hpccoll.native.layout import EAGER_HEADER_PAYLOAD_BYTES
from hpccoll.native.message_layout import MESSAGE_FIFO_SLOTS, RING_CAPACITY, RING_CHUNK_BYTES, RINGS
from support import layouts, limits
from support.calls import assert_equal, assert_usable, contribution
from support.guards import assert_guards_intact, guarded

pytestmark = pytest.mark.mpi

LONG = 100_000


@pytest.fixture
def after(world):
    return (world.rank + 1) % world.size


@pytest.fixture
def before(world):
    return (world.rank - 1) % world.size


def message(rank, shape, seed=0):
    return contribution(rank, shape, "int32", seed)


@pytest.mark.parametrize("tag", [0, 9])
def test_messages_of_any_length(group, before, after, tag, monkeypatch):
    piece = 64 * 1024
    monkeypatch.setattr(group._state.endpoint.point_to_point.context, "piece_bytes", piece)
    lengths = [
        EAGER_HEADER_PAYLOAD_BYTES,
        RING_CHUNK_BYTES,
        piece,
        RING_CAPACITY,
        3 * RING_CAPACITY,
    ]
    for count in (*range(70), *limits.counts_around(lengths, 4)):
        for async_op in (False, True):
            x, out = message(group.rank, count), guarded(np.zeros(count, "int32"))
            result = group.sendrecv(x, after, out, before, tag=tag, async_op=async_op)
            assert (result.wait() if async_op else result) is out
            assert_equal(out, message(before, count))
            assert_guards_intact(out)


def test_short_sends_do_not_wait_for_their_receiver_and_keep_their_order(group, before, after):
    if group.size == 1:
        pytest.skip("MPICH does not buffer a message from a rank to itself")
    counts = [1, 100, 0, 400] * (MESSAGE_FIFO_SLOTS + RINGS)
    for _ in range(2):
        for seed, count in enumerate(counts):
            group.send(message(group.rank, count, seed), after)
        for seed, count in enumerate(counts):
            assert_equal(group.recv(np.zeros(count, "int32"), before), message(before, count, seed))


def test_each_end_chooses_its_own_way_of_making_a_call(group, before, after):
    shared, own = random.Random(0), random.Random(group.rank)
    sends_first = group.rank == 0
    for seed in range(150):
        count, tag = shared.choice([0, 3, 300, 5000, LONG]), shared.choice([0, 0, 1])
        dtype = shared.choice(["int32", "int32", "i1,f8"])
        x = own.choice(layouts.LAYOUTS)(contribution(group.rank, (count, 1), dtype, seed))
        out = own.choice([None, np.zeros((count, 1), dtype)])
        async_op = own.random() < 0.3 or group.size == 1
        work = group.send(x, after, tag=tag, async_op=async_op) if sends_first else None
        received = group.recv(out, before, tag=tag)
        work = work if sends_first else group.send(x, after, tag=tag, async_op=async_op)
        assert not async_op or work.wait() is None
        np.testing.assert_array_equal(received, contribution(before, (count, 1), dtype, seed))


@pytest.mark.parametrize("count", [1, RING_CAPACITY // 4, LONG])
@pytest.mark.parametrize("dtype", ["int32", "i2,i2"])
def test_an_async_send_arrives_while_its_sender_is_away(world, count, dtype):
    if world.size == 1 or "single copy" not in str(world.explain("barrier")):
        pytest.skip("it then depends on the MPI")
    x = contribution(0, count, dtype)
    work = world.send(x, 1, async_op=True) if world.rank == 0 else None
    if world.rank == 1:
        np.testing.assert_array_equal(world.recv(None, 0), x)
    world.comm.Barrier()
    assert work is None or work.done()


def test_an_async_receive_pulls_what_a_blocking_send_began_to_ring(world):
    if world.size == 1 or "single copy" not in str(world.explain("barrier")):
        pytest.skip("it then depends on the MPI")
    x = message(0, 4 * RING_CAPACITY)
    if world.rank == 0:
        world.send(x, 1)
    if world.rank == 1:
        work = world.recv(None, 0, async_op=True)
        while not work.done():
            pass
        assert_equal(work.wait(), x)


@pytest.mark.parametrize("rows", [2, LONG])
def test_elements_match_by_index(world, before, after, rows):
    for sent, received in zip(layouts.LAYOUTS, reversed(layouts.LAYOUTS), strict=True):
        out = received(np.zeros((rows, 3), "int32"))
        world.sendrecv(sent(message(world.rank, (rows, 3))), after, out, before)
        assert_equal(out, message(before, (rows, 3)))


@pytest.mark.parametrize("shape", [(), (1, 0, 2), (2, 3), (LONG, 2)])
@pytest.mark.parametrize("dtype", ["float16", "i1,f8"])
def test_none_allocates_what_was_sent(world, before, after, shape, dtype):
    sending = world.send(contribution(world.rank, shape, dtype), after, async_op=True)
    np.testing.assert_array_equal(
        world.recv(None, before), contribution(before, shape, dtype), strict=True
    )
    assert sending.wait() is None


def test_tensors_and_scalars(world, before, after):
    assert world.sendrecv(world.rank + 0.5, after, None, before) == before + 0.5
    torch = pytest.importorskip("torch")
    received = world.sendrecv(torch.full((3,), world.rank).bfloat16(), after, None, before)
    assert (received.dtype, received.tolist()) == (torch.bfloat16, [before] * 3)


def test_order_is_kept_per_tag_and_tags_overtake_each_other(world, before, after):
    tags, counts = (0, 5, 32767), (LONG, 1, 0, LONG + 1, 2)
    sends = [
        world.send(message(world.rank, count, tag), after, tag=tag, async_op=True)
        for tag in tags
        for count in counts
    ]
    assert_usable(world)  # collectives pass them by
    for tag in reversed(tags):
        receives = [world.recv(None, before, tag=tag, async_op=True) for _ in counts]
        for count, work in reversed(list(zip(counts, receives, strict=True))):
            assert_equal(work.wait(), message(before, count, tag))
    assert [work.wait() for work in sends] == [None] * len(sends)


def test_a_none_peer_is_skipped(world):
    before = world.rank - 1 if world.rank else None
    after = world.rank + 1 if world.rank + 1 < world.size else None
    x = np.zeros(LONG)
    assert world.recv(x, before) is x
    world.send(x + 1, after)
    assert (x == world.rank).all()
    out = np.full(LONG, -1.0)
    assert world.sendrecv(x, after, out, before, async_op=True).wait() is out
    assert (out == world.rank - 1).all()


def test_bad_arguments_are_refused_and_take_no_number(world, before, after):
    x = np.ones(4)
    refusals = [
        (ValueError, "dest", lambda: world.send(x, world.size)),
        (ValueError, "source", lambda: world.recv(x, -1)),
        (ValueError, "tag", lambda: world.send(x, after, tag=32768)),
        (ValueError, "tag", lambda: world.recv(x, before, tag=-1)),
        (TypeError, "dest", lambda: world.sendrecv(x, 0.0, None, before)),
        (TypeError, "Python objects", lambda: world.send(x.astype(object), after)),
        (ValueError, "read-only", lambda: world.recv(bytes(4), before)),
        (ValueError, "overlaps", lambda: world.sendrecv(x[:3], after, x[1:], before)),
    ]
    for kind, words, call in refusals if world.rank == 0 else ():
        with pytest.raises(kind, match=words):
            call()
    assert world.sendrecv(world.rank, after, None, before) == before
    assert_usable(world)
