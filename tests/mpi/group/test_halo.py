"""Halo exchanges on real ranks."""

import time

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal

from hpccoll import Mesh, MismatchError, Plan
from support.calls import assert_usable
from support.halos import before_and_after, random_case
from support.layouts import LAYOUTS

pytestmark = pytest.mark.mpi
needs_peers = pytest.mark.skipif(MPI.COMM_WORLD.size == 1, reason="needs a neighbour")

DTYPES = [np.float64, np.float32, np.int8, np.int16, np.complex128]
SHAPES = [{"x": -1}, {"y": -1, "x": -1}, {"z": 1, "y": -1, "x": -1}]


@pytest.fixture(scope="module")
def plane(world):
    with Mesh(world, {"y": -1, "x": -1}) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def line(world):
    with Mesh(world, {"x": -1}) as mesh:
        yield mesh


def torus_case(mesh, rank, shape=(13, 14), seed=0):
    axes = len(mesh.shape)
    whole = np.random.default_rng(seed).random(shape)
    return before_and_after(mesh, rank, whole, [1] * axes, [True] * axes)


@pytest.mark.parametrize("shape", [(7, 5), (1, 0, 3), (12, 2, 2, 2)])
def test_local_slices_divide_as_array_split_does(plane, shape):
    block = whole = np.arange(np.prod(shape)).reshape(shape)
    for axis, name in enumerate("yx"):
        block = np.array_split(block, plane.shape[name], axis)[plane.coords[name]]
    slices = plane.local_slices(shape)
    assert_array_equal(whole[slices], block, strict=True)
    assert tuple(each.stop - each.start for each in slices) == block.shape


def test_local_slices_refuses_a_bad_shape(plane):
    with pytest.raises(ValueError, match="has 1 axes, but the mesh has 2"):
        plane.local_slices((4,))
    with pytest.raises(ValueError, match="negative"):
        plane.local_slices((4, -1))
    with pytest.raises(TypeError, match="integer"):
        plane.local_slices((4, 2.5))


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "".join(shape))
def test_random_halos_match_the_padded_whole(group, shape):
    rng, own_rng = np.random.default_rng(len(shape)), np.random.default_rng(group.rank)
    with Mesh(group, shape) as mesh:
        for _ in range(15):
            wholes, settings = random_case(rng, mesh, DTYPES)
            cases = [before_and_after(mesh, group.rank, whole, **settings) for whole in wholes]
            fields = [own_rng.choice(LAYOUTS)(before) for before, _ in cases]
            u = fields[0] if len(fields) == 1 else fields
            plan = mesh.halo(u, **settings)
            assert isinstance(plan, Plan)
            for _ in range(2):
                assert (plan.run() if own_rng.random() < 0.5 else plan.start().wait()) is u
                for field, (before, after) in zip(fields, cases, strict=True):
                    assert_array_equal(field, after, str(settings))
                    field[...] = before


@pytest.mark.parametrize("periodic", [False, True])
def test_faces_longer_than_a_ring(group, periodic):
    whole = np.random.default_rng(0).random((2 * group.size, 50_000))
    with Mesh(group, {"x": -1}) as mesh:
        before, after = before_and_after(mesh, group.rank, whole, [1], [periodic])
        u = before.copy()
        plan = mesh.halo(u, periodic=periodic)
        for starts in (False, True, group.rank % 2):
            u[...] = before
            assert_array_equal(plan.start().wait() if starts else plan.run(), after)


def test_every_run_brings_that_runs_values(group):
    with Mesh(group, {"y": -1, "x": -1}) as mesh:
        before, after = torus_case(mesh, group.rank)
        u = before.copy()
        plan = mesh.halo(u, periodic=True)
        for run in range(200):
            u[...] = before + run
            assert np.array_equal(plan.run(), after + run)


def test_settings_by_name_and_a_torch_parameter(world, plane):
    torch = pytest.importorskip("torch")
    whole = np.random.default_rng(0).random((14, 13))
    before, after = before_and_after(plane, world.rank, whole, [2, 1], [False, True])
    u = torch.nn.Parameter(torch.from_numpy(before))
    assert plane.halo(u, {"x": 1, "y": 2}, {"x": True, "y": False}).run() is u
    assert_array_equal(u.detach(), after)


