"""DistributedExpertManager on NumPy arrays. test_experts_torch.py checks the gradients' values."""

import asyncio
import dataclasses

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpccoll import ConfigError, Work
from hpccoll.experts import (
    DistributedExpertManager,
    Expert,
    ExpertParallelismConfig,
    ExpertParameters,
    Router,
    RoutingDecision,
)

STRATEGIES = ["model_parallel", "data_parallel", "hybrid"]
CONFIG = ExpertParallelismConfig(num_experts=6, seed=5)
PARAMS = ExpertParameters(4, 9, 3, "tanh")


def manager_of(group, strategy="model_parallel", params=PARAMS, **settings):
    config = dataclasses.replace(CONFIG, sharding_strategy=strategy, **settings)
    return DistributedExpertManager(config, group, params)


def batch(seed, rows):
    tokens = np.random.default_rng(seed).standard_normal((rows, PARAMS.input_dim), np.float32)
    return tokens, Router(CONFIG, PARAMS.input_dim).route(tokens)


def token_by_token(tokens, routing):
    experts = [Expert(id_, PARAMS, CONFIG.seed) for id_ in range(CONFIG.num_experts)]
    y = np.zeros((len(tokens), PARAMS.output_dim))
    for (t, j), id_ in np.ndenumerate(routing.expert_indices):
        if id_ >= 0:
            y[t] += routing.weights[t, j] * experts[id_].forward(tokens[t : t + 1])[0]
    return y


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_row_is_the_weighted_sum_of_its_experts(group, strategy):
    manager = manager_of(group, strategy)
    tokens, routing = batch(group.rank, 7 * ((group.rank + 1) % 3))
    routing.expert_indices[::3, 0] = -1
    y = manager.execute_experts(tokens, routing)
    assert y.dtype == np.float32
    assert_allclose(y, token_by_token(tokens, routing), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_tokens_keep_their_dtype(world, dtype):
    manager = manager_of(world)
    tokens = batch(world.rank, 5)[0].astype(dtype)
    routing = Router(CONFIG, PARAMS.input_dim).route(tokens)
    y, saved = manager.forward(tokens, routing)
    grads = manager.backward(saved, np.ones_like(y))
    assert y.dtype == grads.tokens.dtype == dtype
    assert all(gradient.dtype == np.float32 for gradient in grads.experts.values())
    assert_allclose(y.astype(float), token_by_token(tokens.astype(np.float32), routing), atol=0.01)


def test_the_getters_describe_this_rank(world):
    manager = manager_of(world)
    shards = manager.get_expert_sharding_map()
    assert shards == manager.create_expert_sharding_map(CONFIG, world.size, world.rank)
    own = np.array_split(range(6), world.size)[world.rank].tolist()
    assert [expert.expert_id for expert in manager.get_local_experts()] == own
    assert (manager.get_config(), manager.get_num_experts()) == (CONFIG, 6)
    assert manager_of(world, params=None).get_local_experts() == []


def test_capacity_applies_to_any_routing_and_is_reported(world):
    manager = manager_of(world, capacity_factor=1.5)
    tokens, _ = batch(world.rank, 10)
    routing = RoutingDecision(np.zeros((10, 1), int), np.ones((10, 1), np.float32))
    y, saved = manager.forward(tokens, routing)
    assert saved.tokens_dropped == 7
    assert list(saved.tokens_per_expert) == [3, 0, 0, 0, 0, 0]
    assert_allclose(y[:3], token_by_token(tokens, routing)[:3], atol=1e-6)
    assert not y[3:].any()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_expert_gradients_do_not_depend_on_the_number_of_ranks(world, strategy):
    tokens, routing = batch(0, 23)

    def gradients_on(group):
        manager = manager_of(group, strategy)
        own = np.array_split(np.arange(len(tokens)), group.size)[group.rank]
        own_routing = RoutingDecision(routing.expert_indices[own], routing.weights[own])
        y, saved = manager.forward(tokens[own], own_routing)
        return manager.aggregate_expert_gradients(manager.backward(saved, y).experts)

    with world.split(world.rank) as alone:
        expected = gradients_on(alone)
    for size in {2, 4} & set(range(world.size + 1)):
        with world.split(world.rank // size) as part:
            for expert_id, gradient in gradients_on(part).items():
                assert expected[expert_id].any()
                assert_allclose(gradient, expected[expert_id], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("average", [False, True])
def test_aggregation_sums_over_replicas_in_place(world, average, async_op):
    manager = manager_of(world, "hybrid", params=None)
    local = [shard for shard in manager.get_expert_sharding_map().values() if shard.is_local]
    arrays = {
        shard.expert_id: [np.full(shape, 10.0**world.rank + shard.expert_id) for shape in (2, 3)]
        for shard in reversed(local)
    }
    gradients = {id_: list(entry) for id_, entry in arrays.items()}
    result = manager.aggregate_expert_gradients(gradients, average=average, async_op=async_op)
    assert (result.wait() if async_op else result) is gradients
    for shard in local:
        total = sum(10.0**rank + shard.expert_id for rank in shard.replicas)
        for array in arrays[shard.expert_id]:
            assert_allclose(array, total / world.size if average else total)


@pytest.mark.parametrize("progress_thread", [False, True])
def test_async_calls_may_be_waited_for_in_any_order_among_other_calls(new_group, progress_thread):
    with new_group(progress_thread=progress_thread) as group:
        managers = [manager_of(group, strategy) for strategy in ("model_parallel", "hybrid")] * 2
        batches = [batch([group.rank, index], 3 + index) for index in range(len(managers))]
        calls = list(zip(managers, batches, strict=True))
        expected = [manager.execute_experts(*inputs) for manager, inputs in calls]

        works = [manager.execute_experts(*inputs, async_op=True) for manager, inputs in calls]
        assert all(isinstance(work, Work) for work in works)
        if group.rank == 0:  # the others must do their part from inside their all-reduce
            works[-1].wait()
        assert group.all_reduce(1) == group.size
        assert_array_equal(managers[0].execute_experts(*batches[0]), expected[0])

        works.append(managers[1].execute_experts(*batches[1], async_op=True))
        while group.rank % 2 and not works[-1].done():
            pass

        async def results():
            return [await work for work in works]

        for y, wanted in zip(asyncio.run(results()), [*expected, expected[1]], strict=True):
            assert_array_equal(y, wanted)


def test_an_async_call_that_is_dropped_still_serves_the_other_ranks(world):
    tokens, routing = batch(world.rank, 6)
    work = manager_of(world).execute_experts(tokens, routing, async_op=True)
    y = work.wait() if world.rank == 0 else None
    del work
    world.barrier()
    if world.rank == 0:
        assert_allclose(y, token_by_token(tokens, routing), atol=1e-6)


def test_ranks_with_different_settings_all_raise(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    is_odd_one = world.rank == world.size - 1
    wider = dataclasses.replace(PARAMS, hidden_dim=10)
    for change, name in [
        ({"num_experts": 7}, "num_experts is"),
        ({"num_experts": 0}, "num_experts must"),
        ({"strategy": "hybrid"}, "sharding_strategy is"),
        ({"seed": 6}, "seed is"),
        ({"params": wider}, "hidden_dim is"),
        ({"params": None}, "params is"),
    ]:
        with pytest.raises(ConfigError, match=name):
            manager_of(world, **(change if is_odd_one else {}))
    assert world.all_reduce(1) == world.size


@pytest.mark.parametrize("call", ["execute_experts", "async", "forward", "dispatch"])
def test_bad_inputs_are_named_before_anything_is_sent(world, call):
    manager = manager_of(world)
    tokens, routing = batch(world.rank, 4)
    indices, weights = routing.expert_indices, routing.weights
    options = {"async_op": True} if call == "async" else {}
    method = getattr(manager, "execute_experts" if options else call)
    refusals = [
        (tokens[:, :3], routing, "hidden size 3, but input_dim is 4"),
        (tokens[0], routing, "tokens must have the shape"),
        (tokens[:3], routing, "expert_indices"),
        (tokens, RoutingDecision(indices, weights[:, :1]), "weights"),
        (tokens, RoutingDecision(indices * 0 + 6, weights), "6"),
        (tokens, RoutingDecision(indices * 0 - 2, weights), "-2"),
        (tokens, (indices, weights), "routing must be a RoutingDecision"),
    ]
    for bad_tokens, bad_routing, message in refusals:
        with pytest.raises((TypeError, ValueError), match=message):
            method(bad_tokens, bad_routing, **options)
    y = manager.execute_experts(tokens, routing, async_op=True).wait()
    assert_allclose(y, token_by_token(tokens, routing), atol=1e-6)


def test_bad_gradients_are_named_and_nothing_changes(world):
    manager = manager_of(world, "hybrid")
    y, saved = manager.forward(*batch(world.rank, 4))
    with pytest.raises(ValueError, match=r"grad_y must have the shape \(4, 3\)"):
        manager.backward(saved, y[:, :2])
    with pytest.raises(ValueError, match="this manager's forward"):
        manager_of(world).backward(saved, y)

    gradients = manager.backward(saved, y).experts
    before = {id_: gradient.copy() for id_, gradient in gradients.items()}
    foreign = min(set(range(7)) - set(gradients))
    refusals = [
        ({**gradients, foreign: gradients[0]}, f"expert {foreign}, which is not local"),
        ({**gradients, 1: gradients[1][1:]}, "expert 1 must have the shape"),
        ({**gradients, 1: np.broadcast_to(1.0, gradients[1].shape)}, "expert 1"),
        (list(gradients.values()), "must be a dict"),
    ]
    if world.size > 1:
        refusals.append(({0: gradients[0]}, "no entry for expert 1"))
    for bad, message in refusals:
        with pytest.raises((TypeError, ValueError), match=message):
            manager.aggregate_expert_gradients(bad, average=True)
    np.testing.assert_equal(gradients, before)


def test_a_manager_without_params_cannot_execute(world):
    with pytest.raises(ValueError, match="params is None"):
        manager_of(world, params=None).execute_experts(*batch(0, 2))
