"""A collective prepared once, on fixed buffers. Importing it does not start MPI."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpccoll.engine.work import Work
    from hpccoll.group.call import Call, Launcher
    from hpccoll.group.dispatch import Dispatcher


class Plan:
    """Each run reads and writes the arrays that the plan was made with. Every rank must run it."""

    def __init__(self, group: object, dispatcher: Dispatcher, call: Call) -> None:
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

    def _fresh_call(self) -> Call:
        self._call.look_again()
        return self._call
