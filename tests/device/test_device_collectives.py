"""Device collectives against NumPy, and against the host's bits."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hpccoll
from device_support.values import total, whole_numbers
from hpccoll.arrays.dtypes import DTYPES_OF_OP
from hpccoll.schedules.hierarchical.levels import TWO_LEVEL_COLLECTIVES
from hpccoll.schedules.registry import ALGORITHMS, names
from hpccoll_kernels.cuda import launch

pytestmark = pytest.mark.mpi

WHOLE_ARRAY_ALGORITHMS = [a for a in ALGORITHMS if a.collective in TWO_LEVEL_COLLECTIVES]
VIEWS = {
    "every other": lambda array: array[::2],
    "reversed": lambda array: array[::-1, ::-1],
    "column": lambda array: array[:, 1],
    "transposed": lambda array: array.transpose(),
    "off a 128-bit boundary": lambda array: array[1:],
}


@pytest.mark.parametrize(
    "algorithm", WHOLE_ARRAY_ALGORITHMS, ids=lambda a: f"{a.collective}-{a.name}"
)
def test_every_algorithm(gpu, group, short_segments, algorithm):
    root = group.size - 1
    rooted = {} if algorithm.collective == "all_reduce" else {"root": root}
    for count in (0, 1, 601):
        own = whole_numbers(group.rank, count)
        x = gpu.put(own)
        result = getattr(group, algorithm.collective)(x, algorithm=algorithm.name, **rooted)
        if algorithm.collective == "reduce" and group.rank != root:
            assert result is None
            expected = own
        else:
            assert result is x
            is_broadcast = algorithm.collective == "broadcast"
            expected = whole_numbers(root, count) if is_broadcast else total(group.size, count)
        np.testing.assert_array_equal(gpu.get(x), expected)


@pytest.mark.parametrize("op", DTYPES_OF_OP)
def test_every_dtype_gives_the_hosts_bits(gpu, group, op):
    for dtype in DTYPES_OF_OP[op]:
        noise = np.random.default_rng(group.rank).bytes(37 * dtype.itemsize)
        own = np.frombuffer(noise, dtype).copy()  # NaNs and subnormals among them
        x = gpu.put(own)
        group.all_reduce(x, op, algorithm="two_shot")
        assert gpu.get(x).tobytes() == group.all_reduce(own, op, algorithm="two_shot").tobytes(), (
            dtype
        )


@pytest.mark.parametrize("algorithm", names("all_reduce"))
def test_half_types_round_once(gpu, group, algorithm):
    values = [256, *[1] * (group.size - 1)]
    x = gpu.put(np.full(40, values[group.rank], ml_dtypes.bfloat16))
    group.all_reduce(x, "mean", algorithm=algorithm)
    expected = np.array(np.float32(sum(values)) / np.float32(group.size)).astype(x.dtype)
    assert (gpu.get(x) == expected).all()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_written_and_nothing_else(gpu, group, view):
    expected = whole_numbers(group.rank, (6, 5))
    whole = gpu.put(expected)
    group.all_reduce(view(whole))
    view(expected)[...] = view(total(group.size, (6, 5)))
    np.testing.assert_array_equal(gpu.get(whole), expected)


@pytest.mark.parametrize("x_step", [1, 2])
@pytest.mark.parametrize("out_step", [1, 2])
def test_out_leaves_x_alone(gpu, group, short_segments, x_step, out_step):
    own = whole_numbers(group.rank, 300 * x_step)
    x, out = gpu.put(own), gpu.put(np.zeros(300 * out_step, np.float32))
    group.all_reduce(x[::x_step], out=out[::out_step])
    np.testing.assert_array_equal(gpu.get(out)[::out_step], total(group.size, own.size)[::x_step])
    np.testing.assert_array_equal(gpu.get(x), own)


def test_work_queued_on_the_callers_stream_comes_first(gpu, group):
    x = gpu.put(np.zeros(100, np.float32))
    group.all_reduce(x)  # compiles, which would outlast the slow kernel
    with gpu.slowly_writing(x, whole_numbers(group.rank, 100)):
        group.all_reduce(x)
        np.testing.assert_array_equal(gpu.get(x), total(group.size, 100))


def test_bad_arguments_change_nothing_and_leave_the_group_usable(gpu, group):
    own = whole_numbers(group.rank, 8)
    x = gpu.put(own)
    with pytest.raises(ValueError, match="out overlaps x"):
        group.all_reduce(x[:4], out=x[2:6])
    with pytest.raises(TypeError, match="both be device arrays"):
        group.all_reduce(x, out=own)
    np.testing.assert_array_equal(gpu.get(x), own)
    np.testing.assert_array_equal(gpu.get(group.all_reduce(x)), total(group.size, 8))


def test_different_lengths_are_a_mismatch_and_write_nothing(gpu, group):
    x = gpu.put(np.ones(8, np.float32))
    with pytest.raises(hpccoll.MismatchError, match=r"all_reduce\(2 x float32, on the GPU"):
        group.all_reduce(x[: 2 if group.rank == 0 else 4])
    assert (gpu.get(x) == 1).all()


@pytest.mark.parametrize("shared_memory", [True, False])
def test_host_against_device_is_a_mismatch(gpu, shared_memory):
    config = hpccoll.CollectiveConfig(shared_memory=shared_memory, timeout=60)
    x = np.ones(4, np.float32)
    group = hpccoll.ProcessGroup(hpccoll.init().comm, config)
    with pytest.raises(hpccoll.MismatchError, match="on the GPU"):
        group.all_reduce(x if group.rank == 0 else gpu.put(x))


def test_an_absent_rank_is_a_timeout(gpu):
    world = hpccoll.init()
    x = world.all_reduce(gpu.put(np.ones(4, np.float32)))
    group = hpccoll.ProcessGroup(world.comm, hpccoll.CollectiveConfig(timeout=1.5))
    if group.rank > 0:
        with pytest.raises(hpccoll.CollectiveTimeout) as caught:
            group.all_reduce(x)
        assert caught.value.missing_ranks == [0]
    world.barrier()


def test_explain_names_the_route(gpu, group, route):
    names = {"ipc": "CUDA IPC", "direct": "CUDA-aware MPI", "staged": "pinned", "host": "the host"}
    text = str(group.explain("all_reduce", gpu.put(np.ones(4, np.float32))))
    assert all(names[part] in text for part in route.split("+"))


def test_a_users_op(gpu, group):
    op = hpccoll.reduction(lambda a, b: a + b + 1)
    x = gpu.put(whole_numbers(group.rank, (40,)))
    expected = sum(whole_numbers(rank, (40,)) for rank in range(group.size)) + group.size - 1
    np.testing.assert_array_equal(gpu.get(group.all_reduce(x, op)), expected)


def test_a_users_op_that_can_raise_is_refused(gpu, group):
    def guarded_gcd(a, b):
        while b != 0:
            a, b = b, a % b
        return a

    def checked_sum(a, b):
        if a + b > 100:
            raise OverflowError
        return a + b

    x = gpu.put(np.full(4, 6 * (1 + group.rank), np.int32))
    for function in (checked_sum, lambda a, b: a // b):
        with pytest.raises(TypeError, match="which a GPU would ignore"):
            group.reduce(x, hpccoll.reduction(function))  # some ranks launch no kernel
    assert gpu.get(group.all_reduce(x, hpccoll.reduction(guarded_gcd))).tolist() == [6] * 4


@pytest.mark.parametrize("route", ["ipc", "staged"], indirect=True)
def test_every_rank_refuses_too_many_arrays_at_once(gpu, group, monkeypatch):
    x = gpu.put(np.ones(4, np.float32))
    with monkeypatch.context() as patch:
        patch.setattr(launch, "MOST_SOURCES", group.size - 1)
        with pytest.raises(ValueError, match="arrays at once"):
            group.reduce(x, algorithm="direct")
    assert (gpu.get(group.all_reduce(x)) == group.size).all()


@pytest.mark.parametrize("algorithm", names("all_reduce"))
def test_arrays_from_empty_beside_ordinary_ones(gpu, group, short_segments, algorithm):
    shared = group.empty(601, np.float32, device="cuda")
    for is_own_shared in (True, group.rank % 2 == 0):
        x = shared if is_own_shared else gpu.cupy.empty(601, np.float32)
        x[...] = gpu.put(whole_numbers(group.rank, 601))
        work = group.all_reduce(x[1:], algorithm=algorithm, async_op=True)
        assert_array_equal(work.block_current_stream().get(), total(group.size, 601)[1:])
        assert_array_equal(gpu.get(work.wait()), total(group.size, 601)[1:])
