"""hpccoll.experts against one process's torch autograd, which runs in float64."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpccoll import MismatchError
from hpccoll.experts import (
    DistributedExpertManager,
    Expert,
    ExpertParallelismConfig,
    ExpertParameters,
    Router,
    RoutingDecision,
)

torch = pytest.importorskip("torch")
from support import mixture  # noqa: E402

STRATEGIES = ["model_parallel", "data_parallel", "hybrid"]
TOKENS_BY_RANK = [9, 0, 4, 13, 1]
# Experts, k, capacity factor and activation. Three experts leave some of five ranks with none.
LAYERS = [(7, 2, None, "gelu"), (3, 3, 0.6, "relu"), (8, 1, 1.0, "silu"), (4, 2, None, "tanh")]


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    torch.set_num_threads(1)


def assert_close(actual, expected):
    actual, expected = (torch.as_tensor(each).detach().double() for each in (actual, expected))
    assert actual.shape == expected.shape
    assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-4, atol=2e-5)


def settings_of(layer, strategy):
    experts, k, capacity_factor, activation = layer
    config = ExpertParallelismConfig(experts, k, capacity_factor, 0.5, 0.1, strategy, seed=3)
    return config, ExpertParameters(6, 10, 5, activation)


def data_of(rank, params):
    generator, rows = np.random.default_rng(rank), TOKENS_BY_RANK[rank % len(TOKENS_BY_RANK)]
    widths = params.input_dim, params.output_dim
    return [generator.standard_normal((rows, width), np.float32) for width in widths]


def parameters_of(expert_id, params):
    """Unlike an expert's first ones, these have biases."""
    size = Expert(expert_id, params).parameters.size
    return np.random.default_rng([1, expert_id]).standard_normal(size, np.float32) / 3


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def on_one_process(config, params, world, choose=None):
    """The loss is the sum over ranks of y · grad_y and the router's losses."""
    flats = [leaf(parameters_of(id_, params)) for id_ in range(config.num_experts)]
    matrix = leaf(Router(config, params.input_dim).parameters)
    by_rank = []
    for rank in range(world.size):
        tokens, grad_y = map(leaf, data_of(rank, params))
        indices, weights, balance, z = mixture.route(config, matrix, tokens)
        indices = mixture.within_capacity(config, choose(indices) if choose else indices)
        weights.retain_grad()
        y = mixture.mix(flats, params, tokens, indices, weights)
        ((y * grad_y).sum() + balance + z).backward()
        by_rank.append(
            SimpleNamespace(
                y=y, indices=indices, losses=[balance, z], tokens=tokens, weights=weights
            )
        )
    return by_rank[world.rank], matrix.grad, [flat.grad for flat in flats]


def check_explicit_passes(world, config, params, convert, choose=None):
    expected, grad_matrix, grad_flats = on_one_process(config, params, world, choose)
    manager = DistributedExpertManager(config, world, params)
    for expert in manager.get_local_experts():
        expert.parameters[...] = parameters_of(expert.expert_id, params)
    router = Router(config, params.input_dim)
    tokens, grad_y = map(convert, data_of(world.rank, params))

    routing = router.route(tokens)
    losses = [routing.load_balance_loss, routing.router_z_loss]
    if choose:
        routing = RoutingDecision(choose(routing.expert_indices), routing.weights)
    inferred = manager.execute_experts(tokens, routing)
    later = manager.execute_experts(tokens, routing, async_op=True)
    y, saved = manager.forward(tokens, routing)
    grads = manager.backward(saved, grad_y)
    manager.aggregate_expert_gradients(grads.experts)
    router_grads = router.backward(tokens, grads.weights)
    world.all_reduce(router_grads.parameters)

    assert_array_equal(later.wait(), y)
    assert_array_equal(inferred, y)
    assert type(y) is type(grads.tokens) is type(grads.weights) is type(tokens)
    assert_close(y, expected.y)
    if not choose:
        assert routing.expert_indices.tolist() == expected.indices.tolist()
        assert routing.tokens_dropped == (expected.indices == -1).sum()
    for loss, wanted in zip(losses, expected.losses, strict=True):
        assert_close(loss, wanted)
    assert_close(grads.weights, expected.weights.grad)
    assert_close(grads.tokens + router_grads.tokens, expected.tokens.grad)
    assert_close(router_grads.parameters, grad_matrix)
    assert list(grads.experts) == [expert.expert_id for expert in manager.get_local_experts()]
    for expert_id, gradient in grads.experts.items():
        assert isinstance(gradient, np.ndarray)
        assert_close(gradient, grad_flats[expert_id])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_forward_and_backward_match_one_process(world, layer, strategy, convert):
    check_explicit_passes(world, *settings_of(layer, strategy), convert)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("layer", LAYERS[::2], ids=str)
