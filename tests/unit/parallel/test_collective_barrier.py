"""`CollectiveBarrier` among the threads of one process."""

import array
import itertools
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hpccoll import CollectiveTimeout, GroupBrokenError, MismatchError
from hpccoll.parallel.barrier import CollectiveBarrier
from support.callers import in_threads


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def wait_for_arrivals(barrier, count):
    while len(barrier._round.arrivals) < count:
        time.sleep(0.001)


@pytest.mark.parametrize("callers", [1, 2, 7])
def test_back_to_back_rounds_stay_apart(frequent_switches, callers):
    barrier, rounds = CollectiveBarrier(callers, timeout=60), 300

    def call(index):
        local, seen = np.empty(2), []
        for number in range(rounds):
            local[:] = number, index
            result = barrier.reduce(local, average=False)
            seen.append(result.tolist())
            result[:] = -1  # which no other caller may see
        return seen

    expected = [[number * callers, sum(range(callers))] for number in range(rounds)]
    assert in_threads(callers, call) == [expected] * callers


def test_surplus_callers_make_up_later_rounds(frequent_switches):
    barrier = CollectiveBarrier(3, timeout=60)
    for _ in range(20):
        sums = in_threads(12, lambda index: int(barrier.reduce(2**index, average=False)))
        for total in sums:
            members = [index for index in range(12) if total >> index & 1]
            assert [sums[index] for index in members] == [total] * 3


def test_the_order_of_arrival_does_not_change_a_bit():
    values = np.array([[1e30, 1.0], [1.0, -1e30], [-1e30, 1e30]], np.float32)
    barrier = CollectiveBarrier(3, timeout=60)

    def reduce_in(order):
        def call(place):
            wait_for_arrivals(barrier, place)
            return barrier.reduce(values[order[place]]).tobytes()

        return in_threads(3, call)

    results = {result for order in itertools.permutations(range(3)) for result in reduce_in(order)}
    assert [type(result) for result in results] == [bytes]


def test_any_real_array_gives_float32():
    inputs = [
        [1, 2],
        np.array([1, 9, 2], ">i2")[::2],
        np.array([1, 2], ml_dtypes.bfloat16),
        array.array("d", [1, 2]),
        np.array([True, False]),
    ]
    barrier = CollectiveBarrier(5, timeout=timedelta(minutes=1))
    *means, total = in_threads(5, lambda index: barrier.reduce(inputs[index], average=index < 4))
    assert_array_equal(means, np.array([[1, 1.6]] * 4, np.float32), strict=True)
    assert_array_equal(total, np.array([5, 8], np.float32), strict=True)


@pytest.mark.parametrize("value", [3e38, -0.0, np.inf, np.nan])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_the_mean_of_equal_arrays_is_that_array(value, shape):
    barrier, local = CollectiveBarrier(2, timeout=None), np.full(shape, value, np.float32)
    for mean in in_threads(2, lambda _: barrier.reduce(local)):
        assert (mean.shape, mean.tobytes()) == (shape, local.tobytes())
        assert not np.shares_memory(mean, local)


def test_a_torch_caller_gets_a_tensor():
    torch = pytest.importorskip("torch")
    inputs = [torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16)), np.full(2, 2.0)]
    barrier = CollectiveBarrier(2, timeout=60)
    tensor, ndarray = in_threads(2, lambda index: barrier.reduce(inputs[index]))
    assert (tensor.dtype, tensor.requires_grad) == (torch.float32, False)
    assert type(ndarray) is np.ndarray
    assert tensor.tolist() == ndarray.tolist() == [1.5, 1.5]


@pytest.mark.parametrize(
    ("odd", "own_kind", "words"),
    [
        (np.ones(1), ValueError, "differ in length or shape: (1,), (2,)"),
        (np.ones((1, 2)), MismatchError, "differ in length or shape"),
        (None, TypeError, "local must be an array"),
        (np.ones(2, complex), TypeError, "real numbers"),
        (["1", "2"], TypeError, "real numbers"),
    ],
)
def test_a_bad_array_fails_one_round_for_everyone(odd, own_kind, words):
    barrier = CollectiveBarrier(3, timeout=60)
    errors = in_threads(3, lambda index: barrier.reduce(np.ones(2) if index else odd))
    for error, kind in zip(errors, [own_kind, MismatchError, MismatchError], strict=True):
        assert isinstance(error, kind)
        assert words in str(error)
    assert in_threads(3, barrier.reduce) == [1, 1, 1]


def test_a_missing_caller_times_out_and_breaks_the_barrier():
    barrier, started = CollectiveBarrier(3, timeout=0.5), time.monotonic()
    for error in in_threads(2, barrier.reduce):
        assert isinstance(error, CollectiveTimeout)
        assert "1 of 3 callers did not come in 0.5 s" in str(error)
    assert time.monotonic() - started >= 0.5
    with pytest.raises(GroupBrokenError, match="did not come"):
        barrier.reduce(1.0)


def test_an_interrupt_releases_the_other_callers():
    barrier, errors = CollectiveBarrier(3, timeout=60), []

    def call_or_interrupt(index):
        if index == 0:
            return barrier.reduce(1.0)
        wait_for_arrivals(barrier, 2)
        return signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    others = threading.Thread(target=lambda: errors.extend(in_threads(2, call_or_interrupt)))
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    others.start()
    with pytest.raises(KeyboardInterrupt):
        barrier.reduce(1.0)
    others.join()
    signal.signal(signal.SIGUSR1, previous)
    assert isinstance(errors[0], GroupBrokenError)


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("world_size", 0, ValueError),
        ("world_size", 2.0, TypeError),
        ("world_size", True, TypeError),
        ("group", "world", TypeError),
        ("timeout", 0, ValueError),
        ("timeout", -1, ValueError),
        ("timeout", float("nan"), ValueError),
        ("timeout", "soon", ValueError),
    ],
)
def test_bad_arguments_are_named(name, value, kind):
    with pytest.raises(kind, match=name):
        CollectiveBarrier(**{"world_size": 2, name: value})


def test_threads_alone_do_not_start_mpi():
    program = (
        "import sys; from hpccoll.parallel.barrier import CollectiveBarrier; "
        "assert CollectiveBarrier(1).reduce([2.0]) == 2; "
        "assert not {'mpi4py.MPI', 'numba', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
