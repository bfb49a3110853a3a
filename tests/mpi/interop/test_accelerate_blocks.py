"""The calls on a block for each rank, on an accelerated and on a plain communicator."""

import array

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

from hpccoll.interop.mpi4py import datatypes
from support.accelerated import warm

pytestmark = pytest.mark.mpi

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


@pytest.fixture(scope="module")
def comm():
    comm = warm(WORLD.Dup())
    yield comm
    comm.Free()


def values(*shape):
    return np.random.default_rng(RANK).integers(99, size=shape).astype(float)


def compare(comm, call):
    """The first call is read by Python, and the later ones by compiled code."""
    expected = call(WORLD)
    for _ in range(3):
        assert_array_equal(call(comm), expected)


@pytest.mark.parametrize("scale", [1, 9000])
@pytest.mark.parametrize("in_place", [False, True])
def test_uneven_blocks_with_gaps(comm, scale, in_place):
    counts, root = [scale * (rank % 3) + rank for rank in range(SIZE)], SIZE - 1
    starts = np.cumsum([3, *counts[:0:-1]])[::-1] + 2 * np.arange(SIZE)[::-1]
    length, own = sum(counts) + 3 * SIZE + 3, values(counts[RANK])

    def gather(comm):
        whole = values(length)
        comm.Gatherv(
            MPI.IN_PLACE if in_place and root == RANK else own, [whole, (counts, starts)], root
        )
        return whole

    def scatter(comm):
        part, spec = own.copy(), [values(length), counts, starts, MPI.DOUBLE]
        comm.Scatterv(spec, MPI.IN_PLACE if in_place and root == RANK else part, root)
        return part

    def all_gather(comm):
        whole = values(length)
        comm.Allgatherv(MPI.IN_PLACE if in_place else own, [whole, counts, list(starts), "d"])
        return whole

    def all_to_all(comm):
        lengths = [scale * (RANK + rank) for rank in range(SIZE)]
        out = values(sum(lengths)) + 1
        comm.Alltoallv(MPI.IN_PLACE if in_place else [out - 1, lengths], [out, lengths])
        return out

    def reduce_scatter(comm):
        whole, part = values(sum(counts)), own.copy()
        comm.Reduce_scatter(*((MPI.IN_PLACE, whole) if in_place else (whole, part)), counts)
        return whole[: counts[RANK]] if in_place else part

    for call in (gather, scatter, all_gather, all_to_all, reduce_scatter):
        compare(comm, call)


@pytest.mark.parametrize("make", [np.array, lambda x: array.array("d", x)])
def test_equal_blocks_and_scans(comm, make):
    for name, sent, received in [
        ("Gather", 5, 5 * SIZE),
        ("Scatter", 5 * SIZE, 5),
        ("Reduce_scatter_block", 5 * SIZE, 5),
        ("Scan", 5, 5),
        ("Exscan", 5, 5),
    ]:

        def call(comm, name=name, sent=sent, received=received):
            out = make(np.zeros(received))
            getattr(comm, name)(make(values(sent)), out)
            return [] if name == "Exscan" and RANK == 0 else out

        compare(comm, call)


@pytest.mark.parametrize("edge", [2, 23])
@pytest.mark.parametrize("order", [MPI.ORDER_C, MPI.ORDER_F])
def test_pencils_by_subarray_types(comm, edge, order):
    def slabs(shape, axis):
        part = [edge if each == axis else length for each, length in enumerate(shape)]
        starts = np.eye(3, dtype=int)[axis] * edge
        return [
            MPI.DOUBLE.Create_subarray(shape, part, starts * rank, order).Commit()
            for rank in range(SIZE)
        ]

    before, after = (edge, 3 * edge, edge * SIZE), (edge * SIZE, 3 * edge, edge)
    sent, received = slabs(before, 2), slabs(after, 0)

    def call(comm):
        out = np.zeros(after)
        comm.Alltoallw([values(*before), ([1] * SIZE, [0] * SIZE), sent], [out, received])
        return out

    compare(comm, call)
    known = len(datatypes.addresses)
    for datatype in sent + received:
        datatype.Free()
    assert SIZE == 1 or len(datatypes.addresses) == known - 2 * SIZE


def test_columns_by_resized_vectors_and_odd_types(comm):
    vector = MPI.DOUBLE.Create_vector(4, 1, 3 * SIZE)
    column = vector.Create_resized(0, 8).Commit()
    scattered = MPI.DOUBLE.Create_indexed([1, 3], [5, 0]).Commit()

    def call(comm):
        matrix, own = values(4, 3 * SIZE), np.zeros(18)
        comm.Scatter([matrix, 3, column], [own, 3, scattered])
        comm.Gatherv([own[::-1].copy(), 12], [matrix, 3, None, column])
        return [*matrix.ravel(), *own]

    compare(comm, call)
    for datatype in (vector, column, scattered):
        datatype.Free()


@pytest.mark.parametrize("op", [MPI.MINLOC, MPI.MAXLOC])
@pytest.mark.parametrize(("dtype", "name"), [("f8,i4", "DOUBLE_INT"), ("i2,i4", "SHORT_INT")])
@pytest.mark.parametrize(("align", "count"), [(True, 30), (False, 1)])
def test_places_of_extremes(comm, op, dtype, name, align, count):
    if not align and name == "SHORT_INT":
        pytest.skip("its gap is between its fields")

    def call(comm):
        x = np.array([(value % 3, RANK) for value in values(count)], np.dtype(dtype, align=align))
        comm.Allreduce(MPI.IN_PLACE, [x, count, getattr(MPI, name)], op)
        return x

    compare(comm, call)


@pytest.mark.parametrize("count", [1, 20_000])
@pytest.mark.parametrize(("dtype", "name"), [("f8,i4,i4", "DOUBLE_INT"), ("i2,i2,i4", "SHORT_INT")])
def test_the_gap_in_a_pair_keeps_what_it_holds(comm, dtype, name, count):
    gap = "f2" if name == "DOUBLE_INT" else "f1"
    for _ in range(3):
        x = np.full(count, RANK + 1).astype(dtype)
        comm.Allreduce(MPI.IN_PLACE, [x, getattr(MPI, name)], MPI.MINLOC)
        for field in x.dtype.names:
            assert_array_equal(x[field], RANK + 1 if field == gap else 1)


@pytest.mark.parametrize("item", [RANK + 0.5, None, [RANK] * 3, "x" * 200_000 * RANK], ids=type)
def test_objects(comm, item):
    def call(comm):
        dealt = comm.scatter(([item, rank] for rank in range(SIZE)), SIZE - 1)
        total = None if item is None else comm.reduce(item, root=SIZE - 1)
        return [comm.allgather(item), comm.gather(item), comm.scatter([item] * SIZE), dealt, total]

    assert call(comm) == call(comm) == call(WORLD)
