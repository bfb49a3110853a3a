"""What hpccoll.experts does without communicating: settings, sharding, experts and the router."""

import copy
import dataclasses
import itertools
import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpccoll import ConfigError
from hpccoll.experts import (
    DistributedExpertManager,
    Expert,
    ExpertParallelismConfig,
    ExpertParameters,
    ExpertShardInfo,
    Router,
)

sharding_map = DistributedExpertManager.create_expert_sharding_map
PARAMS = ExpertParameters(5, 7, 3)


@pytest.mark.parametrize(
    ("settings", "field", "values"),
    [
        (ExpertParallelismConfig, "num_experts", [0, 2.5, "8", True, None]),
        (ExpertParallelismConfig, "num_experts_per_token", [0, 9]),
        (ExpertParallelismConfig, "capacity_factor", [0, -1.0, math.inf, math.nan, "1"]),
        (ExpertParallelismConfig, "load_balance_loss_coeff", [-0.1, math.nan, None]),
        (ExpertParallelismConfig, "router_z_loss_coeff", [-0.1, math.inf]),
        (ExpertParallelismConfig, "sharding_strategy", ["dynamic", None, []]),
        (ExpertParallelismConfig, "seed", [-1, None]),
        (ExpertParameters, "input_dim", [0]),
        (ExpertParameters, "hidden_dim", [-1]),
        (ExpertParameters, "output_dim", [1.5]),
        (ExpertParameters, "activation", ["swish", abs]),
    ],
)
def test_a_bad_setting_is_named(settings, field, values):
    for value in values:
        with pytest.raises(ConfigError, match=f"^{field} must"):
            settings(**{field: value}).validate()


def test_settings_are_stored_in_one_form():
    config = ExpertParallelismConfig(np.int64(4), sharding_strategy="DataParallel")
    assert repr(config) == repr(ExpertParallelismConfig(4, sharding_strategy="data_parallel"))
    assert ExpertParameters(activation="GELU").activation == "gelu"


