"""An accelerated communicator against the plain one, with ranks that give different forms."""

import array
import copy
import fractions
import json
import pickle
import types

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import pkl5

import hpccoll
from hpccoll.interop.mpi4py import messages
from support.accelerated import calls_made, has_group, warm, warm_up

PLAIN = MPI.COMM_WORLD
RANK, SIZE = PLAIN.rank, PLAIN.size
LAST = SIZE - 1
COUNT = 6
several_ranks = pytest.mark.skipif(SIZE == 1, reason="one rank is left to MPI")


class DLPackOnly:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


def posing_as_device(x):
    """Host memory behind the CUDA array interface, which any MPI can reach."""
    return types.SimpleNamespace(__cuda_array_interface__=x.__array_interface__)


@pytest.fixture(scope="module")
def fast():
    comm = warm(PLAIN.Dup())
    yield comm
    comm.Free()


@pytest.fixture(scope="module")
def forms():
    """Functions from doubles to a buffer argument, and to the array behind it."""
    made = []

    def committed(datatype):
        made.append(datatype.Commit())
        return datatype

    every_other = committed(MPI.DOUBLE.Create_resized(0, 16))
    pair = committed(MPI.DOUBLE.Create_contiguous(2))
    swapped = committed(MPI.DOUBLE.Create_indexed_block(1, [1, 0]))

    def unaligned(x, _blocks):
        memory = np.frombuffer(bytearray(b"\0" + x.tobytes()), np.uint8)[1:]
        return [memory, MPI.DOUBLE], memory

    def bottom(x, blocks):
        datatype = committed(MPI.DOUBLE.Create_hindexed([1], [x.ctypes.data]))
        return [MPI.BOTTOM, len(x) // blocks, datatype], x

    for_reductions = [
        lambda x, _: (x, x),
        lambda x, _: (x.reshape(-1, 2).T, x),
        lambda x, _: ([x, MPI.DOUBLE], x),
        lambda x, _: ((x, "d"), x),
        lambda x, blocks: ([y := np.append(x, x), len(x) // blocks, MPI.DOUBLE], y),
        lambda x, blocks: ([y := np.append(-1, x), (len(x) // blocks, 1)], y),
        lambda x, _: ([y := np.append(-1, x), None, 1, "d"], y),
        lambda x, _: ([MPI.buffer(x), MPI.DOUBLE], x),
        lambda x, _: (y := array.array("d", x), y),
        lambda x, _: (DLPackOnly(x), x),
        lambda x, _: (posing_as_device(x), x),
        unaligned,
    ]
    derived = [
        lambda x, _: ([y := np.repeat(x, 2), every_other], y),
        lambda x, _: ([x, pair], x),
        lambda x, _: ([x, swapped], x),
        bottom,
    ]
    yield for_reductions, for_reductions + derived
    for datatype in made:
        datatype.Free()


def values(blocks=1):
    return np.arange(COUNT * blocks, dtype=float) + 100 * RANK


def outcome(call, *args, **kwargs):
    try:
        return repr(call(*args, **kwargs))
    except MPI.Exception as error:
        return error.Get_error_class()
    except Exception as error:
        return repr(error)


@several_ranks
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", ["Allreduce", "Reduce", "Bcast", "Allgather", "Alltoall"])
def test_ranks_may_give_different_forms(fast, forms, name, in_place):
    usable = forms[0] if "educe" in name else forms[1]
    sent_blocks = SIZE if name == "Alltoall" else 1
    received_blocks = SIZE if name in ("Allgather", "Alltoall") else 1

    def result(comm, turn):
        send_form, receive_form = (usable[(turn + n * RANK) % len(usable)] for n in (1, 3))
        sendbuf, source = send_form(values(sent_blocks), sent_blocks)
        recvbuf, target = receive_form(-values(received_blocks), received_blocks)
        if in_place and (name != "Reduce" or RANK == LAST):
            marks = [MPI.IN_PLACE, None, [MPI.IN_PLACE, MPI.DOUBLE], [MPI.IN_PLACE, COUNT, "d"]]
            sendbuf = marks[(turn + RANK) % len(marks)]
        if name == "Bcast":
            comm.Bcast(buf=recvbuf, root=[LAST, np.int32(LAST), float(LAST)][turn * RANK % 3])
        elif name == "Reduce" and RANK != LAST:
            comm.Reduce(sendbuf, None, root=LAST)
        elif name == "Reduce":
            comm.Reduce(sendbuf, recvbuf, MPI.Op(MPI.SUM), LAST)
        else:
            getattr(comm, name)(sendbuf, recvbuf=recvbuf)
        return bytes(source), bytes(target)

    before = calls_made(fast)
    for turn in range(len(usable)):
        assert result(fast, turn) == result(PLAIN, turn)
    assert calls_made(fast) - before == len(usable)


@pytest.mark.parametrize("code", "?ilqdDg")
def test_ops_act_and_fail_as_in_mpi(fast, code):
    def result(comm, op):
        x = np.array([0, 1, RANK, 2]).astype(code)
        x.flags.writeable = RANK % 2
        out = np.zeros_like(x)
        return outcome(comm.Allreduce, x, out, op), out.tolist()

    for op in (MPI.SUM, MPI.MAX, MPI.BXOR, MPI.LAND, MPI.LXOR, MPI.MINLOC):
        assert result(fast, op) == result(PLAIN, op)


def test_bytes_pairs_and_user_ops(fast):
    def add(x, out, _datatype):
        np.frombuffer(out)[:] += np.frombuffer(x)

    def results(comm):
        bits, total = np.array([1 << RANK]), values()
        located = np.array([(-RANK, RANK)], np.dtype("f8,i4", align=True))
        comm.Allreduce(MPI.IN_PLACE, [bits, MPI.BYTE], MPI.BOR)
        comm.Allreduce(MPI.IN_PLACE, [located, MPI.DOUBLE_INT], MPI.MINLOC)
        comm.Allreduce(MPI.IN_PLACE, total, op)
        shared = np.array([(RANK, RANK)] * 3, located.dtype)
        comm.Bcast([shared, MPI.DOUBLE_INT], LAST)
        comm.Bcast([None, 0, MPI.INT] if RANK else np.zeros(0, "i"))
        return [x.tolist() for x in (bits, located, total, shared)]

    op = MPI.Op.Create(add, commute=True)
    assert results(fast) == results(PLAIN)
    op.Free()


def test_long_messages(fast):
    x = np.random.default_rng(RANK).integers(0, 1000, SIZE * 200_001)
    for name, length in (("Allreduce", len(x)), ("Alltoall", len(x)), ("Allgather", SIZE * len(x))):
        ours, theirs = np.zeros((2, length), x.dtype)
        getattr(fast, name)(x, ours)
        getattr(PLAIN, name)(x, theirs)
        assert np.array_equal(ours, theirs)


def test_invalid_arguments_raise_what_mpi4py_raises(fast):
    x, out = values(), values()
    uncommitted = MPI.DOUBLE.Create_contiguous(2)
    invalid = [
        ("Allreduce", x, out[1:]),
        ("Allreduce", x, out.astype("f")),
        ("Allreduce", x.astype("l"), out.astype("q")),
        ("Allreduce", x[::2], out[::2]),
        ("Allreduce", x, np.broadcast_to(out, out.shape)),
        ("Allreduce", x.astype(">d"), out.astype(">d")),
        ("Allreduce", x, out, "sum"),
        ("Allreduce", x, out, None),
        ("Allreduce", x, None),
        ("Allreduce", 1.0, out),
        ("Allreduce", [x, -1, MPI.DOUBLE], [out, -1, MPI.DOUBLE]),
        ("Allreduce", [x], out),
        ("Bcast", x, SIZE),
        ("Bcast", x, None),
        ("Bcast", np.zeros(2, "M8[s]")),
        ("Allreduce", [MPI.IN_PLACE, "?!"], out),
        ("Bcast", np.zeros(2, "i4,f8")),
        ("Bcast", np.zeros(9, "B")[1:].view("d")),
        ("Bcast", [x, uncommitted]),
        ("Bcast", [x, (1, COUNT + 1), MPI.DOUBLE]),
        ("Alltoall", x, [np.zeros(9, "B"), MPI.DOUBLE]),
        ("bcast", 1.0, SIZE),
        ("bcast", 1.0, "0"),
    ]
    fast.Allreduce(x, out)
    fast.Bcast(x)
    for name, *arguments in invalid:
        expected = outcome(getattr(PLAIN, name), *arguments)
        assert expected != "None", (name, arguments)
        assert outcome(getattr(fast, name), *arguments) == expected
    uncommitted.Free()
    assert fast.allreduce(1) == SIZE


@pytest.mark.parametrize("count", [1, 2])
def test_one_buffer_given_twice_is_up_to_the_library(fast, count):
    def result(comm):
        x = values()[:count]
        return outcome(comm.Allreduce, x, x), x.tolist()

    assert result(fast) == result(PLAIN)


NUMBERS = [
    0.1 * (RANK + 1) * 1e8**RANK,
    RANK - 1,
    2**62 + RANK,
    -(2**70) if RANK else 1,
    RANK % 2 == 0,
    float("nan") if RANK == LAST else 1.0,
    -0.0 if RANK else 0.0,
    1.0 if RANK else 1,
    np.float32(RANK / 3) if RANK else 0.25,
    np.int8(RANK),
    np.float64(RANK / 7),
    np.bool(RANK),
    np.complex128(RANK, 1),
    np.longdouble(RANK),
    fractions.Fraction(1, 3) if RANK == LAST else 1,
    [RANK],
]


def test_allreduce_keeps_pythons_meaning(fast):
    for number in NUMBERS:
        for op in (MPI.SUM, MPI.MIN, MPI.MAX, MPI.LAND, lambda a, b: (a, b)):
            assert repr(fast.allreduce(number, op=op)) == repr(PLAIN.allreduce(number, op=op))


def test_bcast_gives_every_rank_a_copy(fast):
    for obj in (*NUMBERS, None, {"a": [RANK]}, *("x" * n for n in range(45, 55)), "y" * 100_000):
        for root in (0, LAST):
            assert repr(fast.bcast(obj, root)) == repr(PLAIN.bcast(obj, root))
    mutable = [1]
    assert fast.bcast(mutable) is not mutable


def test_custom_pickle_is_used(fast):
    MPI.pickle.__init__(lambda obj, *_: json.dumps(obj).encode(), lambda s: json.loads(bytes(s)))
    try:
        results = fast.allreduce(np.float64(1)), fast.bcast(np.float64(1)), fast.bcast((1, 2))
    finally:
        MPI.pickle.__init__()
    assert repr(results) == repr((float(SIZE), 1.0, [1, 2]))


@several_ranks
def test_derived_communicators_are_accelerated(fast):
    duplicate, request = fast.Idup()
    request.Wait()
    cart = fast.Create_cart([SIZE, 1])
    group = fast.Get_group()
    derived = [
        (MPI.Intracomm, duplicate),
        (MPI.Intracomm, fast.Split(0, -RANK)),
        (MPI.Intracomm, fast.Create_group(group)),
        (MPI.Cartcomm, cart),
        (MPI.Cartcomm, cart.Sub([True, False])),
        (MPI.Cartcomm, cart.Clone()),
        (MPI.Distgraphcomm, fast.Create_dist_graph_adjacent([], [])),
    ]
    group.Free()
    for kind, comm in derived:
        assert isinstance(comm, kind)
        assert has_group(warm_up(comm))
        assert comm.allreduce(1) == SIZE
    for _, comm in derived:
        comm.Free()
        assert comm == MPI.COMM_NULL
    assert fast.Split(MPI.UNDEFINED) == MPI.COMM_NULL


@several_ranks
def test_intercommunicators_go_to_mpi(fast):
    side = fast.Split(RANK % 2)
    bridge = hpccoll.accelerate(side.Create_intercomm(0, fast, 1 - RANK % 2))
    for _ in range(130):
        assert bridge.allreduce(1) == bridge.remote_size
    merged = bridge.Merge()
    assert hpccoll.accelerate(merged) is merged
    for comm in (merged, bridge, side):
        comm.Free()


@several_ranks
def test_aliases_share_one_state(fast):
    plain = MPI.Intracomm(fast)
    alias = hpccoll.accelerate(plain)
    assert (alias == plain, plain == alias, alias.py2f()) == (True, True, plain.py2f())
    before = calls_made(fast)
    assert (alias if RANK else fast).allreduce(1) == SIZE
    (alias.barrier if RANK else fast.Barrier)()
    assert calls_made(fast) == before + 2


@several_ranks
def test_device_buffers_on_one_rank_keep_all_with_mpi(fast):
    comm, x = fast.Dup(), values()
    comm.Bcast(x if RANK else posing_as_device(x))
    assert not has_group(warm_up(comm))
    comm.Free()


def test_classes_and_pickles():
    class Own(MPI.Intracomm):
        def allreduce(self, number):
            return self.scale * super().allreduce(number)

    own = Own(PLAIN.Dup())
    own.scale = 2
    accelerated = warm(own)
    assert isinstance(accelerated, Own)
    assert accelerated.allreduce(1) == 2 * SIZE
    with pytest.raises(ValueError, match="cannot serialize"):
        pickle.dumps(accelerated)
    own.Free()

    world = hpccoll.accelerate(PLAIN)
    assert pickle.loads(pickle.dumps(world)) == copy.deepcopy(world) == PLAIN
    assert hpccoll.accelerate(pkl5.Intracomm(PLAIN)).bcast(RANK) == 0
    assert not hpccoll.accelerate(MPI.COMM_NULL)
    with pytest.raises(TypeError, match="mpi4py communicator"):
        hpccoll.accelerate(None)


def test_slots_are_kept():
    class Labelled(MPI.Intracomm):
        __slots__ = ("label", "unset")

    comm = Labelled(PLAIN)
    comm.label = "ocean"
    assert hpccoll.accelerate(comm).label == "ocean"


def masked(x):
    return np.ma.array(x.view(np.float64))


def as_bfloat16(x):
    torch = pytest.importorskip("torch")
    return torch.from_numpy(x).view(torch.bfloat16)


def as_device_records(x):
    interface = {"data": (x.ctypes.data, False), "shape": (2,), "typestr": "|V8", "version": 3}
    return types.SimpleNamespace(__cuda_array_interface__=interface)


@several_ranks
@pytest.mark.parametrize(
    "form", [masked, as_device_records, pytest.param(as_bfloat16, marks=pytest.mark.slow)]
)
def test_an_unusual_array_on_one_rank_does_not_part_it_from_the_others(fast, form):
    expected = np.arange(16, dtype=np.uint8)
    unusual = form(expected)
    # Alone, so that a rank which left for MPI fails here, and does not hang below.
    assert messages.read(unusual, must_write=False).block_bytes == expected.nbytes
    x = np.zeros_like(expected)
    fast.Bcast(x if RANK else unusual)
    assert RANK == 0 or (x == expected).all()
