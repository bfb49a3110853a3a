"""Dispatch and combine, against sums that each rank works out alone from all ranks' inputs."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from hpccoll import MismatchError
from hpccoll.experts.dispatcher import Dispatcher
from support.traffic import LAYOUTS, WIDTH, Scene, check_round_trip, drive

pytestmark = pytest.mark.mpi


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("capacity_factor", [None, 0.6])
def test_rows_and_gradients_arrive(group, layout, capacity_factor):
    for seed in range(4):
        check_round_trip(group, Scene(group.size, layout, seed, capacity_factor))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_dtypes(world, layout, dtype):
    for seed in range(3):
        check_round_trip(world, Scene(world.size, layout, seed, dtype=dtype))


@pytest.mark.parametrize(
    "put",
    [np.asfortranarray, lambda array: array.astype(array.dtype.newbyteorder())],
    ids=["strided", "swapped"],
)
def test_arrays_that_are_not_plain(world, put):
    check_round_trip(world, Scene(world.size, "blocks", 1), put=put)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_tensors(world, torch, dtype):
    def put(array):
        if array.dtype == bfloat16:
            return torch.from_numpy(array.astype(np.float32)).bfloat16()
        return torch.from_numpy(np.asfortranarray(array))

    def get(tensor):
        assert not tensor.requires_grad
        if tensor.dtype == torch.bfloat16:
            return tensor.float().numpy().astype(bfloat16)
        return tensor.numpy()

    check_round_trip(world, Scene(world.size, "hybrid", 2, dtype=dtype), put=put, get=get)


def test_every_token_goes_to_one_expert(world):
    scene = Scene(world.size, "blocks", 3)
    for indices in scene.indices:
        indices[...] = 0
    check_round_trip(world, scene)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_half_types_are_rounded_once(world, dtype):
    """Every rank's partial sum needs more bits than the type has, and the large parts cancel."""
    dispatcher = Dispatcher(world, [(rank,) for rank in range(world.size)], None)
    indices = np.array([[*range(world.size), *range(world.size), 0]])
    weights = np.array([[4096.0] * world.size + [1.0] * world.size + [-4096.0 * world.size]])
    batches, handle = dispatcher.dispatch(np.ones((1, 3), dtype), indices, weights)
    assert dispatcher.combine(batches, handle).tolist() == [[world.size] * 3]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_token_crosses_once_for_each_rank(world, layout, monkeypatch):
    scene, rank = Scene(world.size, layout, 5, 0.9), world.rank
    all_to_all, sent = type(world).all_to_all, []

    def counting(group, x, **arguments):
        if x.dtype == np.float32:
            assert len(x) == sum(arguments["send_counts"])
            sent.append(arguments["send_counts"])
        return all_to_all(group, x, **arguments)

    def rows(source, target):
        served_there = [
            e for e in range(len(scene.holders)) if scene.server(source, e) == target != source
        ]
        return np.isin(scene.kept(source), served_there).any(axis=1).sum()

    monkeypatch.setattr(type(world), "all_to_all", counting)
    dispatcher = scene.dispatcher(world)
    dispatcher.combine(*dispatcher.dispatch(*scene.inputs(rank)))
    peers = range(world.size)
    assert sent == [[rows(rank, peer) for peer in peers], [rows(peer, rank) for peer in peers]]


def test_steps_interleave_and_handles_are_reusable(world):
    scenes = [Scene(world.size, "blocks", seed) for seed in (6, 7)]
    dispatcher = scenes[0].dispatcher(world)
    inputs = [scene.inputs(world.rank) for scene in scenes]
    expected = [dispatcher.combine(*dispatcher.dispatch(*each)) for each in inputs]
    dispatched = drive([dispatcher.dispatch_steps(*each) for each in inputs])
    for _ in range(2):
        results = drive([dispatcher.combine_steps(*each) for each in reversed(dispatched)])
        for result, wanted in zip(reversed(results), expected, strict=True):
            assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("seed", [0, 1])
