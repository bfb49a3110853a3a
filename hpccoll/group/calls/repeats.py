"""Remembers calls on rows, so that making one again costs a look-up and the lean entry.

At these speeds each Python call is a tenth of a collective, so most look-ups are compiled too.

These make the same calls as `Rows`, since other ranks may be taking that path.
"""

import ctypes
import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.group.calls.call import PersistentRequest
from hpccoll.group.calls.dispatch import DECLINED, Dispatcher
from hpccoll.group.calls.recipes import Recipes
from hpccoll.group.calls.rows import COUNT_DTYPE, check_counts, divide_rows, split_evenly
from hpccoll.native import entry_layout, signals
from hpccoll.native.entry_layout import IN_EXCHANGE, SIZE_CLASSES, Repeat
from hpccoll.planning.planner import Memo
from hpccoll.runtime.program_cache import MOST_CACHED_PROGRAMS, ProgramCache, decline


class CountExchange:
    """Tells each rank how many rows this one has for it."""

    def __init__(self, size: int, recipes: Recipes, dispatcher: Dispatcher) -> None:
        self.sent, self.received = np.zeros(size, COUNT_DTYPE), np.zeros(size, COUNT_DTYPE)
        self.persistent: PersistentRequest | None = None
        self._recipe = partial(recipes.rows.exchange_of_counts, "all_to_all (counts)", "all_to_all")
        self._dispatcher = dispatcher

    def run(self) -> None:
        arrays = self.sent, self.received
        if not (self.persistent and self._dispatcher.launch(self.persistent, *arrays)):
            self.persistent = self._dispatcher.learn(self._recipe, *arrays).persistent()


class LeanAllToAll:
    def __init__(self, endpoint: Endpoint, recipes: Recipes, dispatcher: Dispatcher) -> None:
        self._endpoint = endpoint
        self._rank = endpoint.host.rank
        self._size = endpoint.host.size
        self._recipe = recipes.all_to_all
        self._dispatcher = dispatcher
        self._exchange = CountExchange(self._size, recipes, dispatcher)
        self._persistent: Memo[Hashable, PersistentRequest] = Memo()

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
        persistent = self._persistent.get((x.dtype, row_shape))
        is_consistent = sent[self._rank] == received[self._rank]
        if persistent and is_consistent:
            try:
                result = np.empty((sum(received), *row_shape), x.dtype) if out is None else out
            except (MemoryError, ValueError):
                return self._learn(x, sent, received, out)
            persistent.deal(sent, received, math.prod(row_shape))
            if self._dispatcher.launch(persistent, x, result):
                return result, received
        return self._learn(x, sent, received, out)

    def _learn(self, x: Any, sent: Any, received: Any, out: Any) -> tuple[Any, list[int]]:
        counts = {"send_counts": sent, "recv_counts": received, "return_counts": True}
        call = self._dispatcher.learn(self._recipe, x, out=out, **counts)
        if persistent := call.persistent():
            self._persistent[x.dtype, x.shape[1:]] = persistent
        result: tuple[Any, list[int]] = call.result()
        return result


class RepeatTable:
    """It compiles nothing until the first call is filed."""

    def __init__(self, program_cache: ProgramCache) -> None:
        self.repeat: Callable[..., int] = decline
        self._program_cache = program_cache
        self._heads = (ctypes.c_int64 * SIZE_CLASSES)()
        entry, heads = ctypes.addressof(program_cache.entry), ctypes.addressof(self._heads)
        self._table = entry_layout.RepeatTable(entry, heads)
        self._records: dict[Hashable, Repeat] = {}
        self._kept: dict[int, object] = {}  # all that each record points to

    def add(
        self,
        collective: str,
        x: Any,
        op: object,
        persistent: PersistentRequest,
        exchange: CountExchange | None,
    ) -> None:
        """`exchange` has just been run, if the call opens with one."""
        if self.repeat is decline:
            self.repeat = self._program_cache.builtin(
                "runtime.compiled.entry", "repeat", self._table
            )
        record = self._record((id(collective), id(op), id(x.dtype), x.shape), x.size.bit_length())
        shape = (ctypes.c_int64 * x.ndim)(*x.shape)
        record.collective, record.op, record.dtype = id(collective), id(op), id(x.dtype)
        record.ndim, record.shape = x.ndim, ctypes.addressof(shape)
        record.prepared = persistent.address
        kept: list[object] = [collective, op, x.dtype, shape, persistent]
        if exchange is not None and exchange.persistent is not None:
            sent, expected = exchange.sent.copy(), exchange.received.copy()
            record.exchange, record.expected = exchange.persistent.address, expected.ctypes.data
            record.sent, record.received = id(sent), id(exchange.received)
            kept += [sent, expected, exchange.persistent, exchange.received]
        self._kept[ctypes.addressof(record)] = kept

    def _record(self, key: Hashable, size_class: int) -> Repeat:
        if key not in self._records:
            if len(self._records) == MOST_CACHED_PROGRAMS:
                ctypes.memset(self._heads, 0, ctypes.sizeof(self._heads))
                self._records.clear()
                self._kept.clear()
            self._records[key] = Repeat(next=self._heads[size_class])
            self._heads[size_class] = ctypes.addressof(self._records[key])
        return self._records[key]


class Known(NamedTuple):
    persistent: PersistentRequest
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
        self.table = RepeatTable(endpoint.program_cache)
        self._barrier: PersistentRequest | None = None

    def barrier(self) -> None:
        if not (self._barrier and self._dispatcher.launch(self._barrier, None, None)):
            self._barrier = self._dispatcher.learn(self._recipes.barrier).persistent()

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
            self.table.add(name, x, op, known.persistent, exchange)
            self._last_shapes[name, x.shape] = known.shape
        return result

    def call(self, name: str, x: Any, out: Any, choice: Hashable) -> Any:
        """Make the call `name`. `choice` is its op, its root, or the counts that it receives."""
        key = (name, x.shape, x.dtype, choice)
        if known := self._known.get(key):
            persistent, shape = known
            result = None if shape is None else np.empty(shape, x.dtype) if out is None else out
            if self._dispatcher.launch(persistent, x, result):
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
        if row_elements and (persistent := call.persistent()):
            shape = None if target is None else (target.size // row_elements, *x.shape[1:])
            self._known[key] = Known(persistent, shape)
        return call.result()
