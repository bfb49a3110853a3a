"""Nests, padding, validation and tied parameters in a `Pipeline`, against one process."""

import copy
import functools
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

from hpccoll import MismatchError
from hpccoll.parallel import clip_grad_norm_
from hpccoll.pipeline import Pipeline

torch = pytest.importorskip("torch")
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (  # noqa: E402
    checkpoint_wrapper,
)

nn, cross_entropy = torch.nn, torch.nn.functional.cross_entropy
WIDTH, ROWS = 4, 7
LABELS = torch.tensor([[0, 1], [2, -100], [3, 1], [-100, -100], [-100, -100], [1, 0], [2, -100]])


def linear():
    return nn.Linear(WIDTH, WIDTH, dtype=torch.float64)


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def twice(make):
    """Return the whole model for one process, and a copy to take stages from."""
    torch.manual_seed(0)
    whole = make()
    return whole, copy.deepcopy(whole)


def assert_same_gradients(stage, reference):
    gradients = ([each.grad for each in module.parameters()] for module in (stage, reference))
    torch.testing.assert_close(*gradients)


@dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    extras: object


@dataclass
class Checked:
    x: object
    extras: object

    def __post_init__(self):
        assert self.x.ndim == 2


Named = namedtuple("Named", "x extras")


def by_key(kind):
    return lambda x, extras: kind({"x": x, "extras": extras}), lambda n: (n["x"], n["extras"])


def by_field(kind):
    return lambda x, extras: kind(x=x, extras=extras), lambda n: (n.x, n.extras)


NESTS = {
    "list": (lambda *items: list(items), tuple),
    "defaultdict": by_key(lambda entries: defaultdict(list, entries)),
    **{kind.__name__: by_key(kind) for kind in (dict, OrderedDict, UserDict, MappingProxyType)},
    **{kind.__name__: by_field(kind) for kind in (Frozen, Checked, Named, SimpleNamespace)},
}


class Nested(nn.Module):
    def __init__(self, nest):
        super().__init__()
        self.linear, self.nest = linear(), nest

    def forward(self, batch):
        pack, unpack = NESTS[self.nest]
        x, extras = unpack(batch)
        [keep], table = extras["keep"], extras["table"]
        assert (len(keep), len(table), extras["name"]) == (len(x), 3, "train")
        y = self.linear(x * keep).tanh() + table.sum(0) + extras["skip"]
        return pack(y, extras | {"skip": 2 * y})


@pytest.mark.parametrize("nest", NESTS)
def test_batches_activations_and_targets_may_be_any_nest(world, nest):
    pack, unpack = NESTS[nest]

    def loss(y, target):
        return ((unpack(y)[0] - unpack(target)[0]) ** 2 * unpack(target)[1]["scale"]).mean()

    whole, stages = twice(lambda: nn.Sequential(*(Nested(nest) for _ in range(world.size))))
    x, keep = normal(ROWS, WIDTH), normal(ROWS, WIDTH) > 0
    extras = {"table": normal(3, WIDTH), "keep": [keep], "skip": x, "name": "train"}
    inputs, targets = pack(x, extras), pack(normal(ROWS, WIDTH), {"scale": normal(WIDTH)})
    expected = loss(whole(inputs), targets)
    expected.backward()
    with Pipeline(stages[world.rank], world, microbatches=2, loss=loss) as pipeline:
        assert pipeline.step(inputs, targets) == pytest.approx(expected.item())
        output = pipeline.forward(inputs)
    assert_same_gradients(stages[world.rank], whole[world.rank])
    assert unpack(inputs)[0] is x
    if output is not None:
        torch.testing.assert_close(unpack(output)[0], unpack(whole(inputs))[0])


class Scaling(nn.Module):
    def forward(self, x, scale=None):
        return x if scale is None else x * scale


def test_dicts_and_lists_are_unpacked_where_forward_asks_for_that(world):
    class Multiplying(nn.Module):
        def forward(self, x, scale):
            return x * scale

    x = torch.arange(1.0, ROWS + 1)
    for first, inputs in (Scaling(), {"scale": x, "x": x}), (Multiplying(), [x, x]):
        with Pipeline(Scaling() if world.rank else first, world, microbatches=3) as pipeline:
            y = pipeline.forward(inputs)
        assert y is None or torch.equal(y, x * x)


def test_the_batchs_rows_are_never_guessed_wrong_in_silence(world):
    class Masks:
        def __init__(self, keep):
            self.parts = {"keep": keep}

    class Summing(nn.Module):
        def forward(self, batch):
            return batch["x"] * batch["table"].sum()

    x, table = torch.arange(float(ROWS)), torch.ones(4)
    stage = Scaling() if world.rank else Summing()
    with Pipeline(stage, world, microbatches=2, loss=nn.MSELoss()) as pipeline:
        assert pipeline.step({"table": table, "x": x}, 4 * x) == 0
        for inputs in {"x": x, "table": table}, {"table": table.sum()[None], "x": x}:
            y = pipeline.forward(inputs)
            assert y is None or torch.equal(y, 4 * x)
        with pytest.raises(TypeError, match="inside a Masks"):
            pipeline.forward({"x": x, "masks": Masks(x)})
        if world.rank == world.size - 1:
            with pytest.raises(ValueError, match="batch's rows first"):
                pipeline.forward({"table": table, "x": x})
        else:
            pipeline.forward({"table": table, "x": x})


