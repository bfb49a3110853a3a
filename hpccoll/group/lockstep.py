"""Keeps ranks in step in calls that are built on a group's own. Neither function sends anything."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from hpccoll.group.process_group import ProcessGroup


def refusing_on_error(group: ProcessGroup) -> AbstractContextManager[None]:
    """Surround a call's checks, and no collective. A refused call takes a number on `group`."""
    return group._state.endpoint.refusing_on_error()


def sign(group: ProcessGroup, *purpose: int) -> None:
    """Make the group's next collective a mismatch unless all ranks give the same `purpose`."""
    group._state.endpoint.sign(purpose)
