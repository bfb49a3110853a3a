"""Pipelines, parallel layers and experts on CuPy arrays, against the same on NumPy's."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hpccoll
from device_support.values import total, whole_numbers
from hpccoll.experts import (
    DistributedExpertManager,
    ExpertParallelismConfig,
    ExpertParameters,
    Router,
)
from hpccoll.parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    ShardedParameters,
    clip_grad_norm_,
    sync_gradients,
)
from hpccoll.pipeline import Pipeline

pytestmark = pytest.mark.mpi

ROWS, FEATURES, HIDDEN = 5, 3, 7
TOLERANCE = 1e-4  # a GPU's matrix product may round otherwise


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_like_the_hosts(gpu, program):
    """`program(put, device)` returns a list of arrays, and of None where this rank has none."""
    for result, expected in zip(program(gpu.put, "cuda"), program(np.copy, None), strict=True):
        if expected is None:
            assert result is None
        else:
            assert isinstance(result, gpu.cupy.ndarray)
            assert_allclose(result.get(), expected, TOLERANCE, TOLERANCE)


class Stage:
    def __init__(self, weight):
        self.weight, self.gradient = weight, 0 * weight

    def forward(self, x):
        return x @ self.weight, x

    def backward(self, x, grad_y):
        self.gradient += x.T @ grad_y
        return grad_y @ self.weight.T


def squared_error(y, target):
    return float(((y - target) ** 2).mean()), 2 * (y - target) / y.size


@pytest.mark.parametrize(("schedule", "is_tied"), [("gpipe", False), ("1f1b", True)])
def test_a_pipeline(gpu, group, schedule, is_tied):
    def program(put, _device):
        stage = Stage(put(normal(group.rank, FEATURES, FEATURES)))
        inputs, targets = (put(normal(seed, ROWS, FEATURES)) for seed in (100, 101))
        options = {"microbatches": 3, "schedule": schedule, "loss": squared_error}
        tied = {"weight": (stage.weight, stage.gradient)} if is_tied else None
        with Pipeline(stage, group, tied=tied, **options) as pipeline:
            loss = pipeline.step(inputs, targets)
            norm = clip_grad_norm_([stage.gradient], 1, group)
            return [pipeline.forward(inputs), stage.gradient, put(np.array([loss, norm]))]

    assert_like_the_hosts(gpu, program)


@pytest.mark.parametrize("is_whole_between", [False, True])
def test_linear_layers(gpu, group, is_whole_between):
    def program(put, device):
        options = {"dtype": np.float32, "device": device, "seed": 1}
        column = ColumnParallelLinear(
            FEATURES, HIDDEN, group, gather_output=is_whole_between, **options
        )
        row = RowParallelLinear(
            HIDDEN, FEATURES, group, input_is_parallel=not is_whole_between, **options
        )
        hidden, saved_by_column = column.forward(put(normal(0, ROWS, FEATURES)))
        y, saved_by_row = row.forward(hidden)
        grad_hidden = row.backward(saved_by_row, put(normal(1, ROWS, FEATURES)))
        grad_x = column.backward(saved_by_column, grad_hidden)
        return [y, grad_x, column.weight_grad, row.bias_grad, *column.to_full(), *row.to_full()]

    assert_like_the_hosts(gpu, program)


def test_inputs_that_differ_are_a_mismatch(gpu, group):
    layer = ColumnParallelLinear.from_full(gpu.put(normal(0, HIDDEN, FEATURES)), group=group)
    with pytest.raises(hpccoll.MismatchError):
        layer.forward(gpu.put(normal(group.rank, ROWS, FEATURES)))


def test_sharded_parameters(gpu, group):
    def program(put, _device):
        shapes = {"weight": (HIDDEN, FEATURES), "bias": (HIDDEN,)}
        values = {name: put(normal(group.rank, *shape)) for name, shape in shapes.items()}
        sharded = ShardedParameters(values, group)
        sharded.shard -= 0.1 * sharded.reduce_gradients(values)
        return [sharded.shard, *sharded.gather().values()]

    assert_like_the_hosts(gpu, program)


def test_sync_gradients(gpu, group):
    layer = ColumnParallelLinear(
        FEATURES, HIDDEN, group.split(group.rank), dtype=np.float32, device="cuda", seed=1
    )
    layer.weight_grad[...] = gpu.put(whole_numbers(group.rank, (HIDDEN, FEATURES)))
    dense, expert = (gpu.put(whole_numbers(group.rank, 9)) for _ in range(2))
    with hpccoll.Mesh(group, {"dp": 1, "ep": -1}) as mesh:
        sync_gradients([layer.weight_grad, dense], [expert], mesh)
    layer.group.close()
    assert_allclose(layer.weight_grad.get(), total(group.size, (HIDDEN, FEATURES)) / group.size)
    assert_allclose(dense.get(), total(group.size, 9) / group.size)
    assert_allclose(expert.get(), whole_numbers(group.rank, 9) / group.size, TOLERANCE)


@pytest.mark.parametrize("strategy", ["model_parallel", "hybrid"])
def test_the_experts_manager(gpu, group, strategy):
    config = ExpertParallelismConfig(num_experts=4, sharding_strategy=strategy, capacity_factor=1.5)

    def program(put, device):
        sizes = ExpertParameters(FEATURES, HIDDEN, FEATURES, "gelu")
        manager = DistributedExpertManager(config, group, sizes, device=device)
        tokens = put(normal(group.rank, 1 + group.rank, FEATURES))
        routing = Router(config, FEATURES, device=device).route(tokens)
        work = manager.execute_experts(tokens, routing, async_op=True)
        y, saved = manager.forward(tokens, routing)
        gradients = manager.backward(saved, y)
        summed = manager.aggregate_expert_gradients(gradients.experts, average=True)
        return [work.wait(), y, gradients.tokens, gradients.weights, *summed.values()]

    assert_like_the_hosts(gpu, program)


@pytest.mark.parametrize("progress_thread", [False, True])
def test_experts_that_overlap_keep_to_the_stream_of_their_call(gpu, config, progress_thread):
    config = replace(config, progress_thread=progress_thread)
    with hpccoll.ProcessGroup(hpccoll.init().comm, config) as group:
        settings, sizes = ExpertParallelismConfig(), ExpertParameters(FEATURES, HIDDEN, FEATURES)
        manager = DistributedExpertManager(settings, group, sizes, device="cuda")
        values = normal(group.rank, 2, FEATURES)
        routing = Router(settings, FEATURES).route(values)  # on the host, so no stream is awaited
        tokens = gpu.put(np.zeros_like(values))
        with gpu.slowly_writing(tokens, values):
            work = manager.execute_experts(tokens, routing, async_op=True)
        y = gpu.get(work.wait())
        assert_allclose(y, manager.execute_experts(values, routing), TOLERANCE, TOLERANCE)