def token_loss(y, labels):
    return cross_entropy(y.flatten(0, 1), labels.flatten())


def real_tokens(labels):
    return (labels != -100).sum()


def summed_loss(y, labels):
    return cross_entropy(y.flatten(0, 1), labels.flatten(), reduction="sum")


def dense(world):
    return twice(lambda: nn.Sequential(*(linear() for _ in range(world.size))))


@pytest.mark.parametrize(
    ("loss", "loss_weight"), [(token_loss, real_tokens), (summed_loss, lambda labels: 1)]
)
def test_loss_weight_gives_the_whole_batchs_loss_in_training_and_validation(
    world, loss, loss_weight
):
    (whole, stages), x = dense(world), normal(*LABELS.shape, WIDTH)
    stage, expected = stages[world.rank], loss(whole(x), LABELS)
    expected.backward()
    with Pipeline(stage, world, microbatches=ROWS, loss=loss, loss_weight=loss_weight) as pipeline:
        for mode in torch.no_grad, torch.enable_grad, torch.inference_mode:
            with mode():
                assert pipeline.step(x, LABELS) == pytest.approx(expected.item())
        if world.size > 1:
            with torch.set_grad_enabled(world.rank > 0), pytest.raises(MismatchError):
                pipeline.step(x, LABELS)
    assert_same_gradients(stage, whole[world.rank])


def test_uneven_padding_needs_loss_weight_and_even_padding_does_not(world):
    def loss(y, targets):
        return token_loss(y, targets["labels"])

    (whole, stages), x = dense(world), normal(*LABELS.shape, WIDTH)
    even = torch.tensor([[1, -100]] * ROWS)
    with Pipeline(stages[world.rank], world, microbatches=3, loss=loss) as pipeline:
        with pytest.raises(ValueError, match="loss_weight"):
            pipeline.step(x, {"labels": LABELS})
        assert stages[world.rank].weight.grad is None
        expected = token_loss(whole(x), even).item()
        assert pipeline.step(x, {"labels": even}) == pytest.approx(expected)


class Doubled(nn.CrossEntropyLoss):
    def forward(self, y, labels):
        return super().forward(2 * y, labels)


class Wrapping(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.inner = nn.CrossEntropyLoss(**settings)

    def forward(self, y, labels):
        return self.inner(y, labels)


def with_settings(y, labels, **settings):
    return cross_entropy(y, labels, **settings)


CLASSES = torch.tensor([0, 0, 2, 3, 1, 0, 1])
CLASS_WEIGHTS = torch.arange(1.0, WIDTH + 1).double()


@pytest.mark.parametrize(
    "loss",
    [
        Doubled(ignore_index=0),
        Doubled(reduction="sum"),
        Doubled(CLASS_WEIGHTS),
        Wrapping(ignore_index=0),
        Wrapping(weight=CLASS_WEIGHTS),
        functools.partial(with_settings, ignore_index=0),
        functools.partial(with_settings, reduction="sum"),
    ],
)
def test_a_loss_whose_settings_deny_a_mean_over_rows_needs_loss_weight(world, loss):
    pipeline = Pipeline(linear(), world, microbatches=3, loss=loss)
    with pipeline, pytest.raises(ValueError, match="loss_weight"):
        pipeline.step(normal(ROWS, WIDTH), CLASSES)


def compiled(function):
    return torch.compile(function, backend="eager")


class ByKeyword(nn.Module):
    def forward(self, x, scale):
        return {"x": x * scale, "scale": scale}


class AsTuple(nn.Module):
    def forward(self, pair):
        return pair[0] * pair[1], pair[1]


@pytest.mark.parametrize("wrap", [compiled, lambda stage: compiled(checkpoint_wrapper(stage))])
def test_a_wrapped_stage_is_called_as_the_stage_itself(world, wrap):
    x, scale = normal(ROWS, WIDTH), normal(ROWS, 1)
    for stage, batch, key in (
        (ByKeyword(), {"x": x, "scale": scale}, "x"),
        (AsTuple(), (x, scale), 0),
    ):
        with Pipeline(wrap(stage), world, microbatches=2) as pipeline:
            y = pipeline.forward(batch)
        if world.rank == world.size - 1:
            torch.testing.assert_close(y[key], x * scale**world.size)


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize(
    "make",
    [
        Doubled,
        Wrapping,
        lambda: functools.partial(cross_entropy, size_average=False),
        lambda: compiled(nn.CrossEntropyLoss(CLASS_WEIGHTS, ignore_index=0)),
        lambda: functools.partial(compiled(cross_entropy), ignore_index=0),
    ],
)
def test_other_spellings_of_a_loss_give_the_whole_batchs(world, make):
    (whole, stages), x, loss = dense(world), normal(ROWS, WIDTH), make()
    expected = loss(whole(x), CLASSES)
    expected.backward()
    with Pipeline(stages[world.rank], world, microbatches=3, loss=loss) as pipeline:
        assert pipeline.step(x, CLASSES) == pytest.approx(expected.item())
    assert_same_gradients(stages[world.rank], whole[world.rank])


@pytest.mark.parametrize(
    ("loss_weight", "message"),
    [
        (lambda t: t != -100, "one number"),
        (lambda t: -1, "not negative"),
        ({}.pop, "KeyError|tensor"),
    ],
)
def test_a_bad_loss_weight_raises_on_every_rank(world, loss_weight, message):
    options = {"microbatches": 2, "loss": token_loss, "loss_weight": loss_weight}
    errors = TypeError, ValueError, KeyError
    with Pipeline(linear(), world, **options) as pipeline, pytest.raises(errors, match=message):
        pipeline.step(normal(*LABELS.shape, WIDTH), LABELS)


def language_model(count, sparse=False):
    embedding = nn.Embedding(WIDTH, WIDTH, sparse=sparse, dtype=torch.float64)
    head = nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.float64)
    head.weight = embedding.weight
    stages = [nn.Sequential(linear(), nn.Tanh()) for _ in range(count)]
    stages[0].insert(0, embedding)
    stages[-1].append(head)
    return nn.Sequential(*stages)


