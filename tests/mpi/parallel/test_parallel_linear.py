"""The tensor-parallel layers, against the same layer on one process."""

import copy

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpccoll import MismatchError
from hpccoll.parallel import ColumnParallelLinear, RowParallelLinear
from hpccoll.pipeline import Pipeline
from support.calls import assert_usable

pytestmark = pytest.mark.mpi

LAYERS = [ColumnParallelLinear, RowParallelLinear]
# The leading axes, in_features and out_features. One feature leaves other ranks with none.
SHAPES = [((4,), 7, 11), ((2, 3), 1, 5), ((), 6, 1), ((0,), 3, 4)]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def part(array, group, axis=-1):
    return np.array_split(array, group.size, axis)[group.rank]


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-12, atol=1e-12, strict=True)


def run_numpy(build, weight, bias, x, grad_y):
    layer = build(weight, bias)
    y, saved = layer.forward(x)
    grad_x = layer.backward(saved, grad_y)
    return y, grad_x, layer.weight_grad, layer.bias_grad


def run_torch(build, *arrays):
    torch = pytest.importorskip("torch")
    weight, bias, x, grad_y = (None if a is None else torch.tensor(a) for a in arrays)
    layer = build(weight, bias)
    y = layer(x.requires_grad_())
    y.backward(grad_y)
    bias_grad = None if bias is None else layer.bias.grad.numpy()
    return y.detach().numpy(), x.grad.numpy(), layer.weight.grad.numpy(), bias_grad


@pytest.mark.parametrize("run", [run_numpy, run_torch])
@pytest.mark.parametrize("is_divided", [True, False])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_gives_the_output_and_gradients_of_one_process(world, kind, is_divided, run):
    is_column = kind is ColumnParallelLinear
    options = {"gather_output": not is_divided} if is_column else {"input_is_parallel": is_divided}

    def build(weight, bias):
        return kind.from_full(weight, bias, world, **options)

    def of_input(array):
        return part(array, world) if is_divided and not is_column else array

    def of_output(array):
        return part(array, world) if is_divided and is_column else array

    random = np.random.default_rng(0)
    for leading, inputs, outputs in SHAPES:
        weight = random.normal(size=(outputs, inputs))
        x, grad_y = random.normal(size=(*leading, inputs)), random.normal(size=(*leading, outputs))
        rows, gradient_rows = x.reshape(-1, inputs), grad_y.reshape(-1, outputs)
        x.flags.writeable = grad_y.flags.writeable = False
        for bias in (random.normal(size=outputs), None):
            y, grad_x, weight_grad, bias_grad = run(
                build, weight, bias, of_input(x), of_output(grad_y)
            )
            assert_close(y, of_output(x @ weight.T + (0 if bias is None else bias)))
            assert_close(grad_x, of_input(grad_y @ weight))
            assert_close(weight_grad, part(gradient_rows.T @ rows, world, 0 if is_column else 1))
            if bias is not None:
                whole = gradient_rows.sum(0)
                assert_close(bias_grad, part(whole, world) if is_column else whole)


@pytest.mark.parametrize("kind", LAYERS)
def test_first_weights_depend_only_on_the_seed(world, kind):
    with world.split(world.rank) as alone:
        expected = kind(9, 7, alone, dtype=np.float32, seed=5).weight
    weight, bias = kind(9, 7, world, dtype=np.float32, seed=5).to_full()
    assert_array_equal(weight, expected, strict=True)
    assert_array_equal(bias, np.zeros(7, np.float32), strict=True)
    assert 0.25 < abs(weight).max() <= 1 / 3
    assert not np.array_equal(kind(9, 7, world, dtype=np.float32, seed=6).to_full()[0], weight)


def test_without_a_seed_layers_follow_the_first_ranks_generator(world):
    def two_weights(group, seed):
        np.random.seed(seed)
        return [RowParallelLinear(6, 6, group, dtype=float).to_full()[0] for _ in range(2)]

    first, second = two_weights(world, seed=world.rank)
    assert not np.array_equal(first, second)
    with world.split(world.rank) as alone:
        assert_array_equal([first, second], two_weights(alone, seed=0))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_gradients_add_up_until_zero_grad_and_keep_the_dtype(world, dtype):
    layer = RowParallelLinear(4, 3, world, dtype=dtype, input_is_parallel=False, seed=0)
    y, saved = layer.forward(np.ones((300, 4), dtype))
    for _ in range(2):
        grad_x = layer.backward(saved, np.ones_like(y))
    assert y.dtype == grad_x.dtype == layer.weight_grad.dtype == dtype
    assert (layer.weight_grad == 600).all()
    assert (layer.bias_grad == 600).all()
    layer.zero_grad()
    assert not layer.weight_grad.any()
    assert not layer.bias_grad.any()


