"""`ProcessGroup`'s point-to-point calls."""

from __future__ import annotations

from typing import Any

from hpccoll.group.call_family import CallFamily


class MessageCalls(CallFamily):
    def send(self, x: Any, dest: int | None, *, tag: int = 0, async_op: bool = False) -> Any:
        """Send `x` to `dest`, or do nothing if that is None. It may block until received."""
        messaging = self._messaging
        if async_op:
            return messaging.start(x, dest, None, None, tag, "out")
        try:
            if status := messaging.exchange(x, dest, None, None, tag, 0):
                return messaging.complete(status, x, dest, None, None, tag, "out")
        except BaseException as error:
            self._interrupt(error)
            raise
        return None

    def recv(self, x: Any, source: int | None, *, tag: int = 0, async_op: bool = False) -> Any:
        """Receive into `x` and return it. With None, return a new array like the sender's."""
        messaging = self._messaging
        if async_op:
            return messaging.start(None, None, x, source, tag, "x")
        try:
            if status := messaging.exchange(None, None, x, source, tag, 0):
                return messaging.complete(status, None, None, x, source, tag, "x")
        except BaseException as error:
            self._interrupt(error)
            raise
        return x

    def sendrecv(
        self,
        x: Any,
        dest: int | None,
        out: Any,
        source: int | None,
        *,
        tag: int = 0,
        async_op: bool = False,
    ) -> Any:
        """Send `x` and receive into `out` at once, so that neither waits for the other."""
        messaging = self._messaging
        if async_op:
            return messaging.start(x, dest, out, source, tag, "out")
        try:
            if status := messaging.exchange(x, dest, out, source, tag, 0):
                return messaging.complete(status, x, dest, out, source, tag, "out")
        except BaseException as error:
            self._interrupt(error)
            raise
        return out
