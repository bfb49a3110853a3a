"""Remembers calls on rows, so that making one again costs a look-up and the lean entry.

This is a hot path: at these speeds each Python call is a tenth of a short collective.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from hpccoll.engine.endpoint import Endpoint
from hpccoll.group.call import Launcher
from hpccoll.group.counts import split_evenly
from hpccoll.group.dispatch import Dispatcher
from hpccoll.group.lean_all_to_all import CountExchange
from hpccoll.group.memo import Memo
from hpccoll.group.recipes import Recipes
from hpccoll.group.rows import COUNT_DTYPE


class Known(NamedTuple):
    address: int
    shape: tuple[int, ...] | None  # of the result, if this rank gets one
    launcher: Launcher


class Repeats:
    """For blocking calls on NumPy arrays, with no counts given."""

    def __init__(self, endpoint: Endpoint, recipes: Recipes, dispatcher: Dispatcher) -> None:
        self._endpoint = endpoint
        self._recipes = recipes
        self._dispatcher = dispatcher
        self._launch = endpoint.shortcuts.launch
        self._known: Memo[Hashable, Known] = Memo()
        self._last_all_to_all: Memo[Hashable, tuple[CountExchange, int, bytes, Known]] = Memo()
        self._barrier: Launcher | None = None

    def barrier(self) -> None:
        if not (self._barrier and self._dispatcher.launch(self._barrier, None, None)):
            self._barrier = self._dispatcher.learn(self._recipes.barrier).launcher()

    def call(self, name: str, x: Any, out: Any, choice: Hashable = None) -> Any:
        """Make the call `name`. `choice` is its op, its root, or the counts that it receives."""
        key = (name, x.shape, x.dtype, choice)
        if known := self._known.get(key):
            address, shape, _ = known
            result = None if shape is None else np.empty(shape, x.dtype) if out is None else out
            try:
                status = self._launch(address, x, result)
                if not status or self._dispatcher.has_finished(status):
                    return result
            except BaseException as error:
                self._endpoint.interrupt(error)
                raise
        return self._learn(key, name, x, out, choice)

    def all_to_all(self, x: Any, out: Any) -> Any:
        """Other ranks may have different numbers of rows, so the counts are always exchanged."""
        key = (x.shape, x.dtype)
        last = self._last_all_to_all.get(key)
        if last is None:
            exchange = CountExchange(self._endpoint.host.size, self._recipes, self._dispatcher)
            exchange.sent[:] = split_evenly(len(x), self._endpoint.host.size)
            exchange.run()
        else:
            exchange, exchange_address, expected, (address, shape, _) = last
            try:
                status = self._launch(exchange_address, exchange.sent, exchange.received)
                if status and not self._dispatcher.has_finished(status):
                    self._last_all_to_all.pop(key)
                    exchange.run()
                elif exchange.received.tobytes() == expected:
                    result = np.empty(shape or (), x.dtype) if out is None else out
                    status = self._launch(address, x, result)
                    if not status or self._dispatcher.has_finished(status):
                        return result
            except BaseException as error:
                self._endpoint.interrupt(error)
                raise

        counts = exchange.received.tobytes()
        result = self.call("all_to_all", x, out, counts)
        known = self._known.get(("all_to_all", *key, counts))
        if known and exchange.launcher:
            self._last_all_to_all[key] = (exchange, exchange.launcher.address, counts, known)
        return result

    def _learn(self, key: Hashable, name: str, x: Any, out: Any, choice: Any) -> Any:
        keyword = {"reduce_scatter": "op", "gather": "root", "all_to_all": "recv_counts"}.get(name)
        choice = np.frombuffer(choice, COUNT_DTYPE) if name == "all_to_all" else choice
        chosen = {} if keyword is None else {keyword: choice}
        call = self._dispatcher.learn(getattr(self._recipes, name), x, out=out, **chosen)
        _, target = call.buffers
        row_elements = math.prod(x.shape[1:])
        if row_elements and (launcher := call.launcher()):
            shape = None if target is None else (target.size // row_elements, *x.shape[1:])
            self._known[key] = Known(launcher.address, shape, launcher)
        return call.result()
