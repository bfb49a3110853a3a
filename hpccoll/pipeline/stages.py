"""One interface to torch modules and to stages with a backward pass of their own."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hpccoll.arrays.libraries import is_tensor
from hpccoll.pipeline.values import Parcel, is_array, members, rebuild, transform

Loss = Callable[[Any, Any], Any]


class Score(NamedTuple):
    """A microbatch's loss, and what the last stage's backward pass starts from."""

    value: Any
    saved: Any
    gradient: Any


class PlainStage:
    def __init__(self, stage: Any) -> None:
        self._stage = stage
        self.has_backward = callable(getattr(stage, "backward", None))

    def forward(self, x: Parcel, is_training: bool) -> tuple[Parcel, Any]:
        result = self._stage.forward(x.value)
        if not _is_pair(result):
            name = type(self._stage).__name__
            raise TypeError(f"{name}.forward must return (y, saved), not {_kind(result)}")
        y, saved = result
        return Parcel(y), saved

    def score(self, x: Parcel, loss: Loss, target: Any, weight: float) -> Score:
        y, saved = self.forward(x, is_training=True)
        tracked, leaves = _track(y)  # in case the loss leaves its gradient to autograd
        result = _checked(loss(tracked, target))
        if _is_pair(result):
            return _given_score(result, saved, weight)
        (result * weight).backward()
        return Score(result.detach(), saved, _gradients(leaves))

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

    def forward(self, x: Parcel, is_training: bool) -> tuple[Parcel, Any]:
        if not is_training:
            return Parcel(self._call(x.value)), None
        tracked, leaves = (transform(_own_copy, x.value), None) if self._is_first else _track(x)
        y = self._call(tracked)
        constants = tuple(
            position
            for position, member in enumerate(members(y))
            if _is_differentiable(member) and not member.requires_grad
        )
        return Parcel(transform(_detached, y), constants), Graph(leaves, y)

    def score(self, x: Parcel, loss: Loss, target: Any, weight: float) -> Score:
        _, graph = self.forward(x, is_training=True)
        result = _checked(loss(graph.outputs, target))
        if _is_pair(result):
            return _given_score(result, graph, weight)
        gradient = sys.modules["torch"].full_like(result, weight)
        return Score(result.detach(), Graph(graph.leaves, result), gradient)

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


def _track(x: Parcel) -> tuple[Any, Any]:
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


def _given_score(result: tuple[Any, Any], saved: Any, weight: float) -> Score:
    def weighted(member: Any) -> Any:
        return None if member is None else _detached(member) * weight

    value, gradient = result
    return Score(_detached(value), saved, transform(weighted, gradient))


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
