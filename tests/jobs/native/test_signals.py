"""A signal's handler may raise, or make calls, at any moment."""

import asyncio
import faulthandler
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
from mpi4py import MPI

import hpccoll
from hpccoll.interop.mpi4py import setup
from support.accelerated import has_group, warm
from support.jobs import assert_finished, in_job

pytestmark = pytest.mark.waits

LONG = 300_000  # elements that cannot be sent before the peer has come


def raising(kind):
    def handler(*_):
        raise kind("planted")

    return handler


def after(seconds, handler):
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def make_all_kinds_of_call(group):
    x = np.ones(16)
    group.all_reduce(1.0)
    group.all_reduce(x[::2])
    group.scan(2**70)
    group.all_gather(x, counts="auto", async_op=True).wait()
    group.all_to_all(x, send_counts=[16])
    group.scatter(x)
    group.all_reduce_many([x, np.ones(3)])
    group.all_gather_object("text")
    group.sendrecv(x, 0, None, 0)
    group.exact_sum(memoryview(x))
    group.plan("all_reduce", x).run()


@in_job(1, check=assert_finished)
def test_an_exception_is_never_lost_and_leaves_other_groups_whole():
    world, draw = hpccoll.init(), random.Random(0)
    make_all_kinds_of_call(world)
    for kind in (TimeoutError, RuntimeError, KeyboardInterrupt) * 60:
        group, received = world.split(0), np.zeros(1)
        standing = world.recv(received, 0, async_op=True)
        with pytest.raises(kind, match="planted"):  # noqa: PT012
            after(draw.uniform(1e-5, 3e-3), raising(kind))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                make_all_kinds_of_call(group)
            time.sleep(1)
        world.send(np.ones(1), 0)
        assert standing.wait()[0] == 1
        try:
            make_all_kinds_of_call(group)
        except hpccoll.GroupBrokenError as error:
            assert "planted" in str(error)  # noqa: PT017


@in_job(1)
def test_an_exception_is_not_lost_while_a_dropped_group_is_released():
    world = hpccoll.init()
    group = world.split(0)
    endpoint = group._state.endpoint
    retire = endpoint.out_of_band.retire
    endpoint.out_of_band.retire = lambda: (signal.raise_signal(signal.SIGALRM), retire())
    signal.signal(signal.SIGALRM, raising(TimeoutError))
    with pytest.raises(TimeoutError):  # noqa: PT012
        del group
        time.sleep(1)
        time.sleep(1)


@in_job(1)
def test_a_handler_may_call_at_any_moment():
    world = hpccoll.init()
    other, outcomes, is_handling = world.split(0), [], False

    def handler(*_):
        nonlocal is_handling
        if is_handling:
            return
        is_handling = True
        make_all_kinds_of_call(other)
        try:
            outcomes.append(world.exact_sum(np.full(3, 7.0)) + world.all_reduce(1))
        except hpccoll.GroupBrokenError as error:
            outcomes.append(str(error))
        is_handling = False

    make_all_kinds_of_call(world)
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.003)
    while len(outcomes) < 150:
        make_all_kinds_of_call(world)
        assert world.exact_sum(np.ones(5000)) == 5000
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert all(outcome == 22 or "handler has interrupted" in outcome for outcome in outcomes)


@pytest.mark.parametrize("delay", [0.01, 0.2])  # in compiled code's first wait, and in Python's
@in_job(2)
def test_an_interrupted_call_goes_on_while_the_handler_waits_in_another_group(delay):
    world = hpccoll.init()
    other, x, seen = world.split(0), np.ones(LONG), []

    def handler(*_):
        with pytest.raises(hpccoll.GroupBrokenError, match="handler has interrupted"):
            world.all_reduce(np.ones(4))
        seen.append(other.all_reduce(1))

    world.all_reduce(x)
    other.all_reduce(1)
    after(delay, handler) if world.rank == 0 else time.sleep(0.4)
    world.all_reduce(x)
    if world.rank == 1:
        seen.append(other.all_reduce(1))
    assert (seen, set(x)) == ([2], {4})


