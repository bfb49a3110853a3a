"""One interface to torch modules, to stages with a backward pass of their own, and to losses."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from hpccoll.arrays.libraries import is_tensor
from hpccoll.pipeline.values import Payload, is_array, members, rebuild, transform

Loss = Callable[[Any, Any], Any]

DEFAULT_IGNORE_INDEX = -100  # torch's


class LossResult(NamedTuple):
    """A microbatch's loss, and what the last stage's backward pass starts from."""

    value: Any
    saved: Any
    gradient: Any


class PlainStage:
    def __init__(self, stage: Any) -> None:
        self._stage = stage
        self.has_backward = callable(getattr(stage, "backward", None))

    def forward(self, x: Payload, is_training: bool) -> tuple[Payload, Any]:
        result = self._stage.forward(x.value)
        if not _is_pair(result):
            name = type(self._stage).__name__
            raise TypeError(f"{name}.forward must return (y, saved), not {_kind(result)}")
        y, saved = result
        return Payload(y), saved

    def forward_with_loss(self, x: Payload, loss: Loss, target: Any, weight: float) -> LossResult:
        y, saved = self.forward(x, is_training=True)
        tracked, leaves = _track(y)  # in case the loss leaves its gradient to autograd
        result = _checked(loss(tracked, target))
        if _is_pair(result):
            return _with_given_gradient(result, saved, weight)
        (result * weight).backward()
        return LossResult(result.detach(), saved, _gradients(leaves))

    def backward(self, saved: Any, gradient: Any) -> Any:
        return self._stage.backward(saved, gradient)


class Graph(NamedTuple):
    leaves: Any
    outputs: Any


class ModuleStage:
    has_backward = True

    def __init__(self, module: Any, is_first: bool) -> None:
        self._module = module
        self._is_first = is_first
        self._unpacks = _takes_several_arguments(module.forward)

    def forward(self, x: Payload, is_training: bool) -> tuple[Payload, Any]:
        if not is_training:
            return Payload(self._call(x.value)), None
        tracked, leaves = (transform(_own_copy, x.value), None) if self._is_first else _track(x)
        y = self._call(tracked)
        constants = tuple(
            position
            for position, member in enumerate(members(y))
            if _is_differentiable(member) and not member.requires_grad
        )
        return Payload(transform(_detached, y), constants), Graph(leaves, y)

    def forward_with_loss(self, x: Payload, loss: Loss, target: Any, weight: float) -> LossResult:
        _, graph = self.forward(x, is_training=True)
        result = _checked(loss(graph.outputs, target))
        if _is_pair(result):
            return _with_given_gradient(result, graph, weight)
        gradient = sys.modules["torch"].full_like(result, weight)
        return LossResult(result.detach(), Graph(graph.leaves, result), gradient)

    def backward(self, saved: Graph, gradient: Any) -> Any:
        if gradient is None:
            return None
        outputs, gradients = members(saved.outputs), members(gradient)
        if len(outputs) != len(gradients):
            raise ValueError(f"{len(gradients)} gradients came back for {len(outputs)} outputs")
        wanted = [
            (output, given)
            for output, given in zip(outputs, gradients, strict=True)
            if is_tensor(output) and output.requires_grad and given is not None
        ]
        if wanted:
            sys.modules["torch"].autograd.backward(*zip(*wanted, strict=True))
        return _gradients(saved.leaves)

    def _call(self, x: Any) -> Any:
        return self._module(*x) if self._unpacks and isinstance(x, tuple) else self._module(x)


Stage = PlainStage | ModuleStage


@contextlib.contextmanager
def cut_from_graph(inputs: Any) -> Iterator[Any]:
    """Give inputs computed outside the pipeline one backward pass, for all microbatches."""

    def as_leaf(member: Any) -> Any:
        has_graph = is_tensor(member) and member.grad_fn is not None
        return member.detach().requires_grad_() if has_graph else member

    leaves = transform(as_leaf, inputs)
    yield leaves
    pairs = zip(members(inputs), members(leaves), strict=True)
    wanted = [(cut, leaf.grad) for cut, leaf in pairs if leaf is not cut and leaf.grad is not None]
    if wanted:
        sys.modules["torch"].autograd.backward(*zip(*wanted, strict=True))


def adapt(stages: Any, is_first_rank: bool) -> list[Stage]:
    """Return a rank's chunks, given a stage or a list of stages."""
    torch = sys.modules.get("torch")
    is_list = isinstance(stages, list | tuple) or (
        torch is not None and isinstance(stages, torch.nn.ModuleList)
    )
    adapted: list[Stage] = []
    for stage in stages if is_list else [stages]:
        if torch is not None and isinstance(stage, torch.nn.Module):
            adapted.append(ModuleStage(stage, is_first=is_first_rank and not adapted))
        elif callable(getattr(stage, "forward", None)):
            adapted.append(PlainStage(stage))
        else:
            raise TypeError(
                "a stage must be a torch.nn.Module, or have forward(x) and "
                f"backward(saved, grad_y), but this is {_kind(stage)}"
            )
    if not adapted:
        raise ValueError("stages is empty")
    return adapted


