"""The pickling calls, against mpi4py's own, on objects and from threads."""

import gc
import pickle
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from mpi4py import MPI

import hpccoll
from hpccoll.interop.mpi4py import setup
from hpccoll.runtime.scheduler import TIME_SLICE_SECONDS
from support.accelerated import calls_made, has_group, warm

PLAIN = MPI.COMM_WORLD
RANK, SIZE = PLAIN.rank, PLAIN.size
LAST = SIZE - 1
LENGTHS = (0, *range(46, 53), 3000, 300_000)  # of strings, on both sides of what a payload holds
TRAVELLERS = weakref.WeakSet()
several_ranks = pytest.mark.skipif(SIZE == 1, reason="one rank is left to MPI")


@pytest.fixture(autouse=True)
def _set_up_early(monkeypatch):
    """Freeing communicators would otherwise put off the next one's set-up, further each time."""
    monkeypatch.setattr(setup, "_use_needed", setup.FIRST_USE)


@pytest.fixture(scope="module")
def fast():
    comm = warm(PLAIN.Dup())
    yield comm
    comm.Free()


@pytest.fixture
def _restoring_pickle():
    yield
    MPI.pickle.__init__()


class Traveller:
    """Its text tells every sum and every unpickling that it has been through, and where."""

    def __init__(self, text):
        self.text = text
        TRAVELLERS.add(self)

    def __add__(self, other):
        self.text = f"({self.text} +{RANK} {other.text})"
        return self

    def __reduce__(self):
        return arrive, (self.text,)


def arrive(text):
    return Traveller(f"{text}@{RANK}")


class Unwelcome:
    def __reduce__(self):
        return refuse_on_last_rank, ()


def refuse_on_last_rank():
    if RANK == LAST:
        raise LookupError("not here")


def outcome(call, *args):
    try:
        return call(*args)
    except Exception as error:
        return repr(error)


def pair(left, right):
    return left, right


def test_objects_of_all_lengths(fast):
    for turn, length in enumerate(LENGTHS):
        for text in (
            chr(65 + RANK) * length,
            chr(65 + RANK) * LENGTHS[(turn + RANK) % len(LENGTHS)],
        ):
            assert fast.allreduce(text) == PLAIN.allreduce(text)
        mixed = RANK if (turn + RANK) % 3 else [length]
        assert fast.allreduce(mixed, pair) == PLAIN.allreduce(mixed, pair)
    for holder in range(SIZE):
        mixed = np.arange(2.0) if holder == RANK else RANK + 0.5
        assert repr(fast.allreduce(mixed)) == repr(PLAIN.allreduce(mixed))


@pytest.mark.parametrize("padding", ["", "." * 100])
def test_objects_take_mpi4pys_way(fast, padding):
    own = Traveller(padding + str(RANK))
    assert fast.allreduce(own).text == PLAIN.allreduce(own).text
    assert fast.bcast(own, LAST).text == PLAIN.bcast(own, LAST).text
    for call in (lambda comm: comm.allgather(own), lambda comm: [comm.scatter([own] * SIZE)]):
        assert [each.text for each in call(fast)] == [each.text for each in call(PLAIN)]
    assert own.text == padding + str(RANK)
    assert list(TRAVELLERS) == [own]


@several_ranks
def test_numbers_and_a_short_broadcast_take_one_exchange(fast):
    before = calls_made(fast)
    assert fast.bcast([RANK]) == [0]
    assert fast.allgather(RANK) == list(range(SIZE))
    assert fast.scatter(range(SIZE)) == RANK
    assert calls_made(fast) == before + 3


def test_a_wait_may_outlast_the_compiled_entry(fast):
    def slowly(left, right):
        time.sleep(1.2 * TIME_SLICE_SECONDS)
        return left + right

    long = [RANK] * 99
    time.sleep(1.2 * TIME_SLICE_SECONDS * (RANK == LAST))
    assert fast.allreduce(long, slowly) == PLAIN.allreduce(long)


def test_no_reference_is_lost_or_kept(fast):
    def calls():
        for obj in (number, short, long, unpicklable):
            outcome(fast.allreduce, obj, op)
            outcome(fast.allreduce, obj)
            outcome(fast.allgather, obj)
            outcome(fast.gather, obj)
        for obj in (number, short, long, unwelcome):
            outcome(fast.bcast, obj, LAST)
            outcome(fast.scatter, [obj] * SIZE)
            outcome(fast.allgather, obj if RANK else number)
        gc.collect(0)

    number, short, long, op = RANK + 0.5, [1], [1] * 99, pair
    unpicklable, unwelcome = threading.Lock(), Unwelcome()
    watched = number, short, long, op, unpicklable, unwelcome
    calls()
    references, blocks = list(map(sys.getrefcount, watched)), sys.getallocatedblocks()
    for _ in range(repeats := 100):
        calls()
    assert list(map(sys.getrefcount, watched)) == references
    gc.collect()
    assert sys.getallocatedblocks() - blocks < repeats / 2


