"""The same mpi4py calls, on an accelerated and on a plain communicator, must end alike."""

import contextlib
import copy
import ctypes
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import dtlib, pkl5

import hpccoll
from hpccoll.interop.mpi4py import setup
from hpccoll.interop.mpi4py.layout import Method
from support import mpi4py_calls
from support.accelerated import calls_made, has_group, warm
from support.mpi4py_buffers import Memory, OnlyDLPack
from support.mpi4py_calls import KINDS, Call, portrait

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
CALLS_OF_A_KIND = 100 if SIZE <= 2 else 30  # more ranks may share cores
BUFFER_CALLS = [method.name for method in Method if method is not Method.Barrier]
OPS = sorted(name for name, value in vars(MPI).items() if isinstance(value, MPI.Op))
DATATYPES = {
    name: value
    for name, value in sorted(vars(MPI).items())
    if isinstance(value, MPI.Datatype) and value != MPI.DATATYPE_NULL and value.size > 0
}


@pytest.fixture(scope="module", autouse=True)
def _set_up_early():
    """Freeing communicators would otherwise put off the next one's set-up, further each time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(setup, "REPAYING_USE", 0)
        patch.setattr(setup, "_use_needed", setup.FIRST_USE)
        yield


@pytest.fixture(scope="module")
def plain():
    comm = WORLD.Dup()
    yield comm
    comm.Free()


@pytest.fixture(scope="module")
def fast():
    comm = warm(WORLD.Dup())
    yield comm
    comm.Free()


def assert_none_anywhere(differences):
    """All ranks fail together."""
    everyones = [
        f"rank {rank}: {x}" for rank, xs in enumerate(WORLD.allgather(differences)) for x in xs
    ]
    assert not everyones, f"{len(everyones)} differences:\n" + "\n".join(everyones[:20])


def differences_in_random_calls(plain, fast, kinds, name):
    differences = []
    for index, kind in enumerate(kinds):
        seed = f"{name} {index}"
        expected, call = Call(plain, seed).outcome(kind), Call(fast, seed)
        try:
            found = call.outcome(kind)
        except Exception as error:
            error.add_note(f"seed {seed!r}: {call.story}")
            raise
        if found != expected:
            differences.append(
                f"{seed!r}: {call.story}: {found[0]!r:.200}, not {expected[0]!r:.200}"
            )
    return differences


def attempt(call, comm):
    try:
        return call(comm)
    except MPI.Exception as error:
        return type(error), error.Get_error_class()
    except Exception as error:
        return type(error)


def differences_in(calls, plain, fast):
    differences = []
    for name, call in calls.items():
        expected, found = attempt(call, plain), attempt(call, fast)
        if found != expected:
            differences.append(f"{name}: {found!r:.200}, not {expected!r:.200}")
    return differences


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_random_calls_of_one_kind(plain, fast, kind):
    is_ours = kind in mpi4py_calls.TAKEN_OVER
    kinds = [kind] * (CALLS_OF_A_KIND if is_ours else CALLS_OF_A_KIND // 5)
    before = calls_made(fast)
    assert_none_anywhere(differences_in_random_calls(plain, fast, kinds, kind.__name__))
    if is_ours and SIZE > 1:
        assert calls_made(fast) - before > CALLS_OF_A_KIND / 5


def test_a_random_program_from_before_set_up_and_on_one_handle():
    plain = WORLD.Dup()
    fast = hpccoll.accelerate(plain)
    differences = differences_in_random_calls(plain, fast, KINDS * 5, "before")
    differences += differences_in_random_calls(plain, warm(fast), KINDS * 5, "after")
    fast.Free()
    assert_none_anywhere(differences)


def test_a_random_program_where_ranks_share_no_memory(plain, monkeypatch):
    """As on several nodes, the gathers, scatters and uneven calls are then left to MPI."""
    monkeypatch.setenv("HPCCOLL_SHARED_MEMORY", "0")
    fast = warm(WORLD.Dup())
    differences = differences_in_random_calls(plain, fast, KINDS * 3, "apart")
    fast.Gather(np.zeros(1), np.zeros(SIZE))
    is_left_to_mpi = getattr(fast.Gather, "__func__", None) is MPI.Comm.Gather
    fast.Free()
    assert_none_anywhere(differences)
    assert is_left_to_mpi


def _row_of_a_grid(comm):
    grid = comm.Create_cart([1, SIZE], periods=[True, False])
    row = grid.Sub([False, True])
    grid.Free()
    return row


def _nonblocking_duplicate(comm):
    duplicate, request = comm.Idup()
    request.Wait()
    return duplicate


def _all_but_the_first(comm):
    everyone = comm.Get_group()
    group = everyone.Excl([0])
    made = comm.Create(group)
    group.Free()
    everyone.Free()
    return made


DERIVATIONS = {
    "Dup": lambda comm: comm.Dup(),
    "Idup": _nonblocking_duplicate,
    "Split backwards": lambda comm: comm.Split(key=-RANK),
    "Split by parity": lambda comm: comm.Split(RANK % 2),
    "Split_type": lambda comm: comm.Split_type(MPI.COMM_TYPE_SHARED),
    "Create": _all_but_the_first,
    "Create_cart and Sub": _row_of_a_grid,
    "a distributed graph": lambda comm: comm.Create_dist_graph_adjacent([RANK], [RANK]),
}


@pytest.mark.parametrize("name", DERIVATIONS)
def test_derived_communicators(plain, fast, name):
    expected, found = (DERIVATIONS[name](comm) for comm in (plain, fast))
    assert isinstance(found, type(expected))
    assert (found == MPI.COMM_NULL) == (expected == MPI.COMM_NULL)
    differences = []
    if expected != MPI.COMM_NULL:
        differences = differences_in_random_calls(expected, warm(found), KINDS, name)
        expected.Free()
        found.Free()
        assert found == MPI.COMM_NULL
    assert_none_anywhere(differences)


@pytest.mark.skipif(SIZE < 2, reason="needs two groups")
def test_intercommunicators(plain, fast):
    def across(comm):
        is_first = RANK == 0
        side = comm.Split(int(is_first))
        bridge = side.Create_intercomm(0, comm, int(is_first))
        if comm is fast:
            bridge = hpccoll.accelerate(bridge)
        seen, total = [], np.zeros(2)
        for step in range(50):
            bridge.Allreduce(np.full(2, RANK + step, float), total)
            root = MPI.ROOT if is_first else 0
            seen += [total.tolist(), bridge.allreduce(RANK + 0.5), bridge.bcast(step, root)]
        merged = bridge.Merge(is_first)
        seen += [merged.allreduce([RANK]), merged.allreduce(RANK)]
        for made in (merged, bridge, side):
            made.Free()
        return seen

    assert_none_anywhere([] if across(plain) == across(fast) else ["the results differ"])


def test_threads_on_a_communicator_each(plain, fast):
    pairs = [(plain.Dup(), warm(fast.Dup())) for _ in range(2)]
    results = []
    # mpi4py duplicates a communicator in its first allreduce, which two threads can deadlock in.
    for pair in pairs:
        for comm in pair:
            comm.allreduce([])

    def work(*pair):
        results.append(differences_in_random_calls(*pair, mpi4py_calls.TAKEN_OVER * 2, "thread"))

    threads = [threading.Thread(target=work, args=pair) for pair in pairs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for pair in pairs:
        for comm in pair:
            comm.Free()
    assert results == [[], []]


def _numpy_dtype(datatype):
    with contextlib.suppress(ValueError, KeyError, TypeError):
        dtype = dtlib.to_numpy_dtype(datatype)
        if dtype.itemsize == datatype.extent:
            return dtype
    return None


def test_every_predefined_datatype_with_every_op(plain, fast):
    """Most pairs are illegal, and each MPI has its own view of which."""

    def reduction(datatype, dtype, op):
        values = np.random.default_rng(RANK).integers(0, 3, 9).astype(dtype)
        if dtype.kind in "iu" and op in (MPI.MIN, MPI.MAX):
            values[RANK % 2 :: 2] = ~values[RANK % 2 :: 2]  # sets the sign bit

        def call(comm):
            sent, received = Memory(values), Memory(np.ones_like(values))
            comm.Allreduce([sent.values, datatype], [received.values, datatype], op)
            return received.contents(is_reduced=True)[::-1], sent.contents(is_reduced=True)

        return call

    calls = {
        f"{op} of {name}": reduction(datatype, dtype, getattr(MPI, op))
        for name, datatype in DATATYPES.items()
        if (dtype := _numpy_dtype(datatype)) is not None
        for op in OPS
    }
    assert_none_anywhere(differences_in(calls, plain, fast))


def test_every_predefined_datatype_is_moved(plain, fast):
    def movement(datatype, name):
        def call(comm):
            noise = np.random.default_rng(RANK).integers(256, size=3 * SIZE * datatype.extent)
            sent, received = Memory(noise.astype(np.uint8)), Memory(np.zeros(len(noise), np.uint8))
            messages = [[memory.values, 3, datatype] for memory in (sent, received)]
            getattr(comm, name)(*messages[: 1 if name == "Bcast" else 2])
            return sent.contents(False), received.contents(False)

        return call

    calls = {
        f"{call} of {name}": movement(datatype, call)
        for name, datatype in DATATYPES.items()
        for call in ("Bcast", "Allgather", "Alltoall")
    }
    assert_none_anywhere(differences_in(calls, plain, fast))


def test_a_long_broadcast_of_padded_records(plain, fast):
    dtype = np.dtype("i1,f8,i4", align=True)
    record = dtlib.from_numpy_dtype(dtype).Commit()

    def call(comm):
        records = np.full(33_001, RANK + 1).astype(dtype)
        comm.Bcast([records, record])
        return records.tolist()

    differences = differences_in({"Bcast": call}, plain, fast)
    record.Free()
    assert_none_anywhere(differences)


class _Index:
    def __index__(self):
        return 2


class _Integral:
    def __int__(self):
        return 2


# Each makes a message of an array of doubles. Which are legal is for mpi4py to say.
RARE_SPELLINGS = {
    "a masked array": np.ma.array,
    "unaligned": lambda x: Memory(x, misalignment=1).values,
    "unaligned, with a datatype": lambda x: [Memory(x, misalignment=1).values, MPI.DOUBLE],
    "swapped, with a datatype": lambda x: [x.view(x.dtype.newbyteorder()), MPI.DOUBLE],
    "explicit byte order": lambda x: x.view(x.dtype.newbyteorder("<")),
    "dates, with a datatype": lambda x: [x.view("M8[s]"), MPI.DOUBLE],
    "records, with a datatype": lambda x: [x.view("i4,i4"), MPI.DOUBLE],
    "bfloat16, with a datatype": lambda x: [x.view(ml_dtypes.bfloat16), MPI.DOUBLE],
    "ctypes": np.ctypeslib.as_ctypes,
    "a ctypes scalar": lambda x: ctypes.c_double.from_buffer(x),
    "ctypes integers": lambda x: np.ctypeslib.as_ctypes(x.view(np.int64)),
    "DLPack": OnlyDLPack,
    "DLPack of integers": lambda x: OnlyDLPack(x.view(np.int64)),
    "DLPack of complex numbers": lambda x: OnlyDLPack(x.view(complex)),
    "DLPack in Fortran order": lambda x: OnlyDLPack(x.reshape(2, 2).T),
    "a strided axis of length 1": lambda x: x.reshape(1, -1)[::2],
    "a sized typecode": lambda x: [x, "f8"],
    "a typecode with a byte order": lambda x: [x, "<d"],
    "a typecode in bytes": lambda x: [x, 2, b"d"],
    "a typecode from NumPy": lambda x: [x, np.str_("d")],
    "no count and no datatype": lambda x: [x, None, None],
    "four fields": lambda x: [x, None, None, None],
    "a list for count and offset": lambda x: [x, [2, 1]],
    "no offset": lambda x: [x, (2, None), MPI.DOUBLE],
    "a count of True": lambda x: [x, True],
    "a count with __index__": lambda x: [x, _Index(), MPI.DOUBLE],
    "a count with __int__": lambda x: [x, _Integral(), MPI.DOUBLE],
    "a count in an array": lambda x: [x, np.array(2), MPI.DOUBLE],
    "a count of a float": lambda x: [x, 2.0, MPI.DOUBLE],
    "a count beyond a view": lambda x: [x[:1], 4, MPI.DOUBLE],
    "an empty view with a count": lambda x: [x[:0], 4, MPI.DOUBLE],
    "an alias of a datatype": lambda x: [x, MPI.Datatype(MPI.DOUBLE)],
}


@pytest.mark.parametrize("method", ["Allreduce", "Bcast"])
def test_what_mpi4py_accepts_is_taken_over_however_rare(plain, fast, method):
    """Were one passed on, a rank that alone used it would leave the others waiting."""

    def with_spelling(spell):
        def call(comm):
            values = np.arange(4.0) + RANK
            before = calls_made(fast)
            getattr(comm, method)(*([MPI.IN_PLACE] if method == "Allreduce" else []), spell(values))
            return values.tolist(), comm is plain or SIZE == 1 or calls_made(fast) > before

        return call

    calls = {name: with_spelling(spell) for name, spell in RARE_SPELLINGS.items()}
    assert_none_anywhere(differences_in(calls, plain, fast))


def _read_only(count):
    return np.frombuffer(bytes(8 * count))


def _with_uncommitted_type(comm):
    datatype = MPI.DOUBLE.Create_contiguous(2)
    try:
        comm.Bcast([np.zeros(2), datatype])
    finally:
        datatype.Free()


def _on_a_freed_communicator(comm):
    duplicate = comm.Dup()
    if type(comm) is not MPI.Intracomm:
        warm(duplicate)
    duplicate.Free()
    duplicate.Allreduce(MPI.IN_PLACE, np.zeros(1))


BAD_MESSAGES = {
    "a number": lambda: 1.0,
    "a list of numbers": lambda: [1.0, 2.0],
    "text": lambda: "text",
    "an empty list": list,
    "a list of one": lambda: [np.zeros(SIZE)],
    "a list of five": lambda: [np.zeros(SIZE), 1, 0, MPI.DOUBLE, 0],
    "a strided array": lambda: np.zeros(4 * SIZE)[::2],
    "a reversed array": lambda: np.zeros(2 * SIZE)[::-1],
    "objects": lambda: np.zeros(SIZE, object),
    "records": lambda: np.zeros(SIZE, "i4,f8"),
    "dates": lambda: np.zeros(SIZE, "M8[s]"),
    "strings": lambda: np.zeros(SIZE, "U3"),
    "swapped bytes": lambda: np.zeros(SIZE, np.dtype(float).newbyteorder()),
    "a negative count": lambda: [np.zeros(SIZE), -1, MPI.DOUBLE],
    "a fractional count": lambda: [np.zeros(SIZE), 1.0, MPI.DOUBLE],
    "a negative offset": lambda: [np.zeros(SIZE), (1, -1), MPI.DOUBLE],
    "an offset past the end": lambda: [np.zeros(SIZE), (None, SIZE + 1), MPI.DOUBLE],
    "a ragged length": lambda: [bytearray(8 * SIZE + 1), MPI.DOUBLE],
    "an unknown typecode": lambda: [np.zeros(SIZE), "nonsense"],
    "a dtype for a datatype": lambda: [np.zeros(SIZE), np.dtype(float)],
}
ILLEGAL_CALLS = {
    "read-only result": lambda comm: comm.Allreduce(np.zeros(2), _read_only(2)),
    "read-only in place": lambda comm: comm.Allreduce(MPI.IN_PLACE, _read_only(2)),
    "read-only gather": lambda comm: comm.Allgather(np.zeros(1), _read_only(SIZE)),
    "read-only exchange": lambda comm: comm.Alltoall(np.zeros(SIZE), _read_only(SIZE)),
    "counts differ": lambda comm: comm.Allreduce(np.zeros(2), np.zeros(3)),
    "types differ": lambda comm: comm.Allreduce(np.zeros(2), np.zeros(2, np.int64)),
    "no result": lambda comm: comm.Allreduce(np.zeros(2), None),
    "result in place": lambda comm: comm.Allreduce(np.zeros(2), MPI.IN_PLACE),
    "op by name": lambda comm: comm.Allreduce(np.zeros(2), np.zeros(2), "sum"),
    "op of None": lambda comm: comm.Allreduce(np.zeros(2), np.zeros(2), None),
    "op of Python's": lambda comm: comm.Allreduce(np.zeros(2), np.zeros(2), max),
    "missing argument": lambda comm: comm.Allreduce(np.zeros(2)),
    "unknown keyword": lambda comm: comm.Bcast(buffer=np.zeros(2)),
    "argument to Barrier": lambda comm: comm.Barrier(0),
    "uneven gather": lambda comm: comm.Allgather(np.zeros(1), np.zeros(SIZE + 1)),
    "uneven exchange": lambda comm: comm.Alltoall(np.zeros(SIZE + 1), np.zeros(SIZE + 1)),
    "too few counts": lambda comm: comm.Allgatherv(np.zeros(1), [np.zeros(9), [1] * (SIZE - 1)]),
    "counts of text": lambda comm: comm.Allgatherv(np.zeros(1), [np.zeros(9), ["1"] * SIZE]),
    "too few types": lambda comm: comm.Alltoallw([np.zeros(9), []], [np.zeros(9), []]),
    "codes for types": lambda comm: comm.Alltoallw(*([np.zeros(9), ["d"] * SIZE] for _ in "ab")),
    "counts that do not add up": lambda comm: comm.Reduce_scatter(
        np.zeros(SIZE + 1), np.zeros(1), [1] * SIZE
    ),
    "too few items": lambda comm: comm.scatter([], root=RANK),
    "items that are no sequence": lambda comm: comm.scatter(1, root=RANK),
    "allgather of what does not pickle": lambda comm: comm.allgather(threading.Lock()),
    "uncommitted type": _with_uncommitted_type,
    "freed communicator": _on_a_freed_communicator,
    "allreduce by name": lambda comm: comm.allreduce(lambda: 0, "sum"),
    "allreduce of what does not pickle": lambda comm: comm.allreduce(threading.Lock()),
}


@pytest.mark.parametrize("name", BUFFER_CALLS)
def test_bad_messages_raise_the_same_errors(plain, fast, name):
    def with_message(make):
        arity = 1 if name == "Bcast" else 2
        return lambda comm: getattr(comm, name)(*(make() for _ in range(arity)))

    calls = {fault: with_message(make) for fault, make in BAD_MESSAGES.items()}
    if name.endswith("v"):  # there these mean something else
        calls = {fault: call for fault, call in calls.items() if "offset" not in fault}
    assert_none_anywhere(differences_in(calls, plain, fast))
    assert fast.allreduce(1) == SIZE


def test_illegal_calls_raise_the_same_errors(plain, fast):
    calls = dict(ILLEGAL_CALLS)
    for root in (SIZE, -7, 2**40, 0.0, "0", None):
        calls[f"Bcast from {root!r}"] = lambda comm, root=root: comm.Bcast(np.zeros(1), root)
        calls[f"bcast from {root!r}"] = lambda comm, root=root: comm.bcast(1.0, root)
        for name in ("reduce", "gather", "scatter"):
            calls[f"{name} at {root!r}"] = lambda comm, name=name, root=root: getattr(comm, name)(
                [1] * SIZE, root=root
            )
        calls[f"Gather to {root!r}"] = lambda comm, root=root: comm.Gather(
            np.zeros(1), np.zeros(SIZE), root
        )
        calls[f"Reduce to {root!r}"] = lambda comm, root=root: comm.Reduce(
            np.zeros(1), np.zeros(1), root=root
        )
    assert_none_anywhere(differences_in(calls, plain, fast))
    assert fast.allreduce(1) == SIZE


def test_a_call_refused_on_one_rank_can_be_made_again(plain, fast):
    """mpi4py refuses it before anything is sent, so the other ranks never know."""
    cold = fast.Dup()

    def retry(comm):
        values = np.arange(8.0) + RANK
        if RANK == 0:
            with pytest.raises((ValueError, BufferError)):
                comm.Allreduce(MPI.IN_PLACE, values[::2])
        comm.Allreduce(MPI.IN_PLACE, values)
        return values.tolist()

    assert retry(fast) == retry(plain)
    for _ in range(setup.FIRST_USE + 1):
        assert retry(cold) == retry(plain)
    assert SIZE == 1 or has_group(cold)
    cold.Free()


def test_arrays_that_change_between_calls(plain, fast):
    """Whatever is remembered about a buffer must not outlive a change to it."""

    def program(comm):
        seen, values = [], np.zeros(6)

        def step():
            values.view(np.uint8)[:] = 0
            values[...] = RANK + 1
            seen.append(attempt(lambda comm: comm.Allreduce(MPI.IN_PLACE, values), comm))
            seen.append(portrait(values))

        for size in (6, 6, 6, 5000, 5000, 2):
            values.resize(size, refcheck=False)
            step()
        message = [values, 2, MPI.DOUBLE]
        for message[1] in (2, 2, 1, 0):
            comm.Allreduce(MPI.IN_PLACE, message)
            seen.append(portrait(values))
        values.flags.writeable = False
        seen.append(attempt(lambda comm: comm.Allreduce(MPI.IN_PLACE, values), comm))
        return seen

    assert program(fast) == program(plain)


def test_handles_that_mpi_reuses(plain, fast):
    def program(comm):
        seen = []
        for stride in (1, 1, 2, 1, 3):
            datatype = MPI.DOUBLE.Create_vector(2, 1, stride).Commit()
            values = np.arange(6.0) + RANK
            gathered = np.zeros((3, 2 * SIZE))
            for row in gathered:
                comm.Allgatherv([values, 1, datatype], row)
            comm.Bcast([values, 1, datatype])
            datatype.Free()
            seen += [values.tolist(), gathered.tolist()]
        return seen

    assert program(fast) == program(plain)


def test_it_serves_wherever_a_communicator_does(plain, fast):
    uses = {
        "copy": lambda comm: copy.copy(comm) == comm,
        "deepcopy": lambda comm: copy.deepcopy(comm) == comm,
        "pickle": lambda comm: pickle.loads(pickle.dumps(comm)) == comm,
        "hash": lambda comm: {comm: 1}[comm],
        "constructor": lambda comm: MPI.Intracomm(comm).allreduce(RANK),
        "own constructor": lambda comm: type(comm)(comm).allreduce(RANK),
        "Fortran handle": lambda comm: MPI.Comm.f2py(comm.py2f()).allreduce(RANK),
        "own Fortran handle": lambda comm: comm.f2py(comm.py2f()).allreduce(RANK),
        "pkl5": lambda comm: pkl5.Intracomm(comm).bcast(RANK),
        "unbound method": lambda comm: MPI.Comm.allreduce(comm, RANK),
    }
    assert_none_anywhere(differences_in(uses, plain, fast))
