"""`clip_grad_norm_` on each way to spread a model, against torch's on the whole of it."""

import copy
import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from hpccoll import Mesh
from hpccoll.parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    ShardedParameters,
    clip_grad_norm_,
    sync_gradients,
)
from hpccoll.pipeline import Pipeline
from support.calls import assert_usable

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.mpi


def mlp():
    torch.manual_seed(0)
    layers = nn.LayerNorm(4), nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)
    return nn.Sequential(*layers).double(), torch.randn(6, 4).double()


@pytest.mark.parametrize("max_norm", [0.1, math.inf])
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("shape", [{"dp": 1, "tp": -1}, {"dp": -1, "tp": 1}, {"dp": -1, "tp": -1}])
def test_layers_replicas_and_shards(world, shape, is_sharded, max_norm):
    whole, x = mlp()
    with Mesh(world, shape) as mesh:
        model = copy.deepcopy(whole)
        model[1] = ColumnParallelLinear.from_full(whole[1].weight, whole[1].bias, mesh["tp"])
        model[3] = RowParallelLinear.from_full(whole[3].weight, whole[3].bias, mesh["tp"])
        parameters = list(model.parameters())
        if is_sharded:
            sharded = ShardedParameters(parameters, mesh["dp"])
            parameters = [sharded.shard]
            sharded.gather()
        for each in whole, model:
            each(x).square().sum().backward()
        sharded.reduce_gradients() if is_sharded else sync_gradients(parameters, mesh=mesh["dp"])
        before = [parameter.grad.clone() for parameter in parameters]
        norm = nn.utils.clip_grad_norm_(whole.parameters(), max_norm).item()
        assert clip_grad_norm_(parameters, max_norm, world) == pytest.approx(norm, rel=1e-12)
    factor = min(1, max_norm / (norm + 1e-6))
    torch.testing.assert_close([p.grad for p in parameters], [factor * g for g in before])


def test_parts_whose_values_happen_to_be_equal_are_not_copies(world):
    class Shifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4))

        def forward(self, x):
            return x + self.first + self.second

    stage, x = Shifting(), torch.zeros(1, 4)
    with Pipeline(stage, world, microbatches=1, loss=lambda y, _: y.sum()) as pipeline:
        pipeline.step(x, x)
    assert clip_grad_norm_(stage.parameters(), 1, world) == pytest.approx((8 * world.size) ** 0.5)

    made = ColumnParallelLinear(4, world.size, world, dtype=np.float32, seed=0)
    for layer in made, copy.deepcopy(made):
        layer.weight[...], layer.weight_grad[...], layer.bias_grad[...] = 1, 1, 1
        norm = clip_grad_norm_([layer.weight_grad, layer.bias_grad], 1, world)
        assert norm == pytest.approx((5 * world.size) ** 0.5)

    sharded = ShardedParameters([np.ones(3 * world.size)], world)
    gradient = sharded.reduce_gradients([np.ones(3 * world.size)])
    assert clip_grad_norm_(gradient, 1, world) == pytest.approx((3 * world.size) ** 0.5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex64])
def test_stages_without_a_pipeline_of_which_one_is_empty(world, dtype):
    gradients = [torch.full((300,), 256.0 * rank, dtype=dtype) for rank in range(world.size)]
    own = (
        [gradients[world.rank], gradients[world.rank][:]] if world.rank else nn.Tanh().parameters()
    )
    expected = 256 * math.sqrt(300 * sum(rank**2 for rank in range(world.size)))
    assert clip_grad_norm_(own, 1, world) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.complex128])
def test_arrays_of_any_shape_are_scaled_in_place(world, dtype):
    gradients = {"scalar": np.array(4, dtype), "strided": np.full((3, 6), 1, dtype)[:, ::2].T}
    assert clip_grad_norm_(gradients, 2.5, world) == 5
    np.testing.assert_allclose(gradients["scalar"].astype(complex), 2, rtol=1e-6)
    np.testing.assert_allclose(gradients["strided"].astype(complex), 0.5, rtol=1e-6)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_every_rank_learns_of_a_gradient_that_is_not_finite(world, bad):
    norm = clip_grad_norm_([np.array([1.0 if world.rank else bad])], 1, world)
    np.testing.assert_equal(norm, bad)


WRAPPERS = {
    "generator": lambda parameters: parameters,
    "filter": lambda parameters: filter(lambda p: p.requires_grad, parameters),
    "map": lambda parameters: map(lambda p: p, parameters),  # noqa: C417
    "chain": itertools.chain,
    "iter": lambda parameters: iter(list(parameters)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_spent_iterator_is_refused_and_an_empty_one_is_not(world, wrap):
    for call in [
        lambda parameters: sync_gradients(parameters, mesh=world),
        lambda parameters: clip_grad_norm_(parameters, 1, world),
        lambda parameters: ShardedParameters(parameters, world),
    ]:
        call(wrap(nn.Tanh().parameters()))
        parameters = wrap(nn.Linear(2, 2).parameters())
        torch.optim.SGD(parameters, lr=1)
        with pytest.raises(ValueError, match="used before"):
            call(parameters)
    assert_usable(world)
