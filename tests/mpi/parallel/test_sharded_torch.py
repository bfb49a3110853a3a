"""What everyday torch code does to the parameters of a `ShardedParameters`."""

import copy
import io
import weakref

import pytest

from hpccoll import MismatchError
from hpccoll.parallel import (
    ColumnParallelLinear,
    ShardedParameters,
    clip_grad_norm_,
    sync_gradients,
)
from hpccoll.pipeline import Pipeline
from support.calls import assert_usable

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.mpi
X = torch.arange(8.0).reshape(2, 4)


@pytest.fixture
def plain():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.Linear(3, 2))


@pytest.fixture
def model(plain):
    return copy.deepcopy(plain)


@pytest.fixture
def sharded(model, world):
    return ShardedParameters(model.parameters(), world)


def own_gradient(plain, world):
    joined = torch.cat([parameter.grad.flatten() for parameter in plain.parameters()])
    return joined.tensor_split(world.size)[world.rank]


def load(model):
    model.load_state_dict({key: 0 * value + 5 for key, value in model.state_dict().items()})


def clamp_data(model):
    model[0].weight.data.clamp_(min=0)


def replace_data(model):
    model[2].weight.data = torch.arange(6.0).reshape(3, 2).T


def swap_data(model):
    model[0].bias.data, model[1].weight.data = model[1].weight.data, model[0].bias.data


@pytest.mark.parametrize("write", [load, clamp_data, replace_data, swap_data, nn.Module.double])
@pytest.mark.parametrize("then", ["gather", "release", "reduce_gradients"])
def test_a_write_while_gathered_is_kept(plain, model, sharded, write, then):
    sharded.gather()
    write(model), write(plain)
    getattr(sharded, then)()
    sharded.gather()
    torch.testing.assert_close(model.state_dict(), plain.float().state_dict(), rtol=0, atol=0)


def test_a_step_while_gathered_is_kept(plain, model, sharded):
    sharded.gather()
    sharded.shard.data += 1
    sharded.gather()
    torch.testing.assert_close(model[0].weight, plain[0].weight + 1)


def test_writes_that_cannot_all_be_kept_raise_on_every_rank(world, plain, model, sharded):
    nn.init.zeros_(model[0].bias)
    with pytest.raises(ValueError, match="while released"):
        sharded.gather()
    sharded.gather()
    with pytest.raises(RuntimeError, match="without assign=True"):
        model.load_state_dict(plain.state_dict(), assign=True)
    sharded.shard.data += 1
    model.load_state_dict(plain.state_dict())
    with pytest.raises(ValueError, match="both changed"):
        sharded.gather()
    sharded.gather()
    if world.size > 1:
        if world.rank == 0:
            load(model)
        sharded.release()
        with pytest.raises(MismatchError, match="load_state_dict"):
            sharded.gather()
    assert_usable(world)


@pytest.mark.parametrize("write", [replace_data, nn.Module.half])
def test_new_data_while_released_is_reported(plain, model, sharded, write):
    write(model)
    with pytest.raises(ValueError, match="while released"):
        sharded.gather()
    sharded.gather()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_released_parameters_cannot_be_saved_copied_or_taken_again(world, plain, model, sharded):
    for call in [
        model.state_dict,
        lambda: torch.save(model.state_dict(keep_vars=True), io.BytesIO()),
        lambda: torch.save(model, io.BytesIO()),
        lambda: copy.deepcopy(model),
    ]:
        with pytest.raises(ValueError, match=r"gather\(\)"):
            call()
    with pytest.raises(ValueError, match="shard"):
        clip_grad_norm_(model.parameters(), 1, world)
    for _ in "released", "gathered":
        with pytest.raises(ValueError, match="another ShardedParameters"):
            ShardedParameters(model[2].parameters(), world)
        sharded.gather()
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict())


def test_gathered_parameters_outlive_their_holder(world, plain, model):
    ShardedParameters(model.parameters(), world).gather()
    ShardedParameters(model.parameters(), world).gather()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_release_frees_the_weights_under_a_graph_and_gather_brings_them_back(
    world, plain, model, sharded
):
    sharded.gather()
    storage = weakref.ref(model[0].weight.untyped_storage())
    sharded.release()
    assert storage() is None

    sharded.gather()
    storage, loss = model[0].weight.untyped_storage(), model(X).square().sum()
    sharded.release()
    assert storage.nbytes() == 0
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward(retain_graph=True)
    sharded.gather()
    loss.backward()
    plain(X).square().sum().backward()
    torch.testing.assert_close(sharded.reduce_gradients(), own_gradient(plain, world))


def test_a_parallel_layers_weight_is_freed_too(world):
    with world.split(world.rank) as alone:
        layer = ColumnParallelLinear(4, 2, alone, dtype=torch.float32, seed=0)
        sharded = ShardedParameters(layer.parameters(), world)
        sharded.gather()
        storage, y = layer.weight.untyped_storage(), layer(X.clone().requires_grad_())
        sharded.release()
        assert (storage.nbytes(), y.requires_grad) == (0, True)


def test_a_graph_of_older_weights_is_refused(model, sharded):
    sharded.gather()
    loss = model(X).sum()
    sharded.release()
    sharded.shard.data += 1
    sharded.gather()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize(
    "take", [nn.Module.state_dict, lambda m: m[0].weight.data, lambda m: m[0].weight[1:]]
)
def test_what_the_program_has_taken_outlives_release(plain, model, sharded, take):
    sharded.gather()
    taken = take(model)
    sharded.release()
    torch.testing.assert_close(taken, take(plain))


