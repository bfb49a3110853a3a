"""Puts an exchange into torch's autograd. Imported only by code that has a tensor in hand."""

from collections.abc import Callable
from typing import Any

import torch


class Exchanged(torch.autograd.Function):  # type: ignore[misc]
    """`apply(x, forward, backward)` runs a linear map, and records its transpose."""

    @staticmethod
    def forward(
        context: Any, x: Any, forward: Callable[[Any], Any], backward: Callable[[Any], Any]
    ) -> Any:
        context.transposed = backward, forward
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None, None]:
        # Being recorded in its turn, this gives derivatives of every order.
        return Exchanged.apply(gradient, *context.transposed), None, None
