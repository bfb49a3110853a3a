"""Routers as modules, and calls in autograd. Imported only by code that has a tensor in hand.

Every rank must make the same collectives in its backward pass, whatever its own tensors need. So
ranks agree on whether to record a call, a dummy leaf makes it recorded where nothing else requires
a gradient, and a link leads from `combine` to `dispatch` where no expert's outputs do.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hpccoll.experts.router import Router, RoutingDecision


class _Dispatched(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, batches: list[Any], backward: Callable[..., Any], dummy_leaf: Any, tokens: Any
    ) -> tuple[Any, ...]:
        context.run_backward = backward
        return (tokens.new_empty(0), *batches)

    @staticmethod
    def backward(context: Any, grad_link: Any, *grad_batches: Any) -> tuple[Any, ...]:
        _refuse_second_derivatives()
        return None, None, None, context.run_backward(grad_batches)


class _Combined(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any,
        results: list[Any],
        backward: Callable[..., Any],
        link: Any,
        weights: Any,
        *outputs: Any,
    ) -> Any:
        context.run_backward = backward
        context.dispatch_node = link.grad_fn
        # Under activation checkpointing, reading a saved tensor runs the forward pass again. The
        # link makes a rank that has no outputs join in.
        context.save_for_backward(link, *outputs)
        return results[0]

    @staticmethod
    def backward(context: Any, grad_y: Any) -> tuple[Any, ...]:
        _refuse_second_derivatives()
        link, *outputs = context.saved_tensors
        # With `inputs=`, autograd leaves out what this rank's inputs do not need.
        node = context.dispatch_node
        reaches_dispatch = node is not None and torch._C._will_engine_execute_node(node)
        grad_outputs, grad_weights = context.run_backward(grad_y, outputs, reaches_dispatch)
        if not isinstance(grad_weights, torch.Tensor):
            grad_weights = None
        return None, None, torch.zeros_like(link), grad_weights, *grad_outputs


def record_dispatch(
    tokens: Any, batches: list[Any], backward: Callable[..., Any]
) -> tuple[Any, list[Any]]:
    """Return the link and the batches. `backward(grad_batches)` gives the tokens' gradient."""
    with torch.enable_grad():
        link, *recorded = _Dispatched.apply(batches, backward, _dummy_leaf(tokens), tokens)
    return link, recorded


def record_combine(
    y: Any, outputs: Sequence[Any], weights: Any, link: Any, backward: Callable[..., Any]
) -> Any:
    """`backward(grad_y, outputs, reaches_dispatch)` gives the outputs' and weights' gradients."""
    with torch.enable_grad():
        link = _dummy_leaf(y) if link is None else link
        # In a list, y is no input to autograd, which would forbid changing it in place.
        return _Combined.apply([y], backward, link, weights, *outputs)


def _refuse_second_derivatives() -> None:
    """torch's `once_differentiable` would let some through, with terms missing."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "dispatch and combine have no second derivatives, so create_graph must be False"
        )


def _dummy_leaf(like: Any) -> Any:
    return like.new_empty(0).requires_grad_()


class TorchRouter(Router, torch.nn.Module):  # type: ignore[misc]
    """Its matrix is the parameter `weight`, since a module's `parameters` is a method."""

    _matrix_name = "weight"

    def forward(self, tokens: Any) -> RoutingDecision:
        return self.route(tokens)

    def extra_repr(self) -> str:
        input_dim, num_experts = self._shape
        return f"{input_dim=}, {num_experts=}, k={self._config.num_experts_per_token}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "parameters":
            raise AttributeError("the matrix of a Router with a torch dtype is called weight")
        super().__setattr__(name, value)


@functools.cache
def as_module(router_class: type) -> type:
    if issubclass(router_class, TorchRouter):
        return router_class
    if router_class is Router:
        return TorchRouter
    return type(router_class.__name__, (router_class, TorchRouter), {})