@pytest.mark.parametrize(("chunks", "sparse"), [(1, False), (2, False), (1, True)])
def test_tied_parameters_start_equal_accumulate_and_are_clipped_once(world, chunks, sparse):
    whole, model = twice(lambda: language_model(chunks * world.size, sparse))
    own, tokens = slice(world.rank, None, world.size), LABELS.clamp(min=0)
    embedding, stages = model[0][0].weight, nn.ModuleList(model[own])
    nn.init.constant_(embedding if world.rank else torch.empty(1), 9)
    tied = {"embedding": embedding if world.rank in (0, world.size - 1) else None}
    options = {"microbatches": 3, "loss": token_loss, "loss_weight": real_tokens, "tied": tied}
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (whole, stages)]
    with Pipeline(stages, world, **options) as pipeline:
        for _ in range(2):
            for rows in slice(0, 5), slice(2, None):
                expected = token_loss(whole(tokens[rows]), LABELS[rows])
                expected.backward()
                assert pipeline.step(tokens[rows], LABELS[rows]) == pytest.approx(expected.item())
            norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
            assert clip_grad_norm_(stages.parameters(), 0.1, world) == pytest.approx(norm.item())
            assert_same_gradients(stages, whole[own])
            for optimiser in optimisers:
                optimiser.step()
                optimiser.zero_grad()


def test_tied_arrays_of_stages_with_their_own_backward(world):
    class Shifting:
        weight, gradient = np.full(2, 1.0 + world.rank), np.zeros(2)

        def forward(self, x):
            return x + self.weight, None

        def backward(self, saved, grad_y):
            self.gradient += grad_y.sum(0)
            return grad_y

    def loss(y, target):
        return y.mean(), np.full(y.shape, 1 / y.size)

    stage, x = Shifting(), np.zeros((4, 2))
    tied = {"shift": (stage.weight, stage.gradient)}
    with Pipeline(stage, world, microbatches=2, loss=loss, tied=tied) as pipeline:
        assert [pipeline.step(x, x) for _ in range(2)] == [world.size] * 2
    np.testing.assert_allclose(stage.gradient, world.size)


def test_ties_that_cannot_be_meant_raise_on_every_rank(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    stage = linear()
    for tied, error, message in [
        ({"head" if world.rank else "words": stage.weight}, ValueError, "only rank"),
        ({"w": stage.bias if world.rank else stage.weight}, MismatchError, r"shape \(4,\)"),
        ({"a": stage.weight, "b": stage.weight}, ValueError, "twice"),
        ({"w": stage} if world.rank else {}, TypeError, "torch parameter"),
    ]:
        with pytest.raises(error, match=message):
            Pipeline(stage, world, microbatches=1, tied=tied)


def test_targets_may_have_a_graph(world):
    (whole, stages), x = dense(world), normal(ROWS, WIDTH)
    expected_teacher, teacher = twice(linear)
    nn.functional.mse_loss(whole(x), 2 * expected_teacher(x)).backward()
    with Pipeline(stages[world.rank], world, microbatches=3, loss=nn.MSELoss()) as pipeline:
        pipeline.step(x, 2 * teacher(x))
    if world.rank == world.size - 1:
        assert_same_gradients(teacher, expected_teacher)
