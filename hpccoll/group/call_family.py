"""The base of the classes among which `ProcessGroup`'s methods are divided."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hpccoll.group.membership import Membership


class CallFamily:
    def _bind(self, membership: Membership) -> None:
        """Keep what the hot paths use one look-up away."""
        self.rank: int = membership.endpoint.comm.rank
        self._membership = membership
        self._enter = membership.endpoint.shortcuts.enter
        self._complete = membership.dispatcher.complete
        self._start = membership.dispatcher.start
        self._interrupt = membership.endpoint.interrupt
        self._submit = membership.dispatcher.submit
        self._recipes = membership.recipes
        self._repeats = membership.repeats
        self._table = membership.repeats.table
        self._messaging = membership.messaging