@pytest.mark.parametrize("gather", [False, True])
def test_torch_layers_train_in_a_sequential_with_second_derivatives(world, torch, gather):
    nn = torch.nn
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3), nn.Tanh()).double()
    divided = nn.Sequential(
        ColumnParallelLinear.from_full(*plain[0].parameters(), world, gather_output=gather),
        nn.ReLU(inplace=True),
        RowParallelLinear.from_full(*plain[2].parameters(), world, input_is_parallel=not gather),
        nn.Tanh(),
    )
    assert divided.state_dict().keys() == plain.state_dict().keys()
    x = torch.randn(2, 4, 5, dtype=torch.float64, requires_grad=True)
    for model in (plain, divided):
        for _ in range(2):
            model.zero_grad()
            y = model(x)
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            (y.square().sum() + slope.square().sum()).backward()
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad
    for index in (0, 2):
        torch.testing.assert_close(divided[index].to_full(), tuple(plain[index].parameters()))
    torch.testing.assert_close(copy.deepcopy(divided).float()(x.float()), plain(x).float())


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_layer_is_a_pipeline_stage(world, library):
    convert = pytest.importorskip(library).asarray
    random = np.random.default_rng(1)
    weight, x, target = (random.normal(size=shape) for shape in [(5, 3), (7, 3), (7, 5)])
    layer = ColumnParallelLinear.from_full(convert(weight), None, world, gather_output=True)

    def loss(y, target):
        value = ((y - target) ** 2).sum() / len(y)
        return value if library == "torch" else (value, 2 * (y - target) / len(y))

    with world.split(world.rank) as alone:
        Pipeline(layer, alone, microbatches=3, loss=loss).step(convert(x), convert(target))
    gradient = layer.weight.grad.numpy() if library == "torch" else layer.weight_grad
    assert_close(gradient, part(2 * (x @ weight.T - target).T @ x / len(x), world, axis=0))


def test_torch_layers_have_numpys_first_weights_and_follow_autocast(world, torch):
    layer = RowParallelLinear(6, 4, world, dtype=torch.float32, input_is_parallel=False, seed=1)
    assert isinstance(layer, RowParallelLinear)
    expected = RowParallelLinear(6, 4, world, dtype=np.float32, seed=1).weight
    assert_array_equal(layer.weight.detach().numpy(), expected, strict=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(torch.ones(2, 6))
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert layer.bias.grad.tolist() == [2.0] * 4
    with pytest.raises(TypeError, match=r"x is numpy float32, but .* torch float32"):
        layer(np.ones((2, 6), np.float32))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"in_features": 0}, ValueError, "in_features must be at least 1"),
        ({"out_features": 2.0}, TypeError, "out_features must be an integer"),
        ({"dtype": np.int32}, TypeError, "dtype must be one of"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"group": "tp"}, TypeError, "group must be a ProcessGroup"),
        ({"bias": np.ones(4)}, TypeError, "from_full"),
        ({"device": "gpu"}, ValueError, "device must be"),
    ],
)
def test_bad_settings_are_refused(world, change, error, message):
    settings = {"in_features": 3, "out_features": 4, "group": world, "dtype": float} | change
    with pytest.raises(error, match=message):
        ColumnParallelLinear(**settings)


def test_bad_arrays_are_refused_and_change_nothing(world):
    with pytest.raises(ValueError, match=r"weight must be \(out_features, in_features\)"):
        RowParallelLinear.from_full(np.ones(3), None, world)
    with pytest.raises(ValueError, match="weight has 4 rows"):
        RowParallelLinear.from_full(np.ones((4, 3)), np.ones(1), world)
    layer = ColumnParallelLinear(3, 4, world, dtype=float, gather_output=True)
    with pytest.raises(TypeError, match="x must be a NumPy, CuPy or torch array, not list"):
        layer.forward([1.0, 2.0, 3.0])
    with pytest.raises(TypeError, match="x is numpy float32"):
        layer.forward(np.ones(3, np.float32))
    with pytest.raises(ValueError, match="needs a last axis of 3"):
        layer.forward(np.ones((3, 2)))
    _, saved = layer.forward(np.ones((2, 3)))
    with pytest.raises(ValueError, match=r"y had \(2, 4\)"):
        layer.backward(saved, np.ones((1, 4)))
    assert not layer.weight_grad.any()
    assert_usable(world)


@pytest.mark.parametrize("kind", LAYERS)
def test_backward_uses_the_values_that_forward_saw(world, kind):
    generator = np.random.default_rng(0)
    weight, x, grad_y = (generator.normal(size=shape) for shape in [(5, 6), (3, 6), (3, 5)])
    is_column = kind is ColumnParallelLinear
    layer = kind.from_full(weight, None, world)
    own = x.copy() if is_column else part(x, world).copy()
    _, saved = layer.forward(own)
    own[...] = layer.weight[...] = 0
    grad_x = layer.backward(saved, part(grad_y, world) if is_column else grad_y)
    assert_close(grad_x, grad_y @ weight if is_column else part(grad_y @ weight, world))
    assert_close(layer.weight_grad, part(grad_y.T @ x, world, axis=0 if is_column else 1))


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_whole_values_that_differ_by_more_than_rounding_are_a_mismatch(world, library):
    if world.size == 1:
        pytest.skip("needs two ranks")
    convert = np.asarray if library == "numpy" else pytest.importorskip("torch").tensor
    x, weight = np.random.default_rng(0).standard_normal((2, 6, 6), np.float32)
    column = ColumnParallelLinear.from_full(convert(weight), None, world)
    row = RowParallelLinear.from_full(convert(weight), None, world, input_is_parallel=False)

    def row_backward(grad_y):
        result = row.forward(convert(x))
        return row.backward(result[1], grad_y) if library == "numpy" else result.backward(grad_y)

    for call in column.forward, row.forward, row_backward:
        for other in x[::-1], x[:, ::-1], x * 1.1:
            with pytest.raises(MismatchError, match="differs between the ranks"):
                call(convert((other if world.rank else x).copy()))
        call(convert(np.nextafter(x, np.inf) if world.rank else x))
    column.forward(convert(np.full_like(x, np.nan)))
    assert_usable(world)
