"""The Python side of calls from compiled code: their memory, and the general path behind them."""

from __future__ import annotations

import ctypes
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from hpccoll.arrays.dtypes import OPS, REDUCIBLE
from hpccoll.engine import machine_code
from hpccoll.engine.doorway_layout import PREPARED, Doorway, Visit
from hpccoll.engine.layout import Status
from hpccoll.group.order import Order

if TYPE_CHECKING:
    from hpccoll.group.call import Launcher
    from hpccoll.group.membership import Membership
    from hpccoll.group.plan import Plan

# Compiled code gives indices into this, and the lean entry matches the objects by identity.
NAMES: tuple[Any, ...] = (
    None,
    "all_reduce",
    "broadcast",
    "a call whose out has the wrong size",
    Order.REPRODUCIBLE,
    *OPS,
    "an unknown name",
    *(np.dtype(name) for name in REDUCIBLE.names if name != "bfloat16"),
)
WRONG_SIZE = NAMES.index("a call whose out has the wrong size")
UNKNOWN_OP = NAMES.index("an unknown name")
_IDENTITIES = (ctypes.c_int64 * len(NAMES))(*map(id, NAMES))


def index_of(name: object) -> int:
    """A dtype equals None and some strings, so the types must be the same too."""
    return next(i for i, each in enumerate(NAMES) if type(each) is type(name) and each == name)


class _Door:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._launcher: Launcher | None = None
        self._fallback = self._take_over
        self._doorway = Doorway(
            function=machine_code.address_of("doorway", "pass_through"),
            entry=ctypes.addressof(membership.endpoint.shortcuts.entry),
            rank=membership.endpoint.host.rank,
            size=membership.endpoint.host.size,
            names=ctypes.addressof(_IDENTITIES),
            fallback=id(self._fallback),
            x=id(None),
            out=id(None),
        )
        self.address = ctypes.addressof(self._doorway)

    def _take_over(self) -> None:
        endpoint = self._membership.endpoint
        try:
            if self._doorway.status == Status.DECLINED:
                self._call(Visit.from_buffer_copy(self._doorway.visit))
            else:
                endpoint.finish(self._doorway.status)
        except BaseException as error:
            endpoint.interrupt(error)
            raise

    def _call(self, visit: Visit) -> None:
        raise NotImplementedError

    def _repeat_with(self, launcher: Launcher | None) -> None:
        if launcher is not None and self._membership.endpoint.shortcuts.is_available:
            self._launcher = launcher
            self._doorway.prepared = launcher.address


class GroupDoor(_Door):
    def _call(self, visit: Visit) -> None:
        dispatcher, recipes = self._membership.dispatcher, self._membership.recipes
        if visit.collective == PREPARED:
            self._repeat_with(dispatcher.learn(recipes.barrier).launcher())
            return
        if visit.collective == WRONG_SIZE:
            with self._membership.endpoint.refusing_on_error():
                raise ValueError("out must have as many elements as x")
        collective, dtype = NAMES[visit.collective], NAMES[visit.dtype]
        target = _array_at(visit.target, visit.elements, dtype)
        target.flags.writeable = bool(visit.is_writable)
        x, out = target, None
        if visit.source != visit.target:
            x, out = _array_at(visit.source, visit.elements, dtype), target
        root = visit.root if collective == "broadcast" else None
        arguments = (collective, x, out, NAMES[visit.op], root, NAMES[visit.algorithm])
        dispatcher.submit(recipes.elementwise.prepare, *arguments, async_op=False)


class PlanDoor(_Door):
    def __init__(self, membership: Membership, plan: Plan) -> None:
        super().__init__(membership)
        self._plan = weakref.proxy(plan)  # or its group would close only at a garbage collection

    def _call(self, visit: Visit) -> None:
        self._plan.run()
        if self._plan._launcher is not None:
            self._doorway.x, self._doorway.out = map(id, self._plan._arrays)
            self._repeat_with(self._plan._launcher)


def _array_at(address: int, elements: int, dtype: np.dtype[Any]) -> Any:
    memory = (ctypes.c_byte * (elements * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype)
