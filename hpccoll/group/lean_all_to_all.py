"""The blocking all-to-all of NumPy arrays with counts, which are new in every call when routing.

It makes the same calls as `Rows`, since other ranks may be taking that path.
"""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from hpccoll.engine import signals
from hpccoll.engine.endpoint import Endpoint
from hpccoll.group.call import Launcher
from hpccoll.group.counts import check_counts, divide_rows
from hpccoll.group.dispatch import Dispatcher
from hpccoll.group.memo import Memo
from hpccoll.group.recipes import Recipes
from hpccoll.group.rows import COUNT_DTYPE


class CountExchange:
    """Tells each rank how many rows this one has for it."""

    def __init__(self, size: int, recipes: Recipes, dispatcher: Dispatcher) -> None:
        self.sent, self.received = np.zeros(size, COUNT_DTYPE), np.zeros(size, COUNT_DTYPE)
        self.launcher: Launcher | None = None
        self._recipe = partial(recipes.rows.exchange_of_counts, "all_to_all (counts)", "all_to_all")
        self._dispatcher = dispatcher

    def run(self) -> None:
        arrays = self.sent, self.received
        if not (self.launcher and self._dispatcher.launch(self.launcher, *arrays)):
            self.launcher = self._dispatcher.learn(self._recipe, *arrays).launcher()


class LeanAllToAll:
    def __init__(self, endpoint: Endpoint, recipes: Recipes, dispatcher: Dispatcher) -> None:
        self._endpoint = endpoint
        self._rank = endpoint.host.rank
        self._size = endpoint.host.size
        self._recipe = recipes.all_to_all
        self._dispatcher = dispatcher
        self._exchange = CountExchange(self._size, recipes, dispatcher)
        self._launchers: Memo[Hashable, Launcher] = Memo()

    @signals.deferred
    def run(self, x: Any, send_counts: Any, recv_counts: Any, out: Any) -> tuple[Any, list[int]]:
        """Return the result, and the counts received."""
        self._endpoint.check_usable()  # or the counts of a call under way could be overwritten
        try:
            sent = divide_rows("send_counts", send_counts, len(x), self._size)
            if recv_counts is not None:
                received = check_counts("recv_counts", recv_counts, self._size)
        except (TypeError, ValueError):
            return self._learn(x, send_counts, recv_counts, out)  # which refuses the call
        if recv_counts is None:
            self._exchange.sent[:] = sent
            self._exchange.run()
            received = self._exchange.received.tolist()

        row_shape = x.shape[1:]
        launcher = self._launchers.get((x.dtype, row_shape))
        is_consistent = sent[self._rank] == received[self._rank]
        if launcher and is_consistent:
            try:
                result = np.empty((sum(received), *row_shape), x.dtype) if out is None else out
            except (MemoryError, ValueError):
                return self._learn(x, sent, received, out)
            launcher.deal(sent, received, math.prod(row_shape))
            if self._dispatcher.launch(launcher, x, result):
                return result, received
        return self._learn(x, sent, received, out)

    def _learn(self, x: Any, sent: Any, received: Any, out: Any) -> tuple[Any, list[int]]:
        counts = {"send_counts": sent, "recv_counts": received, "return_counts": True}
        call = self._dispatcher.learn(self._recipe, x, out=out, **counts)
        if launcher := call.launcher():
            self._launchers[x.dtype, x.shape[1:]] = launcher
        result: tuple[Any, list[int]] = call.result()
        return result