@pytest.mark.parametrize("strategy", ["model_parallel", "data_parallel", "hybrid"])
def test_any_number_of_experts_fits_any_number_of_ranks(strategy):
    for experts, size in itertools.product(range(1, 10), range(1, 7)):
        config = ExpertParallelismConfig(experts, 1, sharding_strategy=strategy)
        everywhere = {"model_parallel": 0, "data_parallel": experts, "hybrid": experts // 2}
        shared = range(everywhere[strategy])
        blocks = np.array_split(np.arange(len(shared), experts), size)
        owners = [shard.owner_rank for shard in sharding_map(config, size, 0).values()]
        for rank in range(size):
            shards = sharding_map(config, size, rank)
            assert list(shards) == list(range(experts))
            for id_, shard in shards.items():
                holders = [r for r in range(size) if id_ in shared or id_ in blocks[r]]
                assert shard == ExpertShardInfo(id_, owners[id_], rank in holders, holders)
                assert shard.owner_rank in holders


@pytest.mark.parametrize(("size", "rank", "name"), [(0, 0, "world_size"), (2, 2, "rank")])
def test_a_sharding_map_needs_a_real_rank(size, rank, name):
    with pytest.raises(ValueError, match=f"^{name} must"):
        sharding_map(ExpertParallelismConfig(), size, rank)


def test_first_weights_depend_on_the_seed_and_the_id():
    first = Expert(1, PARAMS, seed=2).parameters
    assert (first.shape, first.dtype) == ((5 * 7 + 7 + 7 * 3 + 3,), np.float32)
    assert_array_equal(first, Expert(1, PARAMS, seed=2).parameters)
    for id_, seed in [(2, 2), (1, 1), (2, 1)]:
        assert not np.array_equal(first, Expert(id_, PARAMS, seed).parameters)


def test_an_expert_names_what_does_not_fit():
    expert = Expert(4, PARAMS)
    with pytest.raises(ValueError, match="hidden size 6, but input_dim is 5"):
        expert.forward(np.ones((2, 6), np.float32))
    expert.parameters = expert.parameters[1:]
    with pytest.raises(ValueError, match="parameters of expert 4"):
        expert.forward(np.ones((2, 5), np.float32))


def router_of_logits(**settings):
    config = ExpertParallelismConfig(num_experts=4, **settings)
    router = Router(config, 4)
    router.parameters[...] = np.eye(4)
    return router


def test_ties_go_to_the_lower_id_and_large_logits_do_not_overflow():
    logits = np.array([[0, 0, 0, 0], [1, 5, 5, 5], [0, 0, 0, math.log(3)], [0, 0, 1e4, -1e4]])
    routing = router_of_logits().route(logits)
    assert routing.expert_indices.tolist() == [[0, 1], [1, 2], [3, 0], [2, 0]]
    assert_allclose(routing.weights, [[0.5, 0.5], [0.5, 0.5], [0.75, 0.25], [1, 0]])
    assert math.isfinite(routing.load_balance_loss + routing.router_z_loss)


def test_uniform_routing_costs_the_coefficients():
    routing = router_of_logits().route(np.zeros((6, 4), np.float32))
    assert routing.load_balance_loss == pytest.approx(0.01)
    assert routing.router_z_loss == pytest.approx(0.001 * math.log(4) ** 2)


def test_capacity_keeps_the_first_tokens_and_leaves_the_losses_alone():
    logits = np.array([[2.0, 1, 0, 0], [1, 2, 0, 0], [2, 0, 1, 0], [0, 2, 1, 0]])
    limited = router_of_logits(capacity_factor=0.9).route(logits)
    assert limited.expert_indices.tolist() == [[0, 1], [1, 0], [-1, 2], [-1, 2]]
    assert limited.tokens_dropped == 2
    assert limited.load_balance_loss == router_of_logits().route(logits).load_balance_loss


def test_a_huge_capacity_factor_drops_nothing():
    assert router_of_logits(capacity_factor=1e308).route(np.ones((5, 4))).tokens_dropped == 0


def test_no_tokens_cost_nothing():
    router, tokens = router_of_logits(capacity_factor=1.0), np.zeros((0, 4), np.float32)
    routing = router.route(tokens)
    assert routing.expert_indices.shape == routing.weights.shape == (0, 2)
    assert dataclasses.astuple(routing)[2:] == (0, 0, 0)
    assert_array_equal(router.backward(tokens, routing.weights).parameters, np.zeros((4, 4)))


def test_a_lone_expert_is_weighted_by_its_probability_among_all():
    routing = router_of_logits(num_experts_per_token=1).route(np.log([[1.0, 2, 4, 1]]))
    assert routing.expert_indices.tolist() == [[2]]
    assert_allclose(routing.weights, [[0.5]])


def test_a_torch_router_is_a_module_that_trains_saves_and_converts():
    torch = pytest.importorskip("torch")

    class Derived(Router):
        pass

    config = ExpertParallelismConfig(4, 1)
    assert isinstance(Derived(config, 3, dtype=torch.float32), torch.nn.Module)
    model = torch.nn.Sequential(Router(config, 3, dtype=torch.float32)).double()
    assert list(model.state_dict()) == ["0.weight"]
    tokens = torch.randn(5, 3, dtype=torch.float64, generator=torch.manual_seed(0))
    weight = model[0].weight.detach().requires_grad_()
    (tokens @ weight).softmax(1).amax(1).sum().backward()
    for each in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model:
        each(tokens).weights.sum().backward()
        torch.testing.assert_close([p.grad for p in each.parameters()], [weight.grad])
    with pytest.raises(AttributeError, match="weight"):
        model[0].parameters = weight


@pytest.mark.parametrize("k", [1, 3])
def test_the_routers_gradients_match_finite_differences(k):
    config = ExpertParallelismConfig(5, k, load_balance_loss_coeff=0.7, router_z_loss_coeff=0.3)
    router, generator = Router(config, 4, dtype=np.float64), np.random.default_rng(0)
    tokens, grad_weights = generator.normal(size=(6, 4)), generator.normal(size=(6, k))

    def loss():
        routing = router.route(tokens)
        auxiliary = routing.load_balance_loss + routing.router_z_loss
        return (routing.weights * grad_weights).sum() + 2 * auxiliary

    gradients, step = router.backward(tokens, grad_weights, grad_losses=2), 1e-7
    for array, gradient in [(tokens, gradients.tokens), (router.parameters, gradients.parameters)]:
        for index in np.ndindex(array.shape):
            before = loss()
            array[index] += step
            assert (loss() - before) / step == pytest.approx(gradient[index], abs=1e-5)
            array[index] -= step


def test_the_router_names_what_does_not_fit():
    router = router_of_logits()
    with pytest.raises(ValueError, match="hidden size 3, but input_dim is 4"):
        router.route(np.ones((2, 3)))
    with pytest.raises(TypeError, match="tokens must hold real"):
        router.route(np.ones((2, 4), int))
    with pytest.raises(ValueError, match=r"grad_weights must have the shape \(2, 2\)"):
        router.backward(np.ones((2, 4)), np.ones((2, 1)))
    with pytest.raises(ConfigError, match="input_dim"):
        Router(ExpertParallelismConfig(), 0)
