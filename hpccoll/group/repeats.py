"""Remembers calls on rows, so that making one again costs a look-up and the lean entry."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from hpccoll.engine.endpoint import Endpoint
from hpccoll.group.call import Call, Launcher
from hpccoll.group.counts import split_evenly
from hpccoll.group.dispatch import Dispatcher
from hpccoll.group.recipes import Recipes
from hpccoll.group.rows import COUNT_DTYPE

MOST_REMEMBERED = 256


class Known(NamedTuple):
    launcher: Launcher
    shape: tuple[int, ...]  # of the result


class Exchange(NamedTuple):
    launcher: Launcher
    sent: Any
    received: Any


class Repeats:
    """For blocking calls on NumPy arrays, with no counts given."""

    def __init__(self, endpoint: Endpoint, recipes: Recipes, dispatcher: Dispatcher) -> None:
        self._endpoint = endpoint
        self._recipes = recipes
        self._launch = dispatcher.launch
        self._known: dict[Hashable, Known] = {}
        self._exchanges: dict[int, Exchange] = {}
        self._barrier: Launcher | None = None

    def barrier(self) -> None:
        if not (self._barrier and self._launch(self._barrier, None, None)):
            self._barrier = self._run(self._recipes.barrier).launcher()

    def all_gather(self, x: Any, out: Any) -> Any:
        key = ("all_gather", x.shape, x.dtype)
        if (result := self._repeat(key, x, out)) is not None:
            return result
        return self._learn(key, self._recipes.all_gather, x, out=out)

    def reduce_scatter(self, x: Any, op: str, out: Any) -> Any:
        key = ("reduce_scatter", x.shape, x.dtype, op)
        if (result := self._repeat(key, x, out)) is not None:
            return result
        return self._learn(key, self._recipes.reduce_scatter, x, op, out=out)

    def all_to_all(self, x: Any, out: Any) -> Any:
        """Other ranks may have different numbers of rows, so the counts are always exchanged."""
        exchange = self._exchanges.get(len(x))
        if not (exchange and self._launch(*exchange)):
            exchange = self._exchange_counts(len(x))
        key = ("all_to_all", x.shape, x.dtype, exchange.received.tobytes())
        if (result := self._repeat(key, x, out)) is not None:
            return result
        return self._learn(key, self._recipes.all_to_all, x, recv_counts=exchange.received, out=out)

    def _repeat(self, key: Hashable, x: Any, out: Any) -> Any:
        known = self._known.get(key)
        if known is None:
            return None
        result = np.empty(known.shape, x.dtype) if out is None else out
        return result if self._launch(known.launcher, x, result) else None

    def _learn(self, key: Hashable, recipe: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        call = self._run(recipe, x, *args, **kwargs)
        _, target = call.buffers
        row_elements = math.prod(x.shape[1:])
        if (launcher := call.launcher()) and target and row_elements:
            shape = (target.size // row_elements, *x.shape[1:])
            _bounded(self._known)[key] = Known(launcher, shape)
        return call.result()

    def _exchange_counts(self, rows: int) -> Exchange:
        sent = np.array(split_evenly(rows, self._endpoint.host.size), COUNT_DTYPE)
        received = np.empty_like(sent)
        recipe = self._recipes.rows.exchange_of_counts
        launcher = self._run(recipe, "all_to_all (counts)", "all_to_all", sent, received).launcher()
        assert launcher is not None
        exchange = _bounded(self._exchanges)[rows] = Exchange(launcher, sent, received)
        return exchange

    def _run(self, recipe: Any, *args: Any, **kwargs: Any) -> Call:
        with self._endpoint.refusing_on_error():
            call: Call = recipe(*args, **kwargs)
            job = call.job()
        self._endpoint.run(job)
        return call


def _bounded(cache: dict[Any, Any]) -> dict[Any, Any]:
    if len(cache) >= MOST_REMEMBERED:
        cache.clear()
    return cache
