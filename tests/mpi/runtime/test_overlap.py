"""`async_op`, `Work`, `plan` and threads."""

import asyncio
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI

from hpccoll import Work
from support import layouts
from support.calls import assert_usable
from support.scenarios import ELEMENTWISE, ON_ROWS, Scenario, Trial, play, uneven

pytestmark = pytest.mark.mpi

COLLECTIVES = (*ELEMENTWISE, *ON_ROWS)
LONG = Scenario("all_reduce", 1_000_000)  # more than any link buffers
needs_peers = pytest.mark.skipif(MPI.COMM_WORLD.size == 1, reason="needs a peer")
needs_threads = pytest.mark.skipif(
    MPI.Query_thread() < MPI.THREAD_MULTIPLE, reason="needs MPI_THREAD_MULTIPLE"
)


def one_of_each(size, scale):
    counts = uneven(size, scale)
    return [Scenario(name, counts, root=size - 1, learns_counts=True) for name in COLLECTIVES]


def start_all(group, scenarios):
    trials = [Trial(group, scenario, seed) for seed, scenario in enumerate(scenarios)]
    return [(trial, trial.call(async_op=True)) for trial in trials]


def finish_all(started):
    for trial, work in started:
        trial.verify(work.wait())


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


@pytest.mark.parametrize("scale", [1, 9000])
def test_each_rank_may_wait_in_its_own_order(group, scale):
    started = start_all(group, one_of_each(group.size, scale) * 2)
    order = np.random.default_rng(group.rank).permutation(len(started))
    finish_all(started[index] for index in order)
    assert all(isinstance(work, Work) and work.done() for _, work in started)
    finish_all(started)  # waiting again gives the same result


def test_a_call_sees_the_result_of_the_one_started_before_it(group):
    x = np.ones(100_000)
    for _ in range(3):
        group.all_reduce(x, async_op=True)
    group.all_reduce_many([x])
    assert (group.all_gather(x) == group.size**4).all()


def test_groups_may_be_started_and_waited_for_in_opposite_orders(group, new_group):
    with new_group() as other:
        groups = [group, other][:: 1 if group.rank % 2 else -1]
        finish_all([each for member in groups for each in start_all(member, [LONG])])
        started = start_all(groups[0], [LONG])
        play(groups[1], LONG, times=1)  # a blocking call advances the other group too
        finish_all(started)


@needs_peers
def test_neither_starting_nor_done_blocks(group):
    if group.rank != 0:
        group.comm.Barrier()
    [(trial, work)] = start_all(group, [LONG])
    barrier = group.barrier(async_op=True)
    if group.rank == 0:
        assert not work.done()
        assert not barrier.done()
        group.comm.Barrier()
    assert eventually(barrier.done)
    trial.verify(trial.out)


def test_work_can_be_awaited(group):
    async def finish(trial, work):
        trial.verify(await work)

    async def main():
        started = start_all(group, one_of_each(group.size, 100))
        await asyncio.gather(*(finish(*each) for each in reversed(started)))

    asyncio.run(main())


def test_dropping_work_and_its_input_cancels_nothing(group):
    for _ in range(2):
        out = np.zeros(LONG.rows)
        group.all_reduce(np.ones(LONG.rows), out=out, async_op=True)
        gc.collect(0)
        group.barrier()
        assert (out == group.size).all()


def test_scalars(world):
    works = [world.all_reduce(1, async_op=True), world.scan(0.5, async_op=True)]
    assert [work.wait() for work in works] == [world.size, (world.rank + 1) / 2]


def test_a_refused_call_keeps_its_place_between_unfinished_ones(group):
    time.sleep(0.01 * (group.rank == 0))  # so that the others are refused in mid-call
    started = start_all(group, [LONG])
    with pytest.raises(ValueError, match="op"):
        group.all_reduce(np.ones(3), "add", async_op=True)
    # This can only be refused once the counts have arrived.
    late = group.all_gather(np.ones(3), counts="auto", out=np.ones(1), async_op=True)
    finish_all(reversed(started + start_all(group, [LONG])))
    for ask in (late.wait, late.done):
        with pytest.raises(ValueError, match="out has 1 elements"):
            ask()
    assert_usable(group)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_close_finishes_unfinished_work(new_group, shared_memory):
    with new_group(shared_memory=shared_memory) as group:
        started = start_all(group, [LONG, *one_of_each(group.size, 1)])
    started[0][0].verify(started[0][0].out)
    finish_all(started)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_a_plan_runs_on_what_its_arrays_hold_now(group, collective):
    odd_layout = layouts.strided if group.rank == 0 else layouts.plain
    for scenario in [
        Scenario(collective, 5, root=group.size - 1, out_layout=None),
        Scenario(collective, uneven(group.size, 5000), learns_counts=True),
        Scenario(collective, uneven(group.size), x_layout=odd_layout),
    ]:
        trial = Trial(group, scenario)
        plan = trial.plan()
        for seed in range(1, 5):
            trial.refill(seed)
            trial.verify(plan.start().wait() if (seed + group.rank) % 3 == 0 else plan.run())


def test_making_a_plan_runs_nothing(world):
    x = np.ones(3)
    plan, barrier = world.plan("all_reduce", x), world.plan("barrier")
    assert (barrier.run(), barrier.run(), barrier.start().wait()) == (None, None, None)
    assert (x == 1).all()
    works = [plan.start(), plan.start()]
    assert plan.run() is x
    assert all(work.done() for work in works)
    assert (x == world.size**3).all()


def test_a_plan_on_a_scalar_gives_the_same_answer_every_time(world):
    plan = world.plan("all_reduce", 2)
    assert [plan.run() for _ in range(3)] == [2 * world.size] * 3


def test_bad_plans_are_refused(new_group):
    with new_group() as group:
        with pytest.raises(ValueError, match="name"):
            group.plan("allreduce", np.ones(3))
        with pytest.raises(TypeError, match="root"):
            group.plan("all_reduce", np.ones(3), root=0)
        plan = group.plan("all_reduce", np.ones(3))
        plan.run()
    for use in (plan.run, plan.start):
        with pytest.raises(ValueError, match="closed"):
            use()


@needs_threads
@pytest.mark.parametrize("shared_memory", [True, False])
def test_the_progress_thread_works_while_the_rank_sleeps(new_group, shared_memory):
    with new_group(progress_thread=True, shared_memory=shared_memory) as group:
        for _ in range(2):
            started = start_all(group, [*one_of_each(group.size, 1000), LONG])
            last = started[-1][0]
            assert eventually(lambda last=last: np.array_equal(last.out, last.expected))
            finish_all(started)


@needs_threads
@pytest.mark.parametrize("shared_memory", [True, False])
def test_the_progress_thread_works_while_the_rank_blocks_in_mpi(new_group, shared_memory):
    with new_group(progress_thread=True, shared_memory=shared_memory) as group:
        started = start_all(group, [LONG, LONG])
        if group.rank == 0:
            group.comm.Barrier()  # the others come only once their calls have finished
        finish_all(started)
        if group.rank != 0:
            group.comm.Barrier()


@needs_threads
@pytest.mark.parametrize("progress_thread", [False, True])
def test_threads_may_use_a_group_each(new_group, progress_thread):
    def exercise(group):
        for scale in (1, 3000, 1):
            finish_all(start_all(group, one_of_each(group.size, scale)))
            for scenario in one_of_each(group.size, scale):
                play(group, scenario)

    with (
        new_group(progress_thread=progress_thread) as first,
        new_group(shared_memory=False) as second,
        ThreadPoolExecutor() as pool,
    ):
        list(pool.map(exercise, [first, second]))
