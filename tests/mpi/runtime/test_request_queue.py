"""Many requests at once, in one queue or in a queue each."""

import random
import time
import tracemalloc

import numpy as np
import pytest

from hpccoll.native.message_layout import LAST_TAG
from hpccoll.native.post_layout import HEAD_BUCKETS, HEADS_PER_TURN, MOST_POSTED
from support.calls import python_calls_in

pytestmark = pytest.mark.mpi

MANY = 20 * HEADS_PER_TURN
LONG = 2**17  # doubles: a send of so many ends only when it is received


def neighbours(group):
    return (group.rank + 1) % group.size, (group.rank - 1) % group.size


@pytest.mark.parametrize("pause", [0, 0.06], ids=["attended", "handed over"])
@pytest.mark.parametrize("seed", range(3))
def test_each_queue_keeps_its_order_among_many(group, seed, pause):
    """Tags that are `HEAD_BUCKETS` apart share a bucket of the hash table."""
    dice, (following, preceding) = random.Random(seed), neighbours(group)
    tags = [tag for first in range(8) for tag in range(first, LAST_TAG, HEAD_BUCKETS)]
    drawn = dice.choices(tags, k=MANY)
    started = [
        (group.recv(None, preceding, tag=tag, async_op=True), [i]) for i, tag in enumerate(drawn)
    ]
    time.sleep(pause * (group.rank % 2))
    by_tag = sorted(enumerate(drawn), key=lambda pair: -pair[1])
    for index, tag in by_tag:
        started.append((group.send(np.array([index]), following, tag=tag, async_op=True), None))
        if dice.random() < 0.2:
            total = group.all_reduce(np.array([index]), async_op=True)
            started.append((total, [index * group.size]))
        if dice.random() < 0.2:
            x = np.array([-index])
            swap = group.sendrecv(x, following, None, preceding, tag=MANY + index, async_op=True)
            started.append((swap, [-index]))
    random.Random(group.rank).shuffle(started)
    for work, expected in started:
        assert work.wait() is None if expected is None else work.wait().tolist() == expected


@pytest.mark.parametrize("how", ["wait", "done", "sleep"])
def test_a_peer_is_served_whichever_queue_it_needs(group, how):
    """Rank 0 asks for the fourth message, while rank 1 blocks in each of those before it."""
    if group.size == 1:
        pytest.skip("it takes two ranks")
    tags = random.Random(how).sample(range(4 * HEADS_PER_TURN), k=4 * HEADS_PER_TURN)
    if group.rank == 1:
        for tag in tags:
            group.send(np.full(LONG, float(tag)), 0, tag=tag)
    elif group.rank == 0:
        arrays = {tag: np.full(LONG, -1.0) for tag in sorted(tags)}
        works = {tag: group.recv(x, 1, tag=tag, async_op=True) for tag, x in arrays.items()}
        deadline = time.monotonic() + 60
        while how == "sleep" and arrays[tags[3]][-1] < 0:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        while how == "done" and not works[tags[3]].done():
            assert time.monotonic() < deadline
        assert all((works[tag].wait() == tag).all() for tag in [tags[3], *reversed(tags)])
    group.barrier()


def exchange_with_itself(group, tags):
    works = [group.recv(np.empty(1), 0, tag=tag, async_op=True) for tag in tags]
    works += [group.send(np.ones(1), 0, tag=tag, async_op=True) for tag in tags]
    for work in works:
        work.wait()


@pytest.mark.parametrize("tags", [[1] * MANY, range(MANY)], ids=["one queue", "a queue each"])
def test_many_outstanding_requests_stay_in_compiled_code(alone, tags):
    # The first round makes the requests, and the progress thread may take any round over.
    rounds = [python_calls_in(lambda: exchange_with_itself(alone, tags))[1] for _ in range(9)]
    assert min(map(len, rounds)) < 2.1 * (2 * MANY)  # each request has its method and its wait


def test_closing_a_group_frees_its_requests(world):
    with world.split(world.rank) as group:
        group.sendrecv(np.ones(1), 0, None, 0)
        tracemalloc.start()
        exchange_with_itself(group, range(MANY))
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < peak / 4


def test_the_scheduler_goes_straight_to_the_queue_that_has_a_message(alone, monkeypatch):
    queues, turns = alone._state.endpoint.queues, []
    works = [alone.recv(np.zeros(LONG // 64), 0, tag=1 + i, async_op=True) for i in range(MANY)]
    queues.take_posted()
    next_in_turn = queues._next_in_turn
    monkeypatch.setattr(queues, "_next_in_turn", lambda: turns.append(None) or next_in_turn())
    for index in random.Random(0).sample(range(MANY), k=MANY):
        alone.send(np.full(LONG // 64, float(index)), 0, tag=1 + index)
    assert all((work.wait() == index).all() for index, work in enumerate(works))
    assert len(turns) < 5 * MANY


def test_more_requests_than_post_keeps_finish_in_order(world, alone):
    if world.size > 1:
        pytest.skip("it takes seconds, and is the same on any number of ranks")
    count = MOST_POSTED + MANY
    works = [alone.recv(None, 0, async_op=True) for _ in range(count)]
    for index in range(count):
        alone.send(np.array([index]), 0, async_op=True)
    assert [work.wait()[0] for work in works] == list(range(count))
