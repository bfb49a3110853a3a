"""One interface to torch modules, to stages with a backward pass of their own, and to losses."""

import inspect
import numbers
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hpccoll.arrays.libraries import is_tensor
from hpccoll.pipeline.losses import Term
from hpccoll.pipeline.values import Path, Payload, is_array, members, replaced, transform


class LossResult(NamedTuple):
    """A microbatch's loss, and what the last stage's backward pass starts from."""

    value: Any
    saved: Any
    gradient: Any


class PlainStage:
    def __init__(self, stage: Any) -> None:
        self._stage = stage
        self.has_backward = callable(getattr(stage, "backward", None))

    def parameters(self) -> list[Any]:
        return []  # it keeps them to itself

    def forward(self, x: Payload, is_training: bool) -> tuple[Payload, Any]:
        result = self._stage.forward(x.value)
        if not _is_pair(result):
            name = type(self._stage).__name__
            raise TypeError(f"{name}.forward must return (y, saved), not {_kind(result)}")
        y, saved = result
        return Payload(y), saved

    def forward_with_loss(self, x: Payload, term: Term) -> LossResult:
        y, saved = self.forward(x, is_training=True)
        tracked, leaves = _track(y)  # in case the loss leaves its gradient to autograd
        result = _checked(term.loss(tracked, term.target))
        if _is_pair(result):
            return _with_given_gradient(result, saved, term.weight)
        (result * term.weight).backward()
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
        self._signature = _signature_of(_unwrapped(module).forward)
        self._takes_one = _accepts(self._signature.bind, None)
        self._takes_several = _accepts(self._signature.bind_partial, None, None)

    def parameters(self) -> list[Any]:
        return list(self._module.parameters())

    def forward(self, x: Payload, is_training: bool) -> tuple[Payload, Any]:
        if not is_training:
            return Payload(self._call(x.value)), None
        tracked, leaves = (transform(_own_copy, x.value), None) if self._is_first else _track(x)
        y = self._call(tracked)
        constants = tuple(
            path
            for path, member in members(y).items()
            if _is_differentiable(member) and not member.requires_grad
        )
        return Payload(transform(_detached, y), constants), Graph(leaves, y)

    def forward_with_loss(self, x: Payload, term: Term) -> LossResult:
        _, graph = self.forward(x, is_training=True)
        result = _checked(term.loss(graph.outputs, term.target))
        if _is_pair(result):
            return _with_given_gradient(result, graph, term.weight)
        gradient = sys.modules["torch"].full_like(result, term.weight)
        return LossResult(result.detach(), Graph(graph.leaves, result), gradient)

    def backward(self, saved: Graph, gradient: Any) -> Any:
        if gradient is None:
            return None
        gradients = members(gradient)
        pairs = [
            (output, _gradient_at(path, gradients))
            for path, output in members(saved.outputs).items()
            if is_tensor(output) and output.requires_grad
        ]
        _run_backward(pairs)
        return _gradients(saved.leaves)

    def _call(self, x: Any) -> Any:
        is_spread = isinstance(x, tuple) or (isinstance(x, list) and not self._takes_one)
        if is_spread and self._takes_several:
            return self._module(*x)
        if isinstance(x, Mapping) and self._are_keywords(x):
            return self._module(**x)
        return self._module(x)

    def _are_keywords(self, x: Mapping[Any, Any]) -> bool:
        names = list(self._signature.parameters)
        if len(names) < 2 or not any(name in x for name in names):
            return False
        return _accepts(lambda: self._signature.bind(**x))


Stage = PlainStage | ModuleStage


def evaluate(y: Any, term: Term) -> Any:
    """Return a microbatch's loss alone."""
    result = _checked(term.loss(y, term.target))
    return result[0] if _is_pair(result) else result


class CutFromGraph:
    """Gives tensors computed outside the pipeline one backward pass, for all microbatches."""

    def __init__(self, batch: Any) -> None:
        self._cut = {
            path: member
            for path, member in members(batch).items()
            if is_tensor(member) and member.grad_fn is not None
        }
        self._leaves = {path: each.detach().requires_grad_() for path, each in self._cut.items()}
        self.value = replaced(batch, self._leaves)

    def backward(self) -> None:
        _run_backward([(self._cut[path], leaf.grad) for path, leaf in self._leaves.items()])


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


def _unwrapped(module: Any) -> Any:
    """torch's wrappers, as of `compile` and DDP, take any arguments and pass them on."""
    children = list(module.children())
    if type(module).__module__.startswith("torch.") and len(children) == 1:
        kinds = [each.kind for each in _signature_of(module.forward).parameters.values()]
        if kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]:
            return _unwrapped(children[0])
    return module


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # compiled code may have none
        return inspect.signature(lambda x: x)


def _accepts(bind: Callable[..., Any], *arguments: Any) -> bool:
    try:
        bind(*arguments)
    except TypeError:
        return False
    return True


def _track(x: Payload) -> tuple[Any, Any]:
    """Start a graph at `x`. Return what to compute with, and the leaves that get the gradients."""
    found = members(x.value)
    leaves = {
        path: member.detach().requires_grad_()
        for path, member in found.items()
        if _is_differentiable(member) and path not in x.constants
    }
    # torch forbids in-place layers on a leaf.
    tracked = replaced(x.value, {path: leaf.clone() for path, leaf in leaves.items()})
    return tracked, replaced(x.value, dict.fromkeys(found) | leaves)


def _gradients(leaves: Any) -> Any:
    return transform(lambda leaf: _detached(leaf.grad), leaves)


def _gradient_at(path: Path, gradients: dict[Path, Any]) -> Any:
    """None may stand for the gradients of a whole nest."""
    if path in gradients:
        return gradients[path]
    around = [gradients[path[:depth]] for depth in range(len(path)) if path[:depth] in gradients]
    if not around or is_array(around[0]):
        raise ValueError(
            "a gradient must have the structure of its activation, with None for members that get "
            f"none, but there is nothing for y{''.join(f'[{key!r}]' for key in path)}"
        )
    return None


def _run_backward(pairs: list[tuple[Any, Any]]) -> None:
    wanted = [(output, gradient) for output, gradient in pairs if gradient is not None]
    if wanted:
        sys.modules["torch"].autograd.backward(*zip(*wanted, strict=True))


def _with_given_gradient(result: tuple[Any, Any], saved: Any, weight: float) -> LossResult:
    value, gradient = result
    weighted = {
        path: _detached(member) * weight
        for path, member in members(gradient).items()
        if is_array(member) or isinstance(member, numbers.Number)
    }
    return LossResult(_detached(value), saved, replaced(gradient, weighted))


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
