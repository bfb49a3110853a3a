"""`ShardedParameters` and `sync_gradients`, against one process that has all ranks' data."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpccoll import Mesh, MismatchError
from hpccoll.parallel import ColumnParallelLinear, ShardedParameters, sync_gradients
from support.calls import assert_usable

pytestmark = pytest.mark.mpi


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(
    scope="module", params=[{"dp": -1}, {"dp": 1, "ep": -1}, {"dp": -1, "ep": -1, "tp": -1}]
)
def mesh(world, request):
    with Mesh(world, request.param) as made:
        yield made


def arrays_of(seed, shapes):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape[::-1]).T for shape in shapes]


def shard_of(arrays, group):
    return np.array_split(np.concatenate([a.ravel() for a in arrays]), group.size)[group.rank]


@pytest.mark.parametrize("shapes", [[(3, 5), (), (0, 2), (7,)], [(1,)], [(0,)]], ids=str)
def test_shards_hold_the_first_ranks_values_and_get_their_gradients(group, shapes):
    sharded = ShardedParameters(arrays_of(group.rank, shapes), group)
    assert_array_equal(sharded.shard, shard_of(arrays_of(0, shapes), group), strict=True)
    assert sharded.shard.base is None
    sharded.shard *= 2
    for whole, first in zip(sharded.gather(), arrays_of(0, shapes), strict=True):
        assert_array_equal(whole, 2 * first, strict=True)

    total = sum(shard_of(arrays_of(rank, shapes), group) for rank in range(group.size))
    gradients = arrays_of(group.rank, shapes)
    assert_allclose(sharded.reduce_gradients(gradients), total / group.size)
    assert_allclose(sharded.reduce_gradients(gradients, average=False), total)


def test_dicts_match_by_key_and_none_is_zeros(world):
    entries = [("b", np.ones(2)), ("a", np.zeros(3))][:: -1 if world.rank % 2 else 1]
    sharded = ShardedParameters(dict(entries), world)
    gathered = sharded.gather()
    assert [(key, gathered[key].tolist()) for key in gathered] == [
        (key, array.tolist()) for key, array in entries
    ]
    sharded.shard -= sharded.reduce_gradients({"b": None, "a": np.ones(3)})
    assert_allclose(sharded.gather()["a"], -1)
    assert_allclose(sharded.gather()["b"], 1)


@pytest.mark.parametrize("width", [1, 5])
def test_a_torch_optimiser_on_the_shard_follows_one_process(world, torch, width):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Tanh()).double()
    model = copy.deepcopy(plain)
    sharded = ShardedParameters(model.parameters(), world)
    optimisers = [torch.optim.AdamW(p, lr=0.1) for p in (plain.parameters(), [sharded.shard])]
    for _ in range(3):
        batches = torch.randn(2, world.size, 4, width, dtype=torch.float64)
        for batch in batches:
            plain(batch).square().mean().backward()
            sharded.gather()
            model(batch[world.rank]).square().mean().backward()
            sharded.reduce_gradients()
            assert all(p.numel() == p.grad.numel() == 0 for p in model.parameters())
        expected = shard_of([p.grad.numpy() for p in plain.parameters()], world)
        assert_allclose(sharded.shard.grad.numpy(), expected)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    with pytest.raises(ValueError, match=r"gather\(\) first"):
        sharded.reduce_gradients()
    sharded.gather()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_frozen_parameter_is_refused_and_the_model_kept(world, torch):
    model = torch.nn.Linear(2, 3)
    model.bias.requires_grad_(False)
    with pytest.raises(ValueError, match=r"parameters\[1\] is frozen"):
        ShardedParameters(model.parameters(), world)
    assert model.weight.shape == (3, 2)


@pytest.mark.parametrize(
    ("parameters", "error", "message"),
    [
        (np.ones((2, 2)), TypeError, "sequence or dict"),
        ([np.ones(2, int)], TypeError, "floating-point"),
        ([np.ones(2), np.ones(2, np.float32)], TypeError, r"parameters\[1\] is numpy float32"),
        ([np.ones(2)] * 2, ValueError, "tied"),
    ],
)
def test_bad_parameters_on_one_rank_raise_on_all(world, parameters, error, message):
    if world.rank != 0:
        parameters, error, message = [np.ones(2)], MismatchError, "rank 0 parameters that were"
    with pytest.raises(error, match=message):
        ShardedParameters(parameters, world)
    assert_usable(world)


def test_shapes_must_match_between_ranks_and_in_gradients(world):
    if world.size > 1:
        with pytest.raises(MismatchError, match=r"\(2, 3\)"):
            ShardedParameters([np.ones((3, 2) if world.rank else (2, 3))], world)
    sharded = ShardedParameters([np.ones((2, 3))], world)
    with pytest.raises(ValueError, match=r"must have \(2, 3\)"):
        sharded.reduce_gradients([np.ones(3)])
    with pytest.raises(ValueError, match="entries"):
        sharded.reduce_gradients([])
    with pytest.raises(TypeError, match="must be given"):
        sharded.reduce_gradients()
    assert_usable(world)


@pytest.mark.parametrize("average", [True, False])
def test_synced_gradients_are_those_of_the_loss_over_all_ranks(mesh, average):
    """Rank (d, e) has the loss `dense . data[d, e] + sum(expert[k] . tokens[d, e, k] for k)`."""
    dp, ep = mesh.shape["dp"], mesh.shape.get("ep", 1)
    d, e = mesh.coords["dp"], mesh.coords.get("ep", 0)
    data, tokens = arrays_of(mesh.coords.get("tp", 0), [(dp, ep, 3), (dp, ep, ep, 4)])
    dense = data[d, e].copy()
    expert = tokens[d, :, e].sum(0)  # as the backward pass of an all-to-all leaves it
    sync_gradients([dense], {e: expert, "tied": expert}, mesh, average=average)
    combine = np.mean if average else np.sum
    assert_allclose(dense, combine(data, axis=(0, 1)))
    assert_allclose(expert, combine(tokens[:, :, e], axis=(0, 1)))


def test_parameters_may_lack_a_gradient_on_some_ranks_or_on_all(mesh, torch):
    dp, ep = mesh.shape["dp"], mesh.shape.get("ep", 1)
    common, rare, unused, frozen, expert = (torch.nn.Parameter(torch.ones(3)) for _ in range(5))
    frozen.requires_grad_(False)
    common.sum().backward()
    if mesh.coords["dp"] == 0:
        expert.sum().backward()
        if mesh.coords.get("ep", 0) == 0:
            rare.sum().backward()
    sync_gradients(iter([common, rare, unused, frozen]), [expert], mesh)
    assert_allclose(common.grad, 1)
    assert_allclose([rare.grad.tolist(), expert.grad.tolist()], 1 / (dp * ep), rtol=1e-6)
    assert unused.grad is None
    assert frozen.grad is None
    assert rare.tolist() == [1, 1, 1]


def test_sync_gradients_refuses_bad_arguments_before_changing_anything(world, mesh):
    dense = np.full(2, float(world.rank))
    for arguments, error, message in [
        ((dense, None, mesh), TypeError, "dense must be a sequence"),
        (([dense], [None], mesh), TypeError, r"experts\[0\] must be a NumPy"),
        (([dense], [np.ones(2, int)], mesh), TypeError, "floating-point"),
        (([dense], [dense], mesh), ValueError, "in common"),
        (([dense], None, world.comm), TypeError, "mesh must be a Mesh"),
        (([dense],), ValueError, "no default mesh"),
    ]:
        with pytest.raises(error, match=message):
            sync_gradients(*arguments)
    with Mesh(world, {"x": -1}) as other, pytest.raises(ValueError, match="needs an axis 'dp'"):
        sync_gradients([dense], None, other)
    assert_array_equal(dense, world.rank)


def test_views_of_one_gradient_are_averaged_once(world):
    with Mesh(world, {"dp": 1, "ep": -1}) as mesh:
        dense, expert = np.full((2, 2), float(world.rank)), np.full(4, 6.0)
        sync_gradients([dense, dense.T], [expert, expert.reshape(2, 2)], mesh)
        with pytest.raises(ValueError, match="in common"):
            sync_gradients([dense], [dense[:]], mesh)
        with pytest.raises(ValueError, match=r"experts\[0\] and experts\[1\] overlap in part"):
            sync_gradients([dense], [expert, expert[1:]], mesh)
    assert_allclose(dense, (world.size - 1) / 2)
    assert_allclose(expert, 6 / world.size)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_replicas_that_were_seeded_apart_are_a_mismatch(world, library):
    if world.size == 1:
        pytest.skip("needs two ranks")
    dtype = np.float32 if library == "numpy" else pytest.importorskip("torch").float32

    def synchronise(seed):
        layer = ColumnParallelLinear(5, 3, mesh["tp"], dtype=dtype, seed=seed)
        sync_gradients([layer.weight_grad if library == "numpy" else layer.weight], mesh=mesh)

    with Mesh(world, {"dp": -1, "tp": 1}) as mesh:
        with pytest.raises(MismatchError, match=r"dense\[0\] differs between data-parallel"):
            synchronise(seed=world.rank)
        synchronise(seed=7)


def test_gradients_with_other_keys_are_a_mismatch(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    gradient = np.full(2, float(world.rank))
    with Mesh(world, {"dp": -1}) as mesh, pytest.raises(MismatchError, match="audio"):
        sync_gradients({"vision" if world.rank else "audio": gradient}, mesh=mesh)
    assert_array_equal(gradient, world.rank)
