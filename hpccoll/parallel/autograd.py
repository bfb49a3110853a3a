"""Puts an exchange into torch's autograd. Imported only by code that has a tensor in hand."""

from typing import Any

import torch

from hpccoll.parallel.exchanges import NO_EXCHANGE, Exchange


class _Exchanged(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Any, exchange: Exchange) -> Any:
        context.exchange = exchange
        return exchange.forward(x)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        # Being recorded in its turn, this gives derivatives of every order.
        return exchanged(gradient, context.exchange.transposed()), None


def exchanged(x: Any, exchange: Exchange) -> Any:
    """Return `exchange.forward(x)`, differentiably. If one rank runs backward, all must."""
    return x if exchange == NO_EXCHANGE else _Exchanged.apply(x, exchange)
