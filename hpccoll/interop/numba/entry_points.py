"""The Python side of calls from compiled code: their memory, and the general path behind them."""

from __future__ import annotations

import ctypes
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from hpccoll.arrays.adapt import as_python
from hpccoll.arrays.buffer import NOTHING
from hpccoll.arrays.dtypes import OPS, REDUCIBLE
from hpccoll.group.calls import numbers
from hpccoll.interop.numba.layout import PREPARED, EntryPoint, JitCall
from hpccoll.native import machine_code, signals
from hpccoll.native.layout import Status
from hpccoll.native.post_layout import DECLINED
from hpccoll.runtime.post import Arguments
from hpccoll.schedules.registry import Order

if TYPE_CHECKING:
    from hpccoll.group.calls.call import Call
    from hpccoll.group.plan import Plan
    from hpccoll.group.state import GroupState

NUMBER_TYPES = (bool, int, float, complex)
# Compiled code gives indices into this, and the compiled entry matches the objects by identity.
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
# As a count of records, it is declined, and asks Python to convert the result. The call's `target`
# is then the index of the caller's dtype.
TO_SETTLE = 2
WRONG_SIZE = NAMES.index("a call whose out has the wrong size")
UNKNOWN_OP = NAMES.index("an unknown name")
_IDENTITIES = (ctypes.c_int64 * len(NAMES))(*map(id, NAMES))


def index_of(name: object) -> int:
    """A dtype equals None and some strings, so the types must be the same too."""
    return next(i for i, each in enumerate(NAMES) if type(each) is type(name) and each == name)


class _Binding:
    def __init__(self, group_state: GroupState, posted: tuple[Any, ...] | None) -> None:
        self._state = group_state
        self._posted = posted
        self._fallback = self._take_over
        self._entry_point = EntryPoint(
            function=machine_code.address_of("interop.numba.compiled", "pass_through"),
            entry=ctypes.addressof(group_state.endpoint.program_cache.entry),
            rank=group_state.endpoint.host.rank,
            size=group_state.endpoint.host.size,
            names=ctypes.addressof(_IDENTITIES),
            fallback=id(self._fallback),
            post=id(group_state.dispatcher.attempt),
            posted=id(posted) if posted else 0,
            declined=id(DECLINED),
        )
        self.address = ctypes.addressof(self._entry_point)

    def _take_over(self) -> None:
        try:
            self._go_on()
        except BaseException as error:
            self._state.endpoint.interrupt(error)
            raise

    @signals.deferred
    def _go_on(self) -> None:
        if self._entry_point.status == Status.DECLINED:
            self._call(JitCall.from_buffer_copy(self._entry_point.jit_call))
        else:
            self._state.endpoint.finish(self._entry_point.status)

    def _call(self, jit_call: JitCall) -> None:
        raise NotImplementedError


class GroupBinding(_Binding):
    def __init__(self, group_state: GroupState) -> None:
        super().__init__(group_state, Arguments("barrier", NOTHING).for_post())

    def _call(self, jit_call: JitCall) -> None:
        dispatcher, recipes = self._state.dispatcher, self._state.recipes
        if jit_call.collective == PREPARED:
            dispatcher.submit(recipes.barrier, async_op=False)
            return
        if jit_call.collective == WRONG_SIZE:
            with self._state.endpoint.refusing_on_error():
                raise ValueError("out must have as many elements as x")
        collective, dtype = NAMES[jit_call.collective], NAMES[jit_call.dtype]
        op, algorithm = NAMES[jit_call.op], NAMES[jit_call.algorithm]
        root = jit_call.root if collective == "broadcast" else None
        if jit_call.dtype >= FIRST_RECORD:
            self._on_number(jit_call, (collective, op, root, algorithm))
            return
        target = _array_at(jit_call.target, jit_call.elements, dtype)
        target.flags.writeable = bool(jit_call.is_writable)
        x, out = target, None
        if jit_call.source != jit_call.target:
            x, out = _array_at(jit_call.source, jit_call.elements, dtype), target
        dispatcher.post(collective, x, out, op, root, algorithm, False)

    def _on_number(self, jit_call: JitCall, call: tuple[Any, ...]) -> None:
        """Reduce the entry point's record. Or if that is done, put the result in its scalar."""
        collective, op, root, algorithm = call
        number_calls = self._state.recipes.numbers
        record = _array_at(jit_call.source, 1, NAMES[jit_call.dtype])
        if jit_call.elements != TO_SETTLE:
            x = NUMBER_TYPES[jit_call.dtype - FIRST_RECORD]()

            def prepare() -> Call:
                arguments = (collective, x, None, op, root, algorithm)
                return numbers.NumberCall(number_calls, *arguments).on_record(record)

            self._state.dispatcher.submit(prepare, async_op=False)
            return
        scalar = _array_at(ctypes.addressof(self._entry_point.scalar), 1, NAMES[jit_call.target])
        arguments = (collective, scalar.item(), None, op, root, algorithm)
        result = number_calls.settle(arguments, record, record.item()[-1])
        scalar[0] = numbers.converted(result, scalar.dtype)


class PlanBinding(_Binding):
    def __init__(self, group_state: GroupState, plan: Plan) -> None:
        super().__init__(group_state, plan._posted if plan._is_checked_by_post else None)
        self._plan = weakref.proxy(plan)  # or its group would close only at a garbage collection

    def _call(self, jit_call: JitCall) -> None:
        result = self._plan.run()
        if (box := self._plan._box) is not None:
            box[()] = (
                numbers.converted(as_python(result), box.dtype)
                if numbers.is_number(result)
                else result
            )


def _array_at(address: int, elements: int, dtype: np.dtype[Any]) -> Any:
    memory = (ctypes.c_byte * (elements * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype)