def test_autograd(world, torch, layout, overlap, seed):
    """Expert 0 ignores its batch, and a rank with no tokens asks for no gradient."""
    scene, rank = Scene(world.size, layout, seed, 0.8), world.rank

    def leaves(rank):
        tokens, _, weights = map(torch.tensor, scene.inputs(rank))
        return tokens.requires_grad_(len(tokens) > 0), weights.requires_grad_(len(tokens) > 0)

    def expert(e, rows):
        return torch.ones(len(rows), WIDTH) if e == 0 else rows.mul_(e / 4).tanh_()

    dispatcher = scene.dispatcher(world)
    tokens, weights = leaves(rank)
    arguments = tokens, torch.tensor(scene.indices[rank]), weights
    if overlap:
        ((batches, handle),) = drive([dispatcher.dispatch_steps(*arguments)])
    else:
        batches, handle = dispatcher.dispatch(*arguments)
    outputs = {e: expert(e, rows) for e, rows in batches.items()}
    y = dispatcher.combine(outputs, handle)
    y += drive([dispatcher.combine_steps(outputs, handle)])[0]
    if not any(map(len, scene.tokens)):
        assert not y.requires_grad
        return
    y.square().sum().backward()

    plain_tokens, plain_weights = leaves(rank)
    plain_y = 0 * plain_tokens
    for e in range(len(scene.holders)):
        share = (plain_weights * torch.tensor(scene.kept(rank) == e)).sum(1, keepdim=True)
        plain_y = plain_y + 2 * share * expert(e, plain_tokens.clone())
    assert_allclose(y.detach(), plain_y.detach(), atol=1e-5)
    if len(tokens):
        plain_y.square().sum().backward()
        assert_allclose(tokens.grad, plain_tokens.grad, rtol=1e-4, atol=1e-4)
        assert_allclose(weights.grad, plain_weights.grad, rtol=1e-4, atol=1e-4)


def test_one_trainable_expert_gets_every_ranks_gradient(world, torch):
    dispatcher = Dispatcher(world, [(0,)], None)
    scale = torch.ones((), requires_grad=True)
    arguments = torch.ones(3, 2), np.zeros((3, 1), int), np.ones((3, 1))
    batches, handle = dispatcher.dispatch(*arguments)
    outputs = {e: rows * scale for e, rows in batches.items()}
    with torch.no_grad():
        assert not dispatcher.combine(outputs, handle).requires_grad
    dispatcher.combine(outputs, handle).sum().backward()
    assert scale.grad == (6 * world.size if world.rank == 0 else None)


def test_weights_count_as_they_were_when_dispatched(world, torch):
    dispatcher = Dispatcher(world, [(0,)], None)
    leaf = torch.ones(3, 1, requires_grad=True)
    weights = 2 * leaf
    batches, handle = dispatcher.dispatch(torch.ones(3, 1), np.zeros((3, 1), int), weights)
    weights *= 5
    y = dispatcher.combine(batches, handle)
    y.sum().backward()
    assert y.tolist() == leaf.grad.tolist() == [[2.0]] * 3


