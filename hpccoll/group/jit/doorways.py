"""The Python side of calls from compiled code: their memory, and the general path behind them."""

from __future__ import annotations

import ctypes
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from hpccoll.arrays.dtypes import OPS, REDUCIBLE
from hpccoll.arrays.scalars import as_python
from hpccoll.engine import machine_code, signals
from hpccoll.engine.doorway_layout import PREPARED, Doorway, Visit
from hpccoll.engine.layout import Status
from hpccoll.group import numbers
from hpccoll.group.order import Order

if TYPE_CHECKING:
    from hpccoll.group.call import Call, Launcher
    from hpccoll.group.membership import Membership
    from hpccoll.group.plan import Plan

NUMBER_TYPES = (bool, int, float, complex)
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
    *(numbers.RECORD_DTYPES[kind] for kind in NUMBER_TYPES),
)
FIRST_RECORD = len(NAMES) - len(NUMBER_TYPES)
# As a count of records, it is declined, and asks Python to convert the result. The visit's `target`
# is then the index of the caller's dtype.
TO_SETTLE = 2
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
        try:
            self._go_on()
        except BaseException as error:
            self._membership.endpoint.interrupt(error)
            raise

    @signals.deferred
    def _go_on(self) -> None:
        if self._doorway.status == Status.DECLINED:
            self._call(Visit.from_buffer_copy(self._doorway.visit))
        else:
            self._membership.endpoint.finish(self._doorway.status)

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
        op, algorithm = NAMES[visit.op], NAMES[visit.algorithm]
        root = visit.root if collective == "broadcast" else None
        if visit.dtype >= FIRST_RECORD:
            self._on_number(visit, (collective, op, root, algorithm))
            return
        target = _array_at(visit.target, visit.elements, dtype)
        target.flags.writeable = bool(visit.is_writable)
        x, out = target, None
        if visit.source != visit.target:
            x, out = _array_at(visit.source, visit.elements, dtype), target
        arguments = (collective, x, out, op, root, algorithm)
        dispatcher.submit(recipes.elementwise.prepare, *arguments, async_op=False)

    def _on_number(self, visit: Visit, call: tuple[Any, ...]) -> None:
        """Reduce the doorway's record. Or if that has been done, put the result in its scalar."""
        collective, op, root, algorithm = call
        number_calls = self._membership.recipes.numbers
        record = _array_at(visit.source, 1, NAMES[visit.dtype])
        if visit.elements != TO_SETTLE:
            x = NUMBER_TYPES[visit.dtype - FIRST_RECORD]()

            def prepare() -> Call:
                arguments = (collective, x, None, op, root, algorithm)
                return numbers.NumberCall(number_calls, *arguments).on_record(record)

            self._membership.dispatcher.submit(prepare, async_op=False)
            return
        scalar = _array_at(ctypes.addressof(self._doorway.scalar), 1, NAMES[visit.target])
        arguments = (collective, scalar.item(), None, op, root, algorithm)
        result = number_calls.settle(arguments, record, record.item()[-1])
        scalar[0] = numbers.converted(result, scalar.dtype)


class PlanDoor(_Door):
    def __init__(self, membership: Membership, plan: Plan) -> None:
        super().__init__(membership)
        self._plan = weakref.proxy(plan)  # or its group would close only at a garbage collection

    def _call(self, visit: Visit) -> None:
        result = self._plan.run()
        if (box := self._plan._box) is not None:
            box[()] = (
                numbers.converted(as_python(result), box.dtype)
                if numbers.is_number(result)
                else result
            )
        elif self._plan._launcher is not None and self._plan._is_on_ndarrays:
            self._doorway.x, self._doorway.out = map(id, self._plan._arrays)
            self._repeat_with(self._plan._launcher)


def _array_at(address: int, elements: int, dtype: np.dtype[Any]) -> Any:
    memory = (ctypes.c_byte * (elements * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype)