@in_job(1)
def test_handlers_are_left_as_they_were():
    world, loop, calls = hpccoll.init(), asyncio.new_event_loop(), []
    handler = raising(TimeoutError)
    signal.signal(signal.SIGALRM, handler)
    signal.signal(signal.SIGUSR1, lambda *_: calls.append("Python's"))
    loop.add_signal_handler(signal.SIGUSR2, calls.append, "asyncio's")
    reader, writer = os.pipe()
    faulthandler.register(signal.SIGUSR1, writer, all_threads=False, chain=True)

    class Signalling:
        def __reduce__(self):
            signal.raise_signal(signal.SIGUSR2)
            return int, ()

    world.all_gather_object(Signalling())
    signal.raise_signal(signal.SIGUSR1)
    loop.run_until_complete(asyncio.sleep(0.01))
    loop.close()
    assert signal.getsignal(signal.SIGALRM) is handler
    assert calls == ["Python's", "asyncio's"]
    os.set_blocking(reader, False)
    assert b"Stack" in os.read(reader, 100)


def accelerated_calls(comm):
    x, rank = np.zeros(LONG), comm.rank
    strided = MPI.DOUBLE.Create_vector(LONG // 2, 1, 2).Commit()

    def in_place():
        x[:] = 1
        comm.Allreduce(MPI.IN_PLACE, x)

    def packed():
        x[:] = 2 * rank
        comm.Bcast([x, 1, strided], 1)

    return x, [
        in_place,
        packed,
        comm.Barrier,
        lambda: comm.allreduce(np.float32(1)),
        lambda: comm.allreduce([rank] * 100),
        lambda: comm.allreduce(2**70 if rank else 1),
        lambda: comm.bcast("text" * 100, 1),
    ]


@pytest.mark.parametrize("kind", ["TimeoutError", "KeyboardInterrupt"])
@in_job(2)
def test_under_accelerate_a_handler_runs_once_the_call_is_over(kind):
    comm, kind = warm(MPI.COMM_WORLD), {"TimeoutError": TimeoutError}.get(kind, KeyboardInterrupt)
    x, calls = accelerated_calls(comm)
    seen = []

    def handler(*_):
        seen.append((x[0], x[-2], comm.allreduce(np.float32(5)), comm.bcast("late", 1)))
        raise kind

    for call in calls:
        call()
        comm.Barrier()
        if comm.rank == 1:
            time.sleep(0.15)
            call()
        with pytest.raises(kind):  # noqa: PT012
            if comm.rank == 1:
                handler()
            after(0.02, handler)
            call()
            time.sleep(1)
    assert seen == [(2, 2, 10, "late")] * len(calls)


@in_job(2)
def test_under_accelerate_a_signal_does_not_upset_the_set_up():
    comm = hpccoll.accelerate(MPI.COMM_WORLD)
    for _ in range(setup.FIRST_USE - 1):
        comm.Barrier()
    if comm.rank == 1:
        time.sleep(0.3)
        comm.Barrier()
    else:
        with pytest.raises(TimeoutError):  # noqa: PT012
            after(0.1, raising(TimeoutError))
            comm.Barrier()
    assert has_group(comm)
    assert comm.bcast(comm.rank, 1) == 1


@in_job(2)
def test_under_accelerate_allreduce_may_run_beside_other_collectives():
    comm, totals = hpccoll.accelerate(MPI.COMM_WORLD), []
    comm.allreduce(0)  # mpi4py too makes a private communicator in the first

    def count():
        totals.extend(comm.allreduce(step) for step in range(400))

    thread = threading.Thread(target=count)
    thread.start()
    for step in range(400):
        x = np.full(3, step)
        comm.Allreduce(MPI.IN_PLACE, x)
        assert (x[0], comm.bcast(step)) == (2 * step, step)
    thread.join()
    assert totals == list(range(0, 800, 2))
    assert (comm._hpccoll.reason, comm._hpccoll_allreduce.reason) == ("", "")