def test_bad_input_is_refused_before_anything_is_sent(world, monkeypatch):
    dispatcher = Dispatcher(world, [tuple(range(world.size))] * 2, None)
    x, ids, w = np.ones((3, 4), np.float32), np.array([[0], [0], [1]]), np.ones((3, 1))
    good, handle = dispatcher.dispatch(x, ids, w)
    dispatch, combine = dispatcher.dispatch, dispatcher.combine
    other = Dispatcher(world, [(0,)], None)
    refusals = {
        r"expert_indices\[2, 0\] is 2, .* 0 to 1": lambda: dispatch(x, ids * 2, w),
        r"expert_indices\[0, 0\] is -2": lambda: dispatch(x, ids - 2, w),
        "expert_indices must hold integers": lambda: dispatch(x, w, w),
        "expert_indices must have the shape": lambda: dispatch(x, ids[:, 0], w[:, 0]),
        "3 rows, but there are 2 tokens": lambda: dispatch(x[:2], ids, w),
        r"weights has the shape \(2, 1\)": lambda: dispatch(x, ids, w[:2]),
        "weights must hold real": lambda: dispatch(x, ids, ids),
        "tokens must have the shape": lambda: dispatch(x[0], ids, w),
        "tokens must hold real": lambda: dispatch(ids, ids, w),
        "tokens must be a NumPy": lambda: dispatch(x.tolist(), ids, w),
        "expert 2, which is not local": lambda: combine({**good, 2: x}, handle),
        r"lacks the local experts \[1\]": lambda: combine({0: good[0]}, handle),
        "outputs must map": lambda: combine([x], handle),
        r"outputs\[1\] has 3 rows, .* given 1": lambda: combine({**good, 1: x}, handle),
        r"width of outputs\[1\] is 2": lambda: combine({**good, 1: x[:1, :2]}, handle),
        r"dtype of outputs\[1\]": lambda: combine({**good, 1: np.ones((1, 4))}, handle),
        r"outputs\[1\] must be a NumPy": lambda: combine({**good, 1: [[1.0]]}, handle),
        "handle must be": lambda: combine(good, None),
        "another manager": lambda: other.combine(good, handle),
        "grad_y has 2 rows": lambda: dispatcher.combine_backward(x[:2], good, handle),
        "width of grad_y": lambda: dispatcher.combine_backward(x[:, :2], good, handle),
        "width of grad_batches": lambda: dispatcher.dispatch_backward(
            {e: rows[:, :2] for e, rows in good.items()}, handle
        ),
    }
    with monkeypatch.context() as patch:
        for name in ("all_to_all", "all_gather"):
            patch.setattr(world, name, None)
        for message, call in refusals.items():
            with pytest.raises((TypeError, ValueError), match=message):
                call()
    assert_array_equal(combine(good, handle), x)


def test_ranks_whose_outputs_differ_are_named(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    scene = Scene(world.size, "everywhere", 0)
    dispatcher = scene.dispatcher(world)
    batches, handle = dispatcher.dispatch(*scene.inputs(world.rank))
    outputs = {e: rows[:, : 2 + min(world.rank, 1)] for e, rows in batches.items()}
    with pytest.raises(MismatchError, match="rank 1's are float32 of width 3"):
        dispatcher.combine(outputs, handle)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize(("width", "dtype"), [(5, "float32"), (4, "float64"), (8, "float16")])
def test_ranks_whose_tokens_differ_are_named(world, width, dtype, count, overlap):
    if world.size == 1:
        pytest.skip("needs two ranks")
    dispatcher, last = Dispatcher(world, [(0,)], None), world.size - 1
    usual, routing = (
        np.ones((count, 4), np.float32),
        (np.zeros((count, 1), int), np.ones((count, 1))),
    )
    tokens = np.ones((count, width), dtype) if world.rank == last else usual
    dispatch = dispatcher.dispatch_steps if overlap else dispatcher.dispatch
    message = f"0's are float32 of hidden size 4; rank {last}'s are {dtype} of hidden size {width}$"
    with pytest.raises(MismatchError, match=message):
        drive([dispatch(tokens, *routing)])
    assert_array_equal(dispatcher.combine(*dispatcher.dispatch(usual, *routing)), usual)


def test_capacity_rounds_up(world):
    dispatcher = Dispatcher(world, [(0,)] * 3, 1.0)
    _, handle = dispatcher.dispatch(np.ones((7, 1)), np.zeros((7, 1), int), np.ones((7, 1)))
    assert handle.tokens_per_expert.tolist() == [math.ceil(7 / 3), 0, 0]
    assert handle.tokens_dropped == 4


def test_large_results_outlive_later_calls(group):
    """These are large enough to come from the pool."""
    dispatcher = Dispatcher(group, [((rank + 1) % group.size,) for rank in range(group.size)], None)
    count = 400 if group.rank == 0 else 40
    indices, weights = np.full((count, 1), group.rank), np.full((count, 1), 2.0)
    tokens = np.random.default_rng(group.rank).random((3, count, 1024), np.float32)
    dispatched = [dispatcher.dispatch(step, indices, weights) for step in tokens]
    results = [dispatcher.combine(*each) for each in dispatched]
    assert_array_equal(results, 2 * tokens)
