"""Files calls on rows for the lean entry. See `engine/compiled/repeat.py`."""

import ctypes
from collections.abc import Callable, Hashable
from typing import Any

from hpccoll.engine import entry_layout
from hpccoll.engine.entry_layout import SIZE_CLASSES, Repeat
from hpccoll.engine.shortcuts import MOST_SHORTCUTS, Shortcuts, decline
from hpccoll.group.call import Launcher
from hpccoll.group.lean_all_to_all import CountExchange


class RepeatTable:
    """It compiles nothing until the first call is filed."""

    def __init__(self, shortcuts: Shortcuts) -> None:
        self.repeat: Callable[..., int] = decline
        self._shortcuts = shortcuts
        self._heads = (ctypes.c_int64 * SIZE_CLASSES)()
        entry, heads = ctypes.addressof(shortcuts.entry), ctypes.addressof(self._heads)
        self._table = entry_layout.RepeatTable(entry, heads)
        self._records: dict[Hashable, Repeat] = {}
        self._kept: dict[int, object] = {}  # all that each record points to

    def add(
        self,
        collective: str,
        x: Any,
        op: object,
        launcher: Launcher,
        exchange: CountExchange | None,
    ) -> None:
        """`exchange` has just been run, if the call opens with one."""
        if self.repeat is decline:
            self.repeat = self._shortcuts.builtin("repeat", "repeat", self._table)
        record = self._record((id(collective), id(op), id(x.dtype), x.shape), x.size.bit_length())
        shape = (ctypes.c_int64 * x.ndim)(*x.shape)
        record.collective, record.op, record.dtype = id(collective), id(op), id(x.dtype)
        record.ndim, record.shape = x.ndim, ctypes.addressof(shape)
        record.prepared = launcher.address
        kept: list[object] = [collective, op, x.dtype, shape, launcher]
        if exchange is not None and exchange.launcher is not None:
            sent, expected = exchange.sent.copy(), exchange.received.copy()
            record.exchange, record.expected = exchange.launcher.address, expected.ctypes.data
            record.sent, record.received = id(sent), id(exchange.received)
            kept += [sent, expected, exchange.launcher, exchange.received]
        self._kept[ctypes.addressof(record)] = kept

    def _record(self, key: Hashable, size_class: int) -> Repeat:
        if key not in self._records:
            if len(self._records) == MOST_SHORTCUTS:
                ctypes.memset(self._heads, 0, ctypes.sizeof(self._heads))
                self._records.clear()
                self._kept.clear()
            self._records[key] = Repeat(next=self._heads[size_class])
            self._heads[size_class] = ctypes.addressof(self._records[key])
        return self._records[key]
