"""Work that has been started finishes by itself."""

import contextlib
import ctypes
import queue
import threading
import time

import numpy as np
import pytest

import hpccoll
from hpccoll.experts.manager import with_result
from support.jobs import assert_finished, in_job

LONG = 2_000_000


def has_progress_thread():
    return any(thread.name == "hpccoll-progress" for thread in threading.enumerate())


@pytest.mark.parametrize("shared_memory", [True, False])
@in_job(2)
def test_work_finishes_while_a_rank_blocks_in_mpi(shared_memory):
    world = hpccoll.init(hpccoll.CollectiveConfig(shared_memory=shared_memory))
    x, peer = np.ones(LONG), 1 - world.rank
    halo = hpccoll.Mesh(world, {"x": 2}).halo(np.ones((4, LONG // 4)))
    for start in (
        lambda: world.all_reduce(x, async_op=True),
        lambda: world.all_gather(x, counts="auto", async_op=True),
        lambda: world.sendrecv(x, peer, None, peer, async_op=True),
        world.plan("all_reduce", x).start,
        halo.start,
    ):
        work = start()
        steps = [world.comm.Barrier, work.wait]
        for step in steps if world.rank == 0 else steps[::-1]:
            step()
    assert (x == 4).all()


@in_job(2)
def test_work_finishes_while_all_ranks_compute():
    world = hpccoll.init()
    x = np.ones(LONG)
    world.all_reduce(x, async_op=True)
    while x.min() < 2:
        sum(range(10_000))


@in_job(2, timeout=60)
def test_work_finishes_while_the_thread_is_busy_with_another_groups():
    world = hpccoll.init()
    x, peer = np.ones(LONG), 1 - world.rank
    world.all_reduce(x)
    with hpccoll.ProcessGroup(world.comm, hpccoll.CollectiveConfig(progress_thread=True)) as other:
        standing = other.recv(None, peer, async_op=True)
        time.sleep(0.1 * (1 + world.rank))  # so that the first to post cannot finish at once
        world.all_reduce(x, async_op=True)
        while x.min() < 4:
            time.sleep(0.01)
        other.send(7, peer)
        assert standing.wait() == 7


@in_job(2)
def test_the_thread_exists_only_while_there_is_work_to_watch():
    world = hpccoll.init()
    x, peer = np.ones(LONG), 1 - world.rank
    world.all_reduce(x[::2])
    world.sendrecv(x[::2], peer, None, peer)
    assert not has_progress_thread()

    standing = world.recv(None, peer, async_op=True)
    assert has_progress_thread()
    before = time.process_time()
    time.sleep(1)
    assert time.process_time() - before < 0.5  # it does not poll for what is not coming
    world.barrier()
    world.send(7, peer)
    assert standing.wait() == 7
    while has_progress_thread():
        time.sleep(0.1)


@in_job(2)
def test_a_done_callback_runs_once_whoever_finishes_the_work():
    world = hpccoll.init()
    peer, results, has_run = 1 - world.rank, [], threading.Semaphore(0)

    def note(work):
        results.append((work.done(), work.wait()[0]))
        has_run.release()

    for start in (
        lambda: world.all_reduce(np.ones(LONG), async_op=True),
        lambda: world.sendrecv(np.full(LONG, 2.0), peer, None, peer, async_op=True),
        lambda: with_result(world.barrier(async_op=True), [2]),
    ):
        for is_waited_for in (True, False):
            work = start()
            work.add_done_callback(note)
            if is_waited_for:
                work.wait()
            has_run.acquire()
            work.add_done_callback(note)
            assert has_run.acquire(blocking=False)
    assert results == [(True, 2)] * 12


def assert_only_printed(job, ranks):
    assert_finished(job, ranks)
    assert job.stderr.count("ZeroDivisionError") == ranks, job


@in_job(2, check=assert_only_printed)
def test_a_callback_learns_of_a_failure_and_cannot_cause_one():
    world = hpccoll.init()
    work = world.all_reduce(np.ones(LONG), async_op=True)
    work.add_done_callback(lambda _work: 1 / 0)
    assert work.wait()[0] == 2

    group, outcomes = world.split(0), queue.Queue()
    for length in (1 + world.rank, 5):
        with contextlib.suppress(hpccoll.HpccollError):  # the first may have broken it already
            group.all_reduce(np.ones(length), async_op=True).add_done_callback(outcomes.put)
    with pytest.raises(hpccoll.HpccollError):
        outcomes.get().wait()


@in_job(1)
def test_a_call_polls_few_others_however_many_are_unfinished():
    world, polls = hpccoll.init(), 0
    point_to_point = world._state.endpoint.point_to_point
    point_to_point.load()
    prototype = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)
    advance = prototype(point_to_point.context.advance)

    @prototype
    def counting(*arguments):
        nonlocal polls
        polls += threading.current_thread() is threading.main_thread()
        return advance(*arguments)

    point_to_point.context.advance = ctypes.cast(counting, ctypes.c_void_p).value
    tags = range(1, 501)
    receives = [world.recv(None, 0, tag=tag, async_op=True) for tag in tags]
    for tag, work in reversed(list(zip(tags, receives, strict=True))):
        sending = world.send(tag, 0, tag=tag, async_op=True)
        assert work.wait() == tag
        sending.wait()
    assert len(tags) <= polls < 30 * len(tags)