@pytest.mark.usefixtures("_restoring_pickle")
def test_the_settings_of_mpi_pickle_apply(fast):
    def dumps(obj, protocol):
        return b"" if obj == "nothing" else pickle.dumps([*obj, protocol])

    def loads(buffer):
        return [*pickle.loads(buffer.tobytes()), type(buffer).__name__]

    MPI.pickle.__init__(dumps, loads, protocol=2)
    for obj in ([RANK], [RANK] * 99):
        assert fast.allreduce(obj) == PLAIN.allreduce(obj)
        assert fast.bcast(obj, LAST) == PLAIN.bcast(obj, LAST)
        assert fast.allgather(obj) == PLAIN.allgather(obj)
    assert fast.bcast("nothing") is PLAIN.bcast("nothing") is None

    MPI.pickle.__init__(lambda obj: bytearray(pickle.dumps(obj)))
    assert outcome(fast.allreduce, 1) == outcome(PLAIN.allreduce, 1)
    assert "TypeError" in outcome(fast.allreduce, 1)


@pytest.mark.usefixtures("_restoring_pickle")
def test_dumps_may_give_a_subclass_and_loads_may_write(fast):
    class Reversed(bytes):
        pass

    def loads(buffer):
        buffer[:] = buffer.tobytes()[::-1]
        return pickle.loads(buffer)

    MPI.pickle.__init__(lambda obj: Reversed(pickle.dumps(obj)[::-1]), loads)
    assert fast.bcast([RANK], LAST) == [LAST]
    assert fast.allgather([RANK]) == [[rank] for rank in range(SIZE)]


class PickledWith:
    """Calls `effect` whenever it is pickled, and arrives as 5."""

    def __init__(self, effect):
        self.effect = effect

    def __reduce__(self):
        self.effect()
        return int, (5,)


def test_pickling_cannot_shorten_what_is_scattered(fast):
    if RANK == 0:
        with pytest.raises(StopIteration):
            fast.scatter([[1]] * LAST + [PickledWith(iter(()).__next__)])
    items = []
    items += [PickledWith(items.pop)] * SIZE
    assert fast.scatter(items) == 5


@several_ranks
def test_a_failure_to_pickle_before_the_set_up_may_be_retried():
    comm, divisors = hpccoll.accelerate(PLAIN.Dup()), [1, 0]
    failing_once = PickledWith(lambda: 1 / divisors.pop())
    if RANK == 0:
        with pytest.raises(ZeroDivisionError):
            comm.bcast(failing_once)
    assert comm.bcast(failing_once) == 5
    for number in range(setup.FIRST_USE):
        assert comm.bcast(number) == number
    assert has_group(comm)
    comm.Free()


@several_ranks
def test_failures_to_pickle_and_unpickle_leave_the_ranks_in_step():
    def unwelcome_sum(left, right):
        return Unwelcome() if RANK == 0 else None

    def steps(comm):
        seen = [outcome(comm.allreduce, threading.Lock())]
        if RANK == 0:
            seen.append(outcome(comm.bcast, threading.Lock()))
        seen.append(outcome(comm.allreduce, None, unwelcome_sum))
        seen += [outcome(comm.allgather, Unwelcome()), outcome(comm.gather, Unwelcome(), LAST)]
        seen += [outcome(comm.scatter, [Unwelcome()] * SIZE), outcome(comm.scatter, [], RANK)]
        return [*seen, outcome(comm.bcast, Unwelcome()), outcome(comm.bcast, Unwelcome(), LAST)]

    expected, comm = steps(PLAIN), hpccoll.accelerate(PLAIN.Dup())
    for _ in range(setup.FIRST_USE):
        assert steps(comm) == expected
    assert has_group(comm)
    comm.Free()


@pytest.mark.usefixtures("_restoring_pickle")
def test_unpickling_may_itself_broadcast(fast):
    def loads(buffer):
        obj = pickle.loads(buffer)
        return (obj, fast.bcast("inner")) if obj == "outer" else obj

    MPI.pickle.__init__(loads=loads)
    assert fast.bcast("outer", LAST) == ("outer", "inner")


def in_threads(work, count=3):
    """Return all that the threads' calls of `work(number)` return, joined."""
    results = [None] * count

    def run(number):
        results[number] = work(number)

    threads = [threading.Thread(target=run, args=[number]) for number in range(count)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    time.sleep(0.02 * RANK)  # so that the first rank's threads surely meet in a call
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    return [result for part in results for result in part]


@several_ranks
@pytest.mark.parametrize("is_set_up", [False, True])
@pytest.mark.parametrize("method", ["allreduce", "bcast"])
def test_threads_may_share_a_pickling_call(method, is_set_up):
    """Which thread meets which is left to chance, but every value is used exactly once."""
    calls = 60
    comm = (warm if is_set_up else hpccoll.accelerate)(PLAIN.Dup())
    call = getattr(comm, method)
    copies = SIZE if method == "allreduce" else 1

    def requests(thread):
        return range(thread * calls, (thread + 1) * calls)

    numbers = in_threads(lambda thread: [call(n * 1000**RANK) for n in requests(thread)])
    lists = in_threads(lambda thread: [call([(n, "x" * n)]) for n in requests(thread)])
    for rank in range(copies):
        assert sorted(total // 1000**rank % 1000 for total in numbers) == list(range(3 * calls))
        assert sorted(joined[rank] for joined in lists) == [(n, "x" * n) for n in range(3 * calls)]
    assert has_group(comm, method)
    comm.Free()