@pytest.mark.parametrize("owner", ["optimiser", "model"])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "steps",
    [
        "zero gather skip zero gather backward reduce",
        "gather zero skip gather zero backward reduce",
        "gather backward reduce gather skip zero backward reduce",
        "gather backward gather backward reduce gather backward reduce",
        "gather backward reduce zero gather backward scale reduce",
        "gather skip zero reduce gather backward reduce",
        "validate gather backward validate backward reduce",
        "gather backward reduce zero gather backward reduce gather backward reduce",
        "gather backward reduce gather zero backward reduce",
        "gather backward reduce validate zero gather backward reduce",
        "gather backward reduce gather zero release gather backward reduce",
        "gather backward reduce gather flat halve reduce gather release gather reduce",
        "gather backward reduce gather zero penalty backward reduce",
        "gather skip penalty zero backward reduce",
        "gather backward reduce part gather backward reduce gather backward part backward reduce",
    ],
)
def test_gradients_add_up_until_zero_grad(world, plain, model, sharded, steps, set_to_none, owner):
    optimisers = [
        torch.optim.SGD(p, lr=1, foreach=True) for p in (plain.parameters(), [sharded.shard])
    ]
    for step in steps.split():
        if step == "zero":
            for each in optimisers if owner == "optimiser" else (plain, model):
                each.zero_grad(set_to_none)
        elif step == "part":
            plain[2].zero_grad(set_to_none), model[2].zero_grad(set_to_none)
        elif step == "flat":
            model(X).mul(0).sum().backward()
        elif step == "halve":
            [parameter.grad.mul_(0.5) for parameter in model.parameters()]
        elif step == "penalty":
            sum(each.sum() for each in [*plain.parameters(), sharded.shard]).backward()
        elif step == "release":
            sharded.release()
        elif step == "scale":
            sharded.shard.grad.mul_(1)
        elif step == "validate":
            with torch.inference_mode():
                sharded.gather()
                model(X)
        elif step in ("skip", "backward"):
            for each in plain, model:
                each(X * torch.nan if step == "skip" else X).square().sum().backward()
        else:
            sharded.gather() if step == "gather" else sharded.reduce_gradients()
    torch.testing.assert_close(sharded.shard.grad, own_gradient(plain, world))


@pytest.mark.parametrize("is_gathered", [False, True])
def test_a_step_after_the_models_zero_grad_moves_nothing(model, sharded, is_gathered):
    before = sharded.shard.detach().clone()
    sharded.gather()
    model(X).sum().backward()
    sharded.reduce_gradients()
    if is_gathered:
        sharded.gather()
    model.zero_grad()
    assert is_gathered or sharded.shard.grad is None
    torch.optim.AdamW([sharded.shard]).step()
    assert torch.equal(sharded.shard, before)


def test_what_would_miss_the_reduced_gradients_is_refused(world, model, sharded):
    sharded.gather()
    model(X).sum().backward()
    reduced = sharded.reduce_gradients()
    for call in [
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1),
        lambda: sync_gradients(model.parameters(), mesh=world),
        torch.optim.SGD(model.parameters()).step,
        torch.optim.Adam(model.parameters()).step,
    ]:
        with pytest.raises(ValueError, match="shard"):
            call()
    model.to("cpu", torch.float32).cpu().float()
    sharded.gather(), sharded.release()
    assert torch.equal(sharded.shard.grad, reduced)
    for parameter in model.parameters():
        parameter.grad.data.zero_()
    assert not sharded.shard.grad.any()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_pipelines_tied_gradient_adds_up_until_zero_grad(world, set_to_none):
    torch.manual_seed(0)
    plain = nn.Linear(4, 4, bias=False)
    stage = copy.deepcopy(plain)
    loss = nn.functional.mse_loss
    pipeline = Pipeline(stage, world, microbatches=2, loss=loss, tied={"all": stage.weight})
    with pipeline, world.split(world.rank) as alone:
        sharded = ShardedParameters(stage.parameters(), alone)
        for is_cleared in False, True, False:
            sharded.gather()
            if is_cleared:
                stage.zero_grad(set_to_none), plain.zero_grad()
            pipeline.step(X, X)
            sharded.reduce_gradients()
            loss(nn.Sequential(*[plain] * world.size)(X), X).backward()
            torch.testing.assert_close(sharded.shard.grad, plain.weight.grad.flatten())


def test_release_drops_the_gradients_and_leaves_the_shard_none(model, sharded):
    sharded.gather()
    model(X).sum().backward()
    sharded.release()
    assert [each.grad for each in (sharded.shard, model[0].weight)] == [None, None]


def test_a_penalty_on_the_shard_adds_to_its_gradient(world, plain, model, sharded):
    sharded.gather()
    for each in plain, model:
        each(X).square().sum().backward()
    sharded.shard.sum().backward()
    sharded.reduce_gradients()
    torch.testing.assert_close(sharded.shard.grad, own_gradient(plain, world) + 1)


def test_a_stage_may_have_no_parameters(world):
    sharded = ShardedParameters(nn.Tanh().parameters(), world)
    optimiser = torch.optim.Adam([sharded.shard])
    assert sharded.gather() == []
    assert sharded.reduce_gradients().shape == (0,)
    assert clip_grad_norm_([sharded.shard], 1, world) == 0
    optimiser.step()
