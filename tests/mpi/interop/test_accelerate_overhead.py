"""Calls that repeat run no more of hpccoll's Python than their one method, taken over or not."""

import array

import numpy as np
import pytest
from mpi4py import MPI

import hpccoll
from support.accelerated import calls_made, warm
from support.calls import python_calls_in
from support.mpi4py_buffers import OnlyDLPack

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
COUNT = 4
pytestmark = pytest.mark.skipif(SIZE == 1, reason="one rank is left to MPI")


@pytest.fixture(scope="module")
def comm():
    comm = warm(WORLD.Dup())
    yield comm
    comm.Free()


def our_functions_in(call, *arguments):
    """Return the names of those that run when the call is made again."""
    call(*arguments)
    return python_calls_in(lambda: call(*arguments))[1]


FORMS = {
    "subclass": lambda x: x.view(np.recarray),
    "array": lambda x: array.array("d", x),
    "ctypes": lambda x: np.ctypeslib.as_ctypes(x),
    "type code": lambda x: [x, "d"],
    "count": lambda x: (x, COUNT),
    "NumPy count": lambda x: [x, np.int32(COUNT), MPI.Datatype(MPI.DOUBLE)],
    "offset": lambda x: [np.append(x, x), (COUNT, 1), MPI.DOUBLE],
}


@pytest.mark.parametrize("form", FORMS)
def test_buffers_of_any_form(comm, form):
    def buffer(blocks=1):
        return FORMS[form](np.ones(COUNT * blocks))

    calls = {
        "Allreduce": (None, buffer(), MPI.Op(MPI.MAX)),
        "Bcast": (buffer(), np.int64(0)),
        "Allgather": (buffer(), buffer(SIZE)),
        "Scatter": (buffer(SIZE), buffer()),
        "Scan": (buffer(), buffer()),
    }
    for name, arguments in calls.items():
        before = calls_made(comm)
        assert our_functions_in(getattr(comm, name), *arguments) == [name]
        assert calls_made(comm) == before + 2


def test_empty_and_uneven_blocks_and_gaps(comm):
    counts, x = list(range(SIZE)), np.ones(SIZE * SIZE)
    columns = [MPI.DOUBLE.Create_vector(SIZE, 1, SIZE).Commit()] * SIZE
    places = [1] * SIZE, [8 * rank for rank in range(SIZE)]
    calls = {
        "Allreduce": (MPI.IN_PLACE, np.ones(0)),
        "Reduce_scatter": (x[: sum(counts)], np.ones(RANK), counts),
        "Allgatherv": (np.ones(RANK), [x, counts]),
        "Gatherv": (np.ones(1), [x, 1, 2, "d"]),
        "Alltoallv": (MPI.IN_PLACE, [np.ones(2 * x.size), [RANK + rank for rank in range(SIZE)]]),
        "Reduce": ([x, 1, MPI.DOUBLE_INT], [x.copy(), 1, MPI.DOUBLE_INT], MPI.MINLOC),
        "Bcast": ([x, 1, columns[0]],),
        "Allgather": ([x, 1, columns[0]], x.copy()),
        "Alltoallw": ([x.copy(), places, columns], [x, places, columns]),
    }
    for name, arguments in calls.items():
        assert our_functions_in(getattr(comm, name), *arguments) == [name]
    columns[0].Free()


def test_an_array_with_only_dlpack_is_not_examined(comm):
    x = np.ones(COUNT)
    assert "examine" not in our_functions_in(comm.Allreduce, MPI.IN_PLACE, OnlyDLPack(x))
    assert x.tolist() == [SIZE**2] * COUNT


def test_ops_and_datatypes_that_are_passed_on(comm):
    own_op, x = MPI.Op.Create(lambda *_: None), np.ones(COUNT, int)
    before = calls_made(comm)
    for arguments in [
        (MPI.IN_PLACE, OnlyDLPack(x), own_op),
        (x.copy(), x, MPI.LXOR),
        (MPI.IN_PLACE, np.ones(COUNT, np.longdouble)),
        (MPI.IN_PLACE, [x, MPI.INTEGER]),
    ]:
        assert our_functions_in(comm.Allreduce, *arguments) == ["Allreduce"]
    assert calls_made(comm) == before
    own_op.Free()


def test_a_run_of_other_objects_goes_straight_to_mpi4py_until_numbers_return(comm):
    before = calls_made(comm)
    assert all(comm.allreduce([step]) == [step] * SIZE for step in range(100))
    assert calls_made(comm) - before < 15
    before = calls_made(comm)
    assert all(comm.allreduce(step) == step * SIZE for step in range(100))
    assert calls_made(comm) - before > 80


def test_a_communicator_that_is_left_to_mpi_has_mpi4pys_own_methods():
    alone = hpccoll.accelerate(MPI.COMM_SELF)
    assert our_functions_in(lambda: alone.Allreduce(MPI.IN_PLACE, np.ones(1))) == []
    assert our_functions_in(lambda: alone.barrier()) == []
    assert our_functions_in(lambda: alone.allgather(1)) == []
