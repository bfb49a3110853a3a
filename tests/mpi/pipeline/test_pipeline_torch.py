"""`Pipeline` with torch modules, against autograd on the whole model and the whole batch."""

import weakref
from collections import deque
from functools import partial

import pytest

from hpccoll.pipeline import Pipeline, transfers
from hpccoll.pipeline.values import Payload

torch = pytest.importorskip("torch")
nn = torch.nn
mse = nn.functional.mse_loss
WIDTH = 4
SCHEDULES = [("gpipe", 1), ("1f1b", 1), ("interleaved", 2)]


def linear():
    return nn.Linear(WIDTH, WIDTH, dtype=torch.float64)


def dense(count):
    return [nn.Sequential(linear(), nn.Tanh()) for _ in range(count)]


def awkward(count):
    """Frozen, in-place and parameter-free stages. The last is trained."""
    kinds = [
        lambda: linear().requires_grad_(False),
        lambda: nn.Sequential(nn.LeakyReLU(inplace=True), linear(), nn.Tanh()),
        nn.Identity,
        lambda: linear().requires_grad_(False),
    ]
    return [kinds[number % len(kinds)]() for number in range(count - 1)] + [linear()]


class Masked(nn.Module):
    def __init__(self, is_first, is_last):
        super().__init__()
        self.linear, self.is_first, self.is_last = linear(), is_first, is_last

    def forward(self, x, skip=None, scale=None, order=None, nothing=None):
        if self.is_first:
            skip, scale, order = self.linear(x), x.abs(), x.argsort(dim=1)
        assert nothing is None
        assert not scale.requires_grad
        y = self.linear(x * scale).gather(1, order).tanh() + skip
        return y if self.is_last else (y, skip, scale, order, None)


def masked(count):
    return [Masked(number == 0, number == count - 1) for number in range(count)]


def seeded(make, count):
    torch.manual_seed(count)
    return make(count)


def whole_model(stages, x):
    for stage in stages:
        x = stage(*x) if isinstance(x, tuple) else stage(x)
    return x


def batch(rows):
    return torch.randn(2, rows, WIDTH, dtype=torch.float64, generator=torch.manual_seed(rows))


def gradients(stages):
    return [parameter.grad for parameter in nn.ModuleList(stages).parameters()]


@pytest.mark.parametrize("make", [dense, awkward, masked])
@pytest.mark.parametrize(("schedule", "chunks"), SCHEDULES)
def test_every_schedule_accumulates_autograds_gradients(world, make, schedule, chunks):
    own = slice(world.rank, None, world.size)
    reference = seeded(make, chunks * world.size)
    stages = nn.ModuleList(seeded(make, chunks * world.size)[own])
    is_first, is_last = world.rank == 0, world.rank == world.size - 1
    with Pipeline(stages, world, microbatches=5, schedule=schedule, loss=mse) as pipeline:
        for rows in (13, 2):
            x, target = batch(rows)
            inputs, targets = x if is_first else None, target if is_last else None
            output = whole_model(reference, x)
            loss = mse(output, target)
            loss.backward()
            assert pipeline.step(inputs, targets) == pytest.approx(loss.item(), rel=1e-12)
            result = pipeline.forward(inputs)
            torch.testing.assert_close(result, output if is_last else None)
            assert not (is_last and result.requires_grad)
            torch.testing.assert_close(gradients(stages), gradients(reference[own]))


class Doubling:
    def forward(self, x):
        return 2 * x, None

    def backward(self, saved, grad_y):
        return 2 * grad_y


@pytest.mark.parametrize("loss", [mse, lambda y, t: (mse(y, t), 2 * (y - t) / y.numel())])
@pytest.mark.parametrize("module_position", [0, 1])
def test_either_kind_of_stage_goes_with_either_kind_of_loss(world, loss, module_position):
    reference, modules = seeded(dense, world.size), seeded(dense, world.size)
    x, target = batch(7)
    y = whole_model(reference, x * 2 ** (world.size * module_position))
    expected = mse(y * 2 ** (world.size * (1 - module_position)), target)
    expected.backward()
    stages = [Doubling()]
    stages.insert(module_position, modules[world.rank])
    with Pipeline(stages, world, microbatches=3, schedule="interleaved", loss=loss) as pipeline:
        assert pipeline.step(x, target) == pytest.approx(expected.item())
    torch.testing.assert_close(gradients([modules[world.rank]]), gradients([reference[world.rank]]))


def test_1f1b_frees_each_graph_after_its_backward_pass(world):
    stage, held, counts = linear(), [], []

    def note(module, arguments, y):
        held.extend(
            (pipeline.microbatch, weakref.ref(each.untyped_storage())) for each in (*arguments, y)
        )
        # The first rank's inputs are views of the caller's batch.
        own = held[1::2] if world.rank == 0 else held
        counts.append(len({microbatch for microbatch, storage in own if storage() is not None}))

    stage.register_forward_hook(note)
    with Pipeline(stage, world, microbatches=12, loss=mse) as pipeline:
        pipeline.step(*batch(12))
    assert max(counts) == world.size - world.rank


class Wrapping(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.linear, self.wrap = linear(), wrap

    def forward(self, x):
        return self.wrap(self.linear(x))


def test_inputs_with_a_graph_an_in_place_first_layer_and_a_dict_for_the_loss(world):
    def model(count):
        stages = [nn.Sequential(nn.LeakyReLU(inplace=True), linear()) for _ in range(count)]
        stages[-1].append(Wrapping(lambda y: {"logits": y}))
        return linear(), stages, torch.randn(10, WIDTH, dtype=torch.float64)

    def loss(y, target):
        return mse(y["logits"], target)

    expected_embedding, stages, x = seeded(model, world.size)
    loss(whole_model(stages, expected_embedding(x)), x).backward()
    embedding, stages, x = seeded(model, world.size)
    with Pipeline(stages[world.rank], world, microbatches=3, loss=loss) as pipeline:
        pipeline.step(embedding(x), x)
    if world.rank == 0:
        torch.testing.assert_close(embedding.weight.grad, expected_embedding.weight.grad)


def test_a_tensor_hidden_in_another_object_is_refused():
    hidden = Payload((deque([linear()(torch.ones(WIDTH, dtype=torch.float64))]),))
    with pytest.raises(TypeError, match="needs a gradient inside"):
        transfers._messages(hidden, tag=0)


CLASS_WEIGHTS = torch.tensor([0.0, 1, 2, 5], dtype=torch.float64)


@pytest.mark.parametrize(
    "loss",
    [
        nn.functional.cross_entropy,
        partial(nn.functional.nll_loss, weight=CLASS_WEIGHTS),
        nn.CrossEntropyLoss(CLASS_WEIGHTS),
        nn.CrossEntropyLoss(label_smoothing=0.1),
        nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1),
        nn.NLLLoss(reduction="sum"),
    ],
)
def test_torchs_losses_count_labels_as_on_the_whole_batch(world, loss):
    labels = torch.tensor([0, 0, 2, 3, 1, -100, -100, -100])
    x, _ = batch(len(labels))
    whole, stage = seeded(dense, world.size), seeded(dense, world.size)[world.rank]
    expected = loss(whole_model(whole, x), labels)
    expected.backward()
    with Pipeline(stage, world, microbatches=4, loss=loss) as pipeline:
        assert pipeline.step(x, labels) == pytest.approx(expected.item())
    torch.testing.assert_close(gradients([stage]), gradients([whole[world.rank]]))