def _takes_several_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind_partial(None, None)
    except (TypeError, ValueError):
        return False
    return True


def _track(x: Payload) -> tuple[Any, Any]:
    """Start a graph at `x`. Return what to compute with, and the leaves that get the gradients."""
    values = members(x.value)
    leaves: list[Any] = [None] * len(values)
    for position, value in enumerate(values):
        if _is_differentiable(value) and position not in x.constants:
            leaves[position] = leaf = value.detach().requires_grad_()
            values[position] = leaf.clone()  # torch forbids in-place layers on a leaf
    return rebuild(x.value, iter(values)), rebuild(x.value, iter(leaves))


def _gradients(leaves: Any) -> Any:
    return transform(lambda leaf: None if leaf is None else _detached(leaf.grad), leaves)


def _with_given_gradient(result: tuple[Any, Any], saved: Any, weight: float) -> LossResult:
    def weighted(member: Any) -> Any:
        return None if member is None else _detached(member) * weight

    value, gradient = result
    return LossResult(_detached(value), saved, transform(weighted, gradient))


def _checked(result: Any) -> Any:
    value = result[0] if _is_pair(result) else result
    if not (_is_pair(result) or is_tensor(result)):
        raise TypeError(f"loss must return a torch scalar or (value, grad_y), not {_kind(result)}")
    if is_array(value) and len(value.shape) > 0:
        raise ValueError(f"loss must be a scalar, but has the shape {tuple(value.shape)}")
    return result


def _own_copy(value: Any) -> Any:
    """Microbatches are views of one batch, so torch would take a change to one for all's."""
    return value.clone() if _is_differentiable(value) else value


def _is_differentiable(value: Any) -> bool:
    return is_tensor(value) and bool(value.is_floating_point() or value.is_complex())


def _detached(value: Any) -> Any:
    return value.detach().resolve_conj().resolve_neg() if is_tensor(value) else value


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2


def _kind(value: object) -> str:
    return f"an object of type {type(value).__name__}"


def loss_weights(loss: Any, targets: Any, parts: Sequence[range]) -> list[float]:
    """Return how much each microbatch's loss counts in that of the whole batch.

    `parts` has each microbatch's rows. Any loss but torch's own counts as a mean over rows.
    """
    function, settings = _torch_loss(loss)
    if settings.get("reduction") == "sum":
        return [1.0] * len(parts)
    divisors = [float(len(rows)) for rows in parts]
    if _is_mean_over_labels(function, targets):
        counted = [_counted_labels(targets[rows.start : rows.stop], settings) for rows in parts]
        divisors = counted if any(counted) else divisors  # with none, the loss is NaN anyway
    total = sum(divisors)
    return [divisor / total for divisor in divisors]


def _torch_loss(loss: Any) -> tuple[Any, dict[str, Any]]:
    """Return the function of `torch.nn.functional` behind `loss`, if known, and its settings."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None, {}
    nn, functional = torch.nn, torch.nn.functional
    forward = getattr(type(loss), "forward", None)
    if getattr(forward, "__module__", None) == nn.modules.loss.__name__:
        functions = {
            nn.CrossEntropyLoss.forward: functional.cross_entropy,
            nn.NLLLoss.forward: functional.nll_loss,
        }
        names = ("reduction", "weight", "ignore_index")
        settings = {name: getattr(loss, name) for name in names if hasattr(loss, name)}
        return functions.get(forward), settings
    if isinstance(loss, functools.partial):
        return (loss.func, loss.keywords) if loss.func in vars(functional).values() else (None, {})
    return loss, {}


def _is_mean_over_labels(function: Any, targets: Any) -> bool:
    if not is_tensor(targets) or targets.is_floating_point():
        return False
    functional = sys.modules["torch"].nn.functional
    return function is functional.cross_entropy or function is functional.nll_loss


def _counted_labels(labels: Any, settings: dict[str, Any]) -> float:
    """Return what torch divides their summed losses by."""
    kept = labels[labels != settings.get("ignore_index", DEFAULT_IGNORE_INDEX)]
    class_weights = settings.get("weight")
    return float(len(kept) if class_weights is None else class_weights[kept.long()].double().sum())