def test_the_gaps_of_a_record_are_left_alone(world, line):
    before, after = torus_case(line, world.rank)
    records = np.zeros(before.shape, [("a", "f8"), ("gap", "i4"), ("b", "f8")])
    records["a"], records["gap"], records["b"] = before, world.rank, -before
    line.halo(records[["a", "b"]], periodic=True).run()
    assert_array_equal(records["a"], after)
    assert_array_equal(records["b"], -after)
    assert_array_equal(records["gap"], world.rank)


def test_plans_messages_and_collectives_overlap(world, plane):
    cases = [torus_case(plane, world.rank, seed=seed) for seed in range(3)]
    plans = [plane.halo(before, periodic=True) for before, _ in cases]
    following, previous = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    tags = (0, 32767)
    sends = [world.send(np.full(7, tag), following, tag=tag, async_op=True) for tag in tags]
    works = [plan.start() for plan in plans]
    assert world.all_reduce(1) == world.size
    for tag in tags:
        assert_array_equal(world.recv(None, previous, tag=tag), np.full(7, tag))
    for work in (works + sends)[:: 1 if world.rank % 2 else -1]:
        work.wait()
    for u, after in cases:
        assert_array_equal(u, after)


@needs_peers
def test_start_sends_without_a_wait(world, plane):
    """The other ranks finish while rank 0 stays out of hpccoll."""
    u, after = torus_case(plane, world.rank)
    work = plane.halo(u, periodic=True).start()
    if world.rank != 0:
        work.wait()
    others_finished = world.comm.Ibarrier()
    deadline = time.monotonic() + 60
    while not (was_in_time := others_finished.Test()) and time.monotonic() < deadline:
        time.sleep(0.001)
    assert_array_equal(work.wait(), after)
    assert was_in_time


@pytest.mark.skipif(MPI.COMM_WORLD.size != 2, reason="every rank has to compile the function")
def test_a_plan_runs_in_compiled_code(world, plane):
    import numba

    @numba.njit
    def double_twice(plan, u):
        for _ in range(2):
            for row, column in np.ndindex(u.shape):  # far quicker to compile than a slice
                u[row, column] *= 2
            result = plan.run()
        return result

    u, after = torus_case(plane, world.rank)
    assert_array_equal(double_twice(plane.halo(u, periodic=True), u), 4 * after)


GOOD = np.zeros((6, 6))


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        ({"u": np.zeros(6)}, ValueError, "u has 1 axes, but the mesh has 2"),
        ({"u": np.zeros((1, 6))}, ValueError, "must include its ghosts"),
        ({"u": np.zeros((2, 6))}, ValueError, "wider than a neighbour's block"),
        ({"u": np.broadcast_to(0.0, (6, 6))}, ValueError, "read-only"),
        ({"u": [GOOD, None]}, TypeError, r"u\[1\] must be an array"),
        ({"u": []}, ValueError, "at least one field"),
        ({"width": (1, 1, 1)}, ValueError, "width has 3 entries, but the mesh has 2"),
        ({"width": {"z": 1}}, ValueError, "names the axes"),
        ({"width": -1}, ValueError, "negative"),
        ({"width": 1.0}, TypeError, "integer"),
        ({"periodic": [True]}, ValueError, "periodic has 1 entries"),
        ({"periodic": "no"}, TypeError, "True or False"),
    ],
)
def test_one_ranks_bad_argument_is_an_error_on_all(world, plane, bad, error, words):
    arguments = {"u": GOOD, "periodic": True} | (bad if world.rank == 0 else {})
    with pytest.raises(error, match=words):
        plane.halo(**arguments)
    assert_usable(world)


@needs_peers
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"u": np.zeros((6, 7))}, "faces of u do not fit along 'x'"),
        ({"u": GOOD.astype(np.int64)}, "dtypes"),
        ({"u": [GOOD, GOOD]}, "number of fields"),
        ({"width": 2}, "width"),
        ({"periodic": True}, "periodic"),
        ({"corners": False}, "corners"),
    ],
)
def test_ranks_that_disagree_all_learn_of_it(world, line, odd, words):
    with pytest.raises(MismatchError, match=words):
        line.halo(**{"u": GOOD} | (odd if world.rank == 0 else {}))
    assert_usable(world)
