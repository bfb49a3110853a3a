"""A collective prepared once, on fixed buffers. Importing it does not start MPI."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from hpccoll.arrays.scalars import SCALAR_TYPES

if TYPE_CHECKING:
    from hpccoll.engine.work import Work
    from hpccoll.group.call import Call, Launcher
    from hpccoll.group.dispatch import Dispatcher
    from hpccoll.group.process_group import ProcessGroup


class Plan:
    """Each run reads and writes the arrays that the plan was made with. Every rank must run it."""

    def __init__(self, group: ProcessGroup, dispatcher: Dispatcher, call: Call) -> None:
        self._group = group  # which would otherwise close when the program drops it
        self._dispatcher = dispatcher
        self._call = call
        self._launcher: Launcher | None = None
        self._arrays = [buffer and buffer.owner for buffer in call.buffers]

    def run(self) -> Any:
        """Make the call, and return its result."""
        if self._launcher and self._dispatcher.launch(self._launcher, *self._arrays):
            return self._call.result()
        result = self._dispatcher.submit(self._fresh_call, async_op=False)
        self._launcher = self._launcher or self._call.launcher()
        return result

    def start(self) -> Work:
        """Start the call, as `async_op=True` does."""
        work: Work = self._dispatcher.submit(self._fresh_call, async_op=True)
        return work

    @cached_property
    def _numba_type_(self) -> object:
        """Numba asks for it when the plan is passed to compiled code."""
        from hpccoll.group.jit import doorways, methods

        self._jit_door = doorways.PlanDoor(self._group._membership, self)
        self._jit_doorway = self._jit_door.address
        result = self._call.result()
        is_scalar = isinstance(result, SCALAR_TYPES)
        if is_scalar:  # its box, which a broadcast's root only reads
            x, out = self._arrays
            result = x if out is None else out
        self._jit_result = result if methods.can_return(result) else None
        return methods.type_of_plan(self._jit_result, is_scalar and self._jit_result is not None)

    def _fresh_call(self) -> Call:
        self._call.look_again()
        return self._call
