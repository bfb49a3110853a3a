"""Ghosts, accumulating halos and the mesh's queries, against one process's NumPy."""

import functools
import sys

import ml_dtypes
import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hpccoll
from hpccoll.schedules.verifier import verify_neighbours
from support.layouts import LAYOUTS

pytestmark = pytest.mark.mpi

UFUNCS = {"sum": np.add, "max": np.maximum, "bxor": np.bitwise_xor}


def partition(size, seed, is_numbered=False):
    """Return each rank's owned and needed ids. With an odd seed, one rank has neither."""
    dice = np.random.default_rng(seed)
    ids = np.arange(60) if is_numbered else dice.permutation(np.arange(-20, 40) * 2**33)
    owned = np.split(ids, np.sort(dice.integers(0, len(ids), size - 1)))
    needed = [dice.choice(ids, dice.integers(30)) for _ in range(size)]
    if seed % 2:
        needed[0] = needed[0][:0]
    return owned, needed


def rows_for(ids, shape=(), salt=0):
    values = (np.asarray(ids, np.int64) // 7 + salt) % 101
    return values.reshape(-1, *[1] * len(shape)) + np.arange(np.prod(shape, dtype=int)).reshape(
        shape
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_numbered", [False, True])
def test_ghost_rows_are_filled(group, layout, is_numbered):
    for seed in range(3):
        owned, needed = partition(group.size, seed, is_numbered)
        own, wanted = owned[group.rank], needed[group.rank]
        ghosts = hpccoll.Ghosts(group, len(own) if is_numbered else own, wanted)
        assert all(each in owned[rank] for each, rank in zip(wanted, ghosts.owners, strict=True))
        ids, kinds = np.concatenate([own, wanted]), [((), "f8"), ((3, 2), "i2")]
        fields = [layout(np.zeros((len(ids), *shape), dtype)) for shape, dtype in kinds]
        halo = ghosts.halo(fields)
        for salt in range(3):
            for field in fields:
                field[: len(own)] = rows_for(own, field.shape[1:], salt)
            assert (halo.start().wait() if salt else halo.run()) is fields
            for field in fields:
                assert_array_equal(field, rows_for(ids, field.shape[1:], salt))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", [*UFUNCS, "mean"])
def test_ghost_rows_are_accumulated_in_rank_order(group, layout, op):
    owned, needed = partition(group.size, seed=2)
    dtype = np.int32 if op == "bxor" else np.float32
    values = [
        (np.random.default_rng(rank).random((len(own) + len(wanted), 2)) * 99).astype(dtype)
        for rank, (own, wanted) in enumerate(zip(owned, needed, strict=True))
    ]
    expected, own = values[group.rank].copy(), owned[group.rank]
    for row, each in enumerate(own):
        parts = [expected[row]]
        for rank, wanted in enumerate(needed):
            parts += list(values[rank][len(owned[rank]) :][wanted == each])
        total = functools.reduce(UFUNCS.get(op, np.add), parts)
        expected[row] = total / np.float32(len(parts)) if op == "mean" else total
    x = layout(values[group.rank])
    hpccoll.Ghosts(group, own, needed[group.rank]).halo(x, accumulate=op).run()
    assert_array_equal(x, expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("op", "expected"), [("sum", 4096), ("mean", 1)])
def test_half_types_are_rounded_once(group, dtype, op, expected):
    ghosts = hpccoll.Ghosts(group, 1, [(group.rank + 1) % group.size] * 4095)
    x = ghosts.halo(np.ones(4096, dtype), accumulate=op).run()
    assert x.astype(float).tolist() == [expected] + [1] * 4095


def test_the_schedule_is_proved_and_names_neighbours_only(world):
    ghosts = hpccoll.Ghosts(world, 1, [world.rank - 1] if world.rank % 2 else [])
    steps = ghosts.halo(np.zeros(1 + world.rank % 2))._call.exchange.steps
    verify_neighbours(world.all_gather_object(steps))
    assert {step.peer for step in steps} == {world.rank ^ 1} - {world.size}


@pytest.mark.parametrize("is_numbered", [False, True])
def test_bad_ids_are_named_on_every_rank(world, is_numbered):
    own, is_last = [2 * world.rank, 2 * world.rank + 1], world.rank == world.size - 1
    with pytest.raises(ValueError, match="id 777 is needed, but no rank owns it"):
        hpccoll.Ghosts(world, 2 if is_numbered else own, [777] * is_last)
    with pytest.raises(ValueError, match="id 0 has two owners"):
        hpccoll.Ghosts(world, own + [0] * is_last, [])
    with pytest.raises(TypeError, match="integers"):
        hpccoll.Ghosts(world, own, [0.5] * is_last)
    ghosts = hpccoll.Ghosts(world, own, [0])
    with pytest.raises(ValueError, match="this rank has 3 rows"):
        ghosts.halo(np.zeros(3 + is_last))
    if world.size > 1:
        with pytest.raises(hpccoll.MismatchError, match="accumulate"):
            ghosts.halo(np.zeros(3), "sum" if is_last else None)
    assert world.all_reduce(1) == world.size


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mesh_halo_accumulates(group, periodic, layout):
    shape, width = (4 * group.size, 7), 2
    with hpccoll.Mesh(group, {"x": -1, "y": -1}) as mesh:

        def block_of(rank):
            slices = mesh.local_slices(shape, rank)
            places = np.ix_(*(np.arange(each.start - width, each.stop + width) for each in slices))
            lengths = [each.size for each in places]
            return places, np.random.default_rng(rank).integers(99, size=(*lengths, 2))

        whole = np.zeros((*shape, 2), np.int64)
        for places, values in map(block_of, range(group.size)):
            rows, columns = np.broadcast_arrays(*places)
            counts = periodic | ((rows % shape[0] == rows) & (columns % shape[1] == columns))
            np.add.at(whole, (rows[counts] % shape[0], columns[counts] % shape[1]), values[counts])
        _, expected = block_of(group.rank)
        u = layout(expected.copy())
        mesh.halo(u, width, periodic, accumulate="sum").run()
        expected[width:-width, width:-width] = whole[mesh.local_slices(shape)]
        assert_array_equal(u, expected)


def test_a_mesh_answers_questions(world):
    shape = (11, 5, 3)
    with hpccoll.Mesh(world, {"x": -1, "y": -1}) as mesh:
        owners = np.empty(shape, int)
        for rank in range(world.size):
            owners[mesh.local_slices(shape, rank)] = rank
        assert_array_equal(mesh.owner(shape, np.argwhere(owners >= 0)), owners.ravel())
        grid = np.arange(world.size).reshape(list(mesh.shape.values()))
        x, y = mesh.coords.values()
        assert mesh.rank_at(mesh.coords) == mesh.rank_at([x, y]) == world.rank
        assert mesh.neighbour("x", -1, periodic=True) == grid[x - 1, y]
        assert mesh.neighbour("x") == (grid[x + 1, y] if x + 1 < len(grid) else None)
        assert mesh.neighbour("x", -len(grid), periodic={"x": False, "y": True}) is None
        with pytest.raises(TypeError, match="periodic must be True or False"):
            mesh.neighbour("x", periodic="no")
        with pytest.raises(ValueError, match=r"\[11, 0\] is outside"):
            mesh.owner(shape, [[11, 0]])


@numba.njit
def run_often(plan, count):
    for _ in range(count):
        plan.run()


def test_halos_run_from_compiled_code_without_python(world):
    with world.split(world.rank) as alone, hpccoll.Mesh(alone, {"x": 1}) as mesh:
        x, u, calls = np.array([1.0, 2.0]), np.array([0.0, 5.0, 0.0]), []
        for plan in (hpccoll.Ghosts(alone, 1, [0]).halo(x, "sum"), mesh.halo(u, periodic=True)):
            run_often(plan, 1)
            sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
            run_often(plan, 100)
            sys.setprofile(None)
    assert (x.tolist(), u.tolist()) == ([203, 2], [5, 5, 5])
    assert len(calls) < 20


@pytest.mark.parametrize("dtype", ["f8,i8", "f4,u1", np.dtype("f8,i4", align=True), ">i2,i4"])
@pytest.mark.parametrize(("op", "choose"), [("minloc", min), ("maxloc", max)])
def test_the_place_of_an_extreme(group, dtype, op, choose):
    everyones = np.random.default_rng(0).integers(4, size=(group.size, 50, 2))
    x = np.array(list(map(tuple, everyones[group.rank])), dtype)
    expected = []
    for pairs in everyones.swapaxes(0, 1).tolist():
        best = choose(value for value, _ in pairs)
        expected.append((best, min(index for value, index in pairs if value == best)))
    assert group.all_reduce(x, op).tolist() == expected


def test_a_tuple_gives_a_tuple(world):
    last = world.size - 1
    for _ in range(2):
        assert world.all_reduce((0.5 if world.rank else 0, world.rank), "minloc") == (0, 0)
        assert world.all_reduce((2**62 + world.rank, -world.rank), "maxloc") == (
            2**62 + last,
            -last,
        )
        assert world.all_reduce((1.5, 9 - world.rank), "maxloc", async_op=True).wait() == (
            1.5,
            9 - last,
        )
        assert world.reduce((1, 2), "minloc") == (None if world.rank else (1, 2))
    with pytest.raises(TypeError, match="structured array"):
        world.all_reduce(np.zeros(2), "minloc")
