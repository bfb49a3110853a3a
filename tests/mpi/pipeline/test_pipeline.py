"""`Pipeline` with NumPy stages, against the same stages run by one process on the whole batch."""

import weakref

import numpy as np
import pytest

from hpccoll import MismatchError
from hpccoll.pipeline import Pipeline
from hpccoll.pipeline.transfers import Transfers

WIDTH = 3
SCHEDULES = [("gpipe", 1), ("gpipe", 2), ("1f1b", 1), ("interleaved", 2), ("interleaved", 3)]


class Layer:
    def __init__(self, number):
        self.weight = np.random.default_rng(number).normal(size=(WIDTH, WIDTH))
        self.gradient = np.zeros_like(self.weight)

    def forward(self, x):
        y = np.tanh(x @ self.weight)
        return y, (x, y)

    def backward(self, saved, grad_y):
        x, y = saved
        inner = grad_y * (1 - y**2)
        self.gradient += x.T @ inner
        return inner @ self.weight.T


class TupleLayer(Layer):
    """Passes on more arrays than a payload has tags, whose shapes depend on the data."""

    def forward(self, x):
        hidden, nothing, count, extras = x
        assert nothing is None
        y, saved = super().forward(hidden)
        extras = tuple(np.full(len(hidden) + index, count) for index in range(9))
        return (y, None, count + 1, extras), saved

    def backward(self, saved, grad_y):
        return super().backward(saved, grad_y[0]), None, None, None


class Identity:
    def forward(self, x):
        return x, None

    def backward(self, saved, grad_y):
        return grad_y


def squared_error(y, target):
    return np.mean((y - target) ** 2), 2 * (y - target) / y.size


def batch(rows, width=WIDTH):
    return np.random.default_rng(rows).normal(size=(2, rows, width))


def one_process(count, x, target):
    layers, saved = [Layer(number) for number in range(count)], []
    for layer in layers:
        x, kept = layer.forward(x)
        saved.append(kept)
    value, gradient = squared_error(x, target)
    for layer in reversed(layers):
        gradient = layer.backward(saved.pop(), gradient)
    return x, value, [layer.gradient for layer in layers]


def ends(group, x, target):
    return x if group.rank == 0 else None, target if group.rank == group.size - 1 else None


@pytest.mark.parametrize(("schedule", "chunks"), SCHEDULES)
def test_every_schedule_gives_one_processs_results(group, schedule, chunks):
    count = chunks * group.size
    layers = [Layer(number) for number in range(group.rank, count, group.size)]
    with Pipeline(layers, group, microbatches=7, schedule=schedule, loss=squared_error) as pipeline:
        for rows in (1, 2, 5, 17):
            inputs, targets = ends(group, *batch(rows))
            output, value, gradients = one_process(count, *batch(rows))
            assert pipeline.step(inputs, targets) == pytest.approx(value, rel=1e-12)
            result = pipeline.forward(inputs)
            assert result is None if targets is None else np.allclose(result, output, atol=1e-12)
            for layer, expected in zip(layers, gradients[group.rank :: group.size], strict=True):
                np.testing.assert_allclose(layer.gradient, expected, atol=1e-12)
                layer.gradient[:] = 0


@pytest.mark.parametrize(("schedule", "microbatches"), [("interleaved", 3), ("gpipe", 35)])
def test_tuples(world, schedule, microbatches):
    def loss(y, target):
        value, gradient = squared_error(y[0], target)
        assert y[2] == count
        assert [extra.tolist() for extra in y[3]] == [
            [count - 1] * (len(target) + index) for index in range(9)
        ]
        return value, (gradient, None, None, None)

    count = 2 * world.size
    layers = [TupleLayer(number) for number in range(world.rank, count, world.size)]
    x, target = batch(37)
    output, value, gradients = one_process(count, x, target)
    inputs, targets = ends(world, (x, None, 0, ()), target)
    with Pipeline(layers, world, microbatches=microbatches, schedule=schedule, loss=loss) as pipe:
        assert pipe.step(inputs, targets) == pytest.approx(value, rel=1e-12)
        result = pipe.forward(inputs)
    np.testing.assert_allclose(layers[0].gradient, gradients[world.rank], atol=1e-12)
    if targets is not None:
        np.testing.assert_allclose(result[0], output, atol=1e-12)
        assert result[1:3] == (None, [count] * microbatches)


