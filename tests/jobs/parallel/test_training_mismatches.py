"""Ranks that fall out of step in the training modules. Each case breaks a group of its own."""

import copy
import importlib.util
from functools import partial

import numpy as np
import pytest

import hpccoll
from hpccoll.experts import (
    DistributedExpertManager,
    ExpertParallelismConfig,
    ExpertParameters,
    RoutingDecision,
)
from hpccoll.parallel import RowParallelLinear, ShardedParameters, clip_grad_norm_, sync_gradients
from support.jobs import assert_finished, in_job

CONFIG = ExpertParallelismConfig(2)
OUT_OF_STEP = (hpccoll.MismatchError, hpccoll.GroupBrokenError)


def assert_mismatches(cases):
    """A case that hangs fails with a `CollectiveTimeout`."""
    world = hpccoll.init(hpccoll.CollectiveConfig(timeout=60))
    meshes = [hpccoll.Mesh(world, {"dp": 1, "ep": 2}) for _ in cases]
    for case, mesh in zip(cases, meshes, strict=True):
        with pytest.raises(OUT_OF_STEP):
            case(mesh)


def refused_once(prepare):
    """Rank 0 catches its refusal, and goes on to a call that looks like the other's first."""

    def case(mesh):
        call, good = prepare(mesh)
        if mesh.coords["ep"] == 0:
            with pytest.raises((TypeError, ValueError)):
                call(np.ones(7, int))
        call(good)

    return case


@in_job(2, check=assert_finished)
def test_a_call_after_a_refused_one_does_not_take_its_place():
    x = np.ones((2, 2), np.float32)
    routing = RoutingDecision(np.array([[0, 1], [1, 0]]), x)

    def manager_on(mesh):
        return DistributedExpertManager(CONFIG, mesh["ep"], ExpertParameters(2, 2, 2))

    def execute(mesh):
        manager = manager_on(mesh)
        return lambda tokens: manager.execute_experts(tokens, routing), x

    def execute_later(mesh):
        manager = manager_on(mesh)

        def call(weights):
            decision = RoutingDecision(routing.expert_indices, weights)
            manager.execute_experts(x, decision, async_op=True).wait()

        return call, x

    def combine(mesh):
        manager = manager_on(mesh)
        batches, handle = manager.dispatch(x, routing)
        return lambda outputs: manager.combine(outputs, handle), batches

    def backward(mesh):
        manager = manager_on(mesh)
        _, saved = manager.forward(x, routing)
        return lambda grad_y: manager.backward(saved, grad_y), x

    def aggregate(mesh):
        return manager_on(mesh).aggregate_expert_gradients, {}

    def linear(mesh):
        return RowParallelLinear(4, 2, mesh["ep"], dtype=np.float32, seed=0).forward, x

    def reduce(mesh):
        return ShardedParameters([x], mesh["ep"]).reduce_gradients, [x]

    def synchronise(mesh):
        return lambda dense: sync_gradients(dense, mesh=mesh), [x]

    calls = [execute, execute_later, combine, backward, aggregate, linear, reduce]
    assert_mismatches([*map(refused_once, calls), refused_once(synchronise)])


def mixed_up(prepare):
    """`prepare` returns two calls whose messages look alike, and each rank makes another."""
    return lambda mesh: prepare(mesh["ep"])[mesh.coords["ep"]]()


@in_job(2, check=assert_finished)
def test_exchanges_of_different_layers_and_models_are_a_mismatch():
    x = np.ones((2, 2), np.float32)
    replicated = ExpertParallelismConfig(1, 1, sharding_strategy="data_parallel")

    def layer_on(group):
        return RowParallelLinear(4, 2, group, dtype=np.float32, seed=0)

    def layers(group):
        return [partial(layer_on(group).forward, x) for _ in range(2)]

    def copies(group):
        layer = layer_on(group)
        return [copy.deepcopy(layer).to_full for _ in range(2)]

    def microbatches(group):
        layer = layer_on(group)
        return [partial(layer.backward, layer.forward(x)[1], x) for _ in range(2)]

    def gathers(group):
        return [ShardedParameters([x], group).gather for _ in range(2)]

    def reductions(group):
        return [partial(ShardedParameters([x], group).reduce_gradients, [x]) for _ in range(2)]

    def aggregations(group):
        managers = [DistributedExpertManager(replicated, group) for _ in range(2)]
        return [partial(each.aggregate_expert_gradients, {0: x.copy()}) for each in managers]

    def shapes(group):
        return [partial(sync_gradients, [np.ones(shape)], mesh=group) for shape in [(2, 3), (3, 2)]]

    def limits(group):
        return [partial(clip_grad_norm_, [x.copy()], limit, group) for limit in (1, 2)]

    pairs = layers, copies, microbatches, gathers, reductions, aggregations, shapes, limits
    assert_mismatches([*map(mixed_up, pairs)])


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
@in_job(2, check=assert_finished)
def test_backward_passes_that_differ_between_ranks_are_a_mismatch():
    import torch

    def run_layer(manager):
        tokens, weights = (torch.ones(4, 2, requires_grad=True) for _ in range(2))
        routing = RoutingDecision(torch.tensor([[0, 1]] * 4), weights)
        return manager.combine(*manager.dispatch(tokens, routing)).sum(), tokens, weights

    def manager_on(mesh):
        return DistributedExpertManager(CONFIG, mesh["ep"])

    def other_layer(mesh):
        losses = [run_layer(manager_on(mesh))[0] for _ in range(2)]
        losses[mesh.coords["ep"]].backward()

    def other_microbatch(mesh):
        manager = manager_on(mesh)
        losses = [run_layer(manager)[0] for _ in range(2)]
        losses[mesh.coords["ep"]].backward()

    def other_inputs(mesh):
        loss, *inputs = run_layer(manager_on(mesh))
        torch.autograd.grad(loss, inputs[mesh.coords["ep"]])

    def skipped(mesh):
        mesh["dp", "ep"]  # the first look-up is collective
        loss, *_ = run_layer(manager_on(mesh))
        if mesh.coords["ep"] == 0:
            loss.backward()
        sync_gradients([], mesh=mesh)

    def other_linear_pass(mesh):
        layer = RowParallelLinear(4, 2, mesh["ep"], dtype=torch.float32, seed=0)
        losses = [layer(torch.ones(3, 2)).sum() for _ in range(2)]
        losses[mesh.coords["ep"]].backward()

    assert_mismatches([other_linear_pass, other_layer, other_microbatch, other_inputs, skipped])
