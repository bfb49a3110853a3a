"""The class of a `Router` with a torch dtype. Imported only by code that has one in hand."""

import functools
from typing import Any

import torch

from hpccoll.experts.router import Router, RoutingDecision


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