@pytest.mark.parametrize("microbatches", [1, 6])
def test_large_activations_need_no_buffering(group, microbatches):
    x, target = batch(microbatches, width=2**20 // 8)
    with Pipeline(Identity(), group, microbatches=microbatches, loss=squared_error) as pipeline:
        assert pipeline.step(*ends(group, x, target)) == pytest.approx(squared_error(x, target)[0])


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_1f1b_holds_no_more_microbatches_than_there_are_ranks(group, schedule, monkeypatch):
    microbatches = 3 * group.size + 1
    arrays, counts, receives = [], [], []

    def note(*new):
        arrays.extend((pipeline.microbatch, weakref.ref(array)) for array in new)
        held = {microbatch for microbatch, array in arrays if array() is not None}
        held.update(work.microbatch for work in receives)
        counts.append(len(held))

    class Watched:
        def forward(self, x):
            y, saved = x + 1, x.copy()
            note(x, y, saved)
            return y, saved

        def backward(self, saved, grad_y):
            grad_x = grad_y.copy()
            note(grad_y, grad_x)
            return grad_x

    def watch(name, record):
        original = getattr(Transfers, name)
        monkeypatch.setattr(Transfers, name, lambda *call: (record(call[1]), original(*call))[1])

    watch("post", lambda work: (receives.append(work), note()))
    watch("take", receives.remove)
    x, target = batch(microbatches, width=2**14)
    options = {"microbatches": microbatches, "schedule": schedule, "loss": squared_error}
    with Pipeline(Watched(), group, **options) as pipeline:
        pipeline.step(*ends(group, x, target))
    assert max(counts) <= group.size if schedule == "1f1b" else max(counts) == microbatches
    assert all(array() is None for _, array in arrays)


def test_the_current_microbatch_and_the_callers_own_messages(world):
    seen = []

    class Recorder:
        def forward(self, x):
            seen.append((pipeline.microbatch, len(x)))
            return x, None

    before, after = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    with Pipeline(Recorder(), world, microbatches=3) as pipeline:
        standing = world.recv(None, before, async_op=True)
        pipeline.forward(np.zeros(5) if world.rank == 0 else None)
        world.send(np.array([world.rank]), after)
        assert standing.wait().tolist() == [before]
        assert (seen, pipeline.microbatch) == ([(0, 2), (1, 2), (2, 1)], None)
        assert len(str(pipeline.schedule).splitlines()) == world.size
        with pytest.raises((TypeError, ValueError), match="step needs"):
            pipeline.step(*ends(world, *batch(2)))


def test_a_bad_batch_raises_on_every_rank_and_loses_nothing(world):
    x, target = batch(4)
    with Pipeline(Identity(), world, microbatches=2, loss=squared_error) as pipeline:
        for inputs, targets, error, message in [
            (None, target, ValueError, "inputs is None"),
            (x, None, ValueError, "targets is None"),
            (x, target[:3], ValueError, "inputs has 4 rows, but targets has 3"),
            (x[:0], target, ValueError, "no rows"),
            ((x, x[:2]), target, ValueError, r"different numbers of rows: \[4, 2\]"),
            (x.tolist(), target, TypeError, "not a list"),
            (x, 1.0, TypeError, "at least one axis"),
        ]:
            with pytest.raises(error, match=message):
                pipeline.step(*ends(world, inputs, targets))
        if world.size > 1:
            call = pipeline.forward if world.rank == 0 else pipeline.step
            with pytest.raises(MismatchError, match="rank 0: forward\n  rank 1: step"):
                call(x)
        assert pipeline.step(*ends(world, x, target)) == pytest.approx(squared_error(x, target)[0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"microbatches": 0}, ValueError, "at least 1"),
        ({"microbatches": 2.0}, TypeError, "integer"),
        ({"schedule": "zigzag"}, ValueError, "gpipe, 1f1b, interleaved"),
        ({"loss": "mse"}, TypeError, "loss must be"),
        ({"stages": []}, ValueError, "empty"),
        ({"stages": np.tanh}, TypeError, "a stage must be"),
        ({"microbatches": 3}, MismatchError, "microbatches=3"),
        ({"schedule": "gpipe"}, MismatchError, "gpipe"),
        ({"stages": [Identity()] * 2}, MismatchError, "2 stage"),
    ],
)
def test_one_ranks_bad_settings_raise_on_every_rank(world, change, error, message):
    if error is MismatchError and world.size == 1:
        pytest.skip("one rank cannot disagree")
    arguments = {"stages": Identity(), "microbatches": 2} | (change if world.rank == 0 else {})
    with pytest.raises(error, match=message):
        Pipeline(group=world, **arguments)
    assert world.all_reduce(1) == world.size


class Reusing:
    """Doubles its input and its gradient, each into one array that it overwrites next time."""

    def __init__(self, shape):
        self.y, self.grad_x, self.gradients = np.empty(shape), np.empty(shape), []

    def forward(self, x):
        return np.multiply(x, 2, out=self.y), None

    def backward(self, saved, grad_y):
        self.gradients.append(grad_y.copy())
        return np.multiply(grad_y, 2, out=self.grad_x)


@pytest.mark.parametrize(("schedule", "chunks"), SCHEDULES[:4])
def test_stages_and_the_loss_may_reuse_their_output_arrays(group, schedule, chunks):
    def loss(y, target):
        value[...], gradient = squared_error(y, target)
        return value, gradient

    rows, width, count, value = 6, 2**16, chunks * group.size, np.zeros(())
    x, target = batch(rows, width)
    stages = [Reusing((1, width)) for _ in range(chunks)]
    with Pipeline(stages, group, microbatches=rows, schedule=schedule, loss=loss) as pipeline:
        mean, y = pipeline.step(x, target), pipeline.forward(x)
    expected, grad_y = squared_error(x * 2**count, target)
    assert mean == pytest.approx(expected)
    later_stages = count - 1 - group.rank
    np.testing.assert_allclose(np.concatenate(stages[0].gradients), grad_y * 2**later_stages)
    assert y is None or np.array_equal(y, x * 2**count)


def test_joined_outputs_keep_their_masks(world):
    class Masking:
        def forward(self, x):
            return np.ma.masked_less(x, 0), None

    x, _ = batch(4)
    stage = Masking() if world.rank == world.size - 1 else Identity()
    with Pipeline(stage, world, microbatches=2) as pipeline:
        y = pipeline.forward(x)
    assert y is None or np.array_equal(np.ma.getmaskarray(y), x < 0)