def test_every_token_may_go_to_the_first_expert(world, layer, strategy):
    check_explicit_passes(world, *settings_of(layer, strategy), np.asarray, lambda ids: ids * 0)


@pytest.mark.parametrize("experts", ["own", "built in"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("layer", LAYERS[:2], ids=str)
def test_autograd_matches_one_process(world, layer, strategy, experts):
    config, params = settings_of(layer, strategy)
    expected, grad_matrix, grad_flats = on_one_process(config, params, world)
    manager = DistributedExpertManager(config, world, None if experts == "own" else params)
    flats = {
        id_: torch.nn.Parameter(torch.from_numpy(parameters_of(id_, params)))
        for id_, shard in manager.get_expert_sharding_map().items()
        if shard.is_local
    }
    router = Router(config, params.input_dim, dtype=torch.float32)
    tokens, grad_y = map(torch.from_numpy, data_of(world.rank, params))

    routing = router.route(tokens.requires_grad_())
    if experts == "own":
        batches, handle = manager.dispatch(tokens, routing)
        outputs = {id_: mixture.expert(flats[id_], params, rows) for id_, rows in batches.items()}
        y = manager.combine(outputs, handle)
    else:
        for expert in manager.get_local_experts():
            expert.parameters = flats[expert.expert_id]
        y = manager.execute_experts(tokens, routing)
    ((y * grad_y).sum() + routing.load_balance_loss + routing.router_z_loss).backward()
    manager.aggregate_expert_gradients({id_: flat.grad for id_, flat in flats.items()})
    world.all_reduce(router.weight.grad)

    assert_close(y, expected.y)
    assert_close(tokens.grad, expected.tokens.grad)
    assert_close(router.weight.grad, grad_matrix)
    for expert_id, flat in flats.items():
        assert_close(flat.grad, grad_flats[expert_id])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_reaches_ranks_that_have_no_experts(world, use_reentrant):
    from torch.utils.checkpoint import checkpoint

    config, params = settings_of((1, 1, None, "tanh"), "model_parallel")
    manager, router = DistributedExpertManager(config, world, params), Router(config, 6)
    tokens = torch.from_numpy(data_of(world.rank, params)[0]).requires_grad_()

    def layer(x):
        return manager.execute_experts(x, router.route(x))

    layer(tokens).sum().backward()
    expected, tokens.grad = tokens.grad, None
    checkpoint(layer, tokens, use_reentrant=use_reentrant).sum().backward()
    assert torch.equal(tokens.grad, expected)


def test_second_derivatives_are_refused(world):
    manager = DistributedExpertManager(ExpertParallelismConfig(1, 1), world)
    weights = torch.ones(2, 1, requires_grad=True)
    routing = RoutingDecision(torch.zeros(2, 1, dtype=int), weights**2)
    y = manager.combine(*manager.dispatch(torch.ones(2, 3), routing))
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(y.sum(), weights, create_graph=True)


def test_an_async_call_refuses_an_unreachable_device_at_once(world):
    config, params = settings_of(LAYERS[0], "hybrid")
    manager = DistributedExpertManager(config, world, params)
    routing = RoutingDecision(np.zeros((1, 1), int), np.ones((1, 1)))
    with pytest.raises(TypeError, match="tokens is on the device meta"):
        manager.execute_experts(torch.ones(1, 6, device="meta"), routing, async_op=True)


def test_autocast_changes_neither_the_router_nor_the_experts(world):
    config, params = settings_of(LAYERS[0], "hybrid")
    manager, router = DistributedExpertManager(config, world, params), Router(config, 6)
    tokens, _ = map(torch.from_numpy, data_of(world.rank, params))
    expected = manager.execute_experts(tokens, router.route(tokens))
    with torch.autocast("cpu"):
        y = manager.execute_experts(tokens, router.route(tokens))
    assert torch.equal(y, expected)


def test_a_parameter_is_not_taken_for_its_gradient(world):
    config = ExpertParallelismConfig(1, 1, sharding_strategy="data_parallel")
    with pytest.raises(TypeError, match=r"expert 0 is a Parameter; give its \.grad"):
        DistributedExpertManager(config, world).aggregate_expert_gradients(
            {0: torch.nn.Parameter(torch.ones(2))}
        )


@pytest.mark.parametrize("uses_autograd", [False, True])
def test_backward_uses_the_values_that_forward_saw(world, uses_autograd):
    config, params = settings_of(LAYERS[0], "model_parallel")
    expected, _, grad_flats = on_one_process(config, params, world)
    manager, router = DistributedExpertManager(config, world, params), Router(config, 6)
    experts = manager.get_local_experts()
    for expert in experts:
        expert.parameters[...] = parameters_of(expert.expert_id, params)
    tokens, grad_y = data_of(world.rank, params)

    def overwrite(*arrays):
        for array in *arrays, router.parameters, *(expert.parameters for expert in experts):
            array[...] = 0

    if uses_autograd:
        tokens = torch.tensor(tokens, requires_grad=True)
        routing = router.route(tokens)
        y = manager.execute_experts(tokens, routing)
        overwrite(routing.weights.data)
        loss = (y * torch.tensor(grad_y)).sum() + routing.load_balance_loss + routing.router_z_loss
        loss.backward()
        assert_close(tokens.grad, expected.tokens.grad)
        return
    routing = router.route(tokens)
    _, saved = manager.forward(tokens, routing)
    overwrite(tokens, routing.weights, routing.expert_indices)
    grads = manager.backward(saved, grad_y)
    assert_close(grads.weights, expected.weights.grad)
    for expert_id, gradient in grads.experts.items():
        assert_close(gradient, grad_flats[expert_id])


def test_the_router_refuses_a_backward_pass_on_changed_values():
    router = Router(ExpertParallelismConfig(4), 6)
    tokens = np.random.default_rng(0).standard_normal((5, 6), np.float32)
    weights = router.route(tokens).weights
    tokens[0] += 1
    with pytest.raises(ValueError, match="changed since these tokens were routed"):
        router.backward(tokens, weights)
    router.parameters -= 0.001
    with pytest.raises(ValueError, match="parameters have changed since route"):
        router.backward(tokens.copy(), weights)


@pytest.mark.parametrize("call", ["dispatch", "combine"])
def test_ranks_in_different_grad_modes_are_a_mismatch(world, call):
    if world.size == 1:
        pytest.skip("needs two ranks")
    manager = DistributedExpertManager(ExpertParallelismConfig(2, 1), world)
    tokens = torch.ones(2, 3, requires_grad=True)
    inputs = tokens, RoutingDecision(torch.tensor([[0], [1]]), torch.ones(2, 1))
    arguments = inputs if call == "dispatch" else manager.dispatch(*inputs)
    with torch.set_grad_enabled(world.rank == 0), pytest.raises(MismatchError, match="grad mode"):
        getattr(manager, call)(*arguments)
    assert torch.equal(manager.combine(*manager.dispatch(*inputs)), tokens)


def test_views_of_one_gradient_are_averaged_once_and_autograd_sees_it(world):
    config = ExpertParallelismConfig(2 * world.size, 1, sharding_strategy="hybrid")
    manager, gradients, products = DistributedExpertManager(config, world), {}, []
    shards = manager.get_expert_sharding_map()
    for id_ in (id_ for id_, shard in shards.items() if shard.is_local):
        gradient = torch.full((4,), 6.0)
        gradients[id_] = [gradient, gradient.view(2, 2)]
        products.append((torch.ones(4, requires_grad=True) * gradient).sum())
    manager.aggregate_expert_gradients(gradients, average=True)
    for id_, (gradient, _) in gradients.items():
        assert_close(gradient, [6 * len(shards[id_].replicas) / world.size] * 4)
    for product in products:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()
