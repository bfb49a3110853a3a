"""Remembers calls on rows, so that making one again costs a look-up and the lean entry.

At these speeds each Python call is a tenth of a collective, so most look-ups are compiled too.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from hpccoll.engine import signals
from hpccoll.engine.endpoint import Endpoint
from hpccoll.engine.entry_layout import IN_EXCHANGE
from hpccoll.group.call import Launcher
from hpccoll.group.counts import split_evenly
from hpccoll.group.dispatch import DECLINED, Dispatcher
from hpccoll.group.lean_all_to_all import CountExchange
from hpccoll.group.memo import Memo
from hpccoll.group.recipes import Recipes
from hpccoll.group.repeat_table import RepeatTable
from hpccoll.group.rows import COUNT_DTYPE


class Known(NamedTuple):
    launcher: Launcher
    shape: tuple[int, ...] | None  # of the result, if this rank gets one


class Repeats:
    """For blocking calls on NumPy arrays, with no counts given."""

    def __init__(self, endpoint: Endpoint, recipes: Recipes, dispatcher: Dispatcher) -> None:
        self._endpoint = endpoint
        self._recipes = recipes
        self._dispatcher = dispatcher
        self._known: Memo[Hashable, Known] = Memo()
        self._last_shapes: Memo[Hashable, tuple[int, ...] | None] = Memo()  # of results
        self._exchange = CountExchange(endpoint.host.size, recipes, dispatcher)
        self.table = RepeatTable(endpoint.shortcuts)
        self._barrier: Launcher | None = None

    def barrier(self) -> None:
        if not (self._barrier and self._dispatcher.launch(self._barrier, None, None)):
            self._barrier = self._dispatcher.learn(self._recipes.barrier).launcher()

    def complete(self, status: int, name: str, x: Any, out: Any, op: Hashable) -> Any:
        """Take over from the table's builtin."""
        result = out
        if out is None and (shape := self._last_shapes.get((name, x.shape))):
            result = np.empty(shape, x.dtype)
            status = self.table.repeat(name, x, result, op)
        if status:
            return self._go_on(status, name, x, out, op, result)
        return result

    @signals.deferred
    def _go_on(self, status: int, name: str, x: Any, out: Any, op: Hashable, result: Any) -> Any:
        if status == DECLINED:
            self._endpoint.check_usable()  # or the counts of a call under way could be overwritten
        elif status % IN_EXCHANGE:
            self._endpoint.finish(status % IN_EXCHANGE)
        if status != DECLINED and status < IN_EXCHANGE:
            return result

        choice, exchange = op, None
        if name == "all_to_all":  # other ranks may have different numbers of rows
            exchange = self._exchange
            exchange.sent[:] = split_evenly(len(x), len(exchange.sent))
            if status == DECLINED:
                exchange.run()
            choice = exchange.received.tobytes()
        result = self.call(name, x, out, choice)
        if known := self._known.get((name, x.shape, x.dtype, choice)):
            self.table.add(name, x, op, known.launcher, exchange)
            self._last_shapes[name, x.shape] = known.shape
        return result

    def call(self, name: str, x: Any, out: Any, choice: Hashable) -> Any:
        """Make the call `name`. `choice` is its op, its root, or the counts that it receives."""
        key = (name, x.shape, x.dtype, choice)
        if known := self._known.get(key):
            launcher, shape = known
            result = None if shape is None else np.empty(shape, x.dtype) if out is None else out
            if self._dispatcher.launch(launcher, x, result):
                return result
        return self._learn(key, name, x, out, choice)

    @signals.deferred
    def _learn(self, key: Hashable, name: str, x: Any, out: Any, choice: Any) -> Any:
        keyword = {"reduce_scatter": "op", "gather": "root", "all_to_all": "recv_counts"}.get(name)
        choice = np.frombuffer(choice, COUNT_DTYPE) if name == "all_to_all" else choice
        chosen = {} if keyword is None else {keyword: choice}
        call = self._dispatcher.learn(getattr(self._recipes, name), x, out=out, **chosen)
        _, target = call.buffers
        row_elements = math.prod(x.shape[1:])
        if row_elements and (launcher := call.launcher()):
            shape = None if target is None else (target.size // row_elements, *x.shape[1:])
            self._known[key] = Known(launcher, shape)
        return call.result()
