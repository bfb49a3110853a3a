"""Meshes on real ranks."""

import pickle

import numpy as np
import pytest
from mpi4py import MPI

from hpccoll import Mesh, MismatchError
from support.calls import assert_usable

pytestmark = pytest.mark.mpi
needs_peers = pytest.mark.skipif(MPI.COMM_WORLD.size == 1, reason="one rank cannot disagree")

SHAPE = {"z": -1, "y": 1, "x": -1}


@pytest.fixture(scope="module")
def mesh(world):
    with Mesh(world, SHAPE) as made:
        yield made


@pytest.mark.parametrize("axes", ["z", "y", "x", "xz", "xyz"])
def test_a_group_holds_a_slice_of_the_grid(world, mesh, axes):
    grid = np.arange(world.size).reshape(list(mesh.shape.values()))
    assert grid[tuple(mesh.coords.values())] == world.rank
    selector = tuple(slice(None) if axis in axes else at for axis, at in mesh.coords.items())
    members = grid[selector].ravel().tolist()
    group = mesh[tuple(axes)]
    assert group.comm.allgather(world.rank) == members
    assert group.all_reduce(world.rank) == sum(members)


def test_only_the_first_look_up_of_several_axes_is_collective(world, mesh):
    plane = mesh["z", "y"]
    if world.rank == 0:
        assert mesh["y", "z"] is plane
        assert mesh["x"] is mesh[("x",)]
    assert_usable(world)


def test_ranks_are_those_of_the_given_group(world):
    with world.split(0, key=-world.rank) as backwards, Mesh(backwards, {"x": -1}) as line:
        assert line.coords == {"x": world.size - 1 - world.rank}
        assert line["x"].rank == backwards.rank


def test_changing_the_dicts_does_not_change_the_mesh(mesh):
    mesh.shape.clear()
    mesh.coords.clear()
    assert list(mesh.shape) == list(mesh.coords) == list(SHAPE)


def test_refusals_leave_the_group_usable(world, mesh):
    with pytest.raises(ValueError, match=f"the group has {world.size}"):
        Mesh(world, {"x": world.size + 1})
    with pytest.raises(TypeError, match="must be a ProcessGroup"):
        Mesh(world.comm, SHAPE)
    with pytest.raises(ValueError, match="no axis 'w'"):
        mesh["x", "w"]
    with pytest.raises(TypeError, match="a Mesh belongs to its process"):
        pickle.dumps(mesh)
    assert_usable(world)


@needs_peers
@pytest.mark.parametrize("odd", [{"y": 1, "x": -1}, {"x": 1, "y": -1}, {"y": -1, "w": 1}])
def test_different_shapes_are_a_mismatch(world, odd):
    with pytest.raises(MismatchError, match=f"rank {world.rank} asked for the mesh"):
        Mesh(world, odd if world.rank == 0 else {"y": -1, "x": 1})
    assert_usable(world)


@needs_peers
def test_nobody_waits_for_a_rank_whose_shape_is_refused(world):
    size, error = (0, ValueError) if world.rank == 0 else (-1, MismatchError)
    with pytest.raises(error):
        Mesh(world, {"x": size})
    assert_usable(world)


@needs_peers
def test_first_look_ups_of_different_axes_are_a_mismatch(world):
    with Mesh(world, SHAPE) as fresh, pytest.raises(MismatchError, match="asked for the axes"):
        fresh["x", "y" if world.rank == 0 else "z"]


def test_closing_ends_the_meshs_groups_but_not_its_parent(world):
    with Mesh(world, {"y": 1, "x": -1}) as closed:
        groups = [closed["y"], closed["x"], closed["y", "x"]]
    closed.close()
    for group in groups:
        with pytest.raises(ValueError, match="group is closed"):
            group.barrier()
    with pytest.raises(ValueError, match="mesh is closed"):
        closed["x"]
    assert_usable(world)
