"""The exceptions of hpccoll. A bad argument is a plain TypeError or ValueError."""

from collections.abc import Iterable


class HpccollError(Exception):
    """The base of every exception that hpccoll defines."""

    _is_from_peer = False  # another rank raised it first
    _is_departure = False  # a rank has left the group or the call, and may have meant to
    _closed_at: int | None = None  # the number of that rank's close(), where others made a call


class ConfigError(HpccollError, ValueError):
    """A configuration is invalid, does not fit the group, or differs between ranks."""


class LaunchError(HpccollError):
    """The job was started in a way that cannot work."""


class MismatchError(HpccollError):
    """Ranks disagree about a call."""

    _peer_to_ask: int | None = None  # who can say more of its call than its fingerprint does


class CollectiveTimeout(HpccollError, TimeoutError):  # noqa: N818
    """A rank waited without progress for longer than the configured timeout."""

    def __init__(self, message: str, missing_ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing_ranks = sorted(missing_ranks)


class GroupBrokenError(HpccollError):
    """The group was used after a mismatch, a timeout or an interrupt."""
