"""What ranks tell each other out of band."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from hpccoll.engine.roster import Identity
from hpccoll.engine.signature import CallRecord, encode

CREATING = "the creation of a group"
EXITING = "its exit"


class Wait(NamedTuple):
    """What a process is waiting in, in whichever of its groups."""

    label: str
    awaited: frozenset[Identity] = frozenset()
    culprits: frozenset[Identity] = frozenset()  # where those waits lead, as far as it has heard
    warn_after: float | None = None
    waited: float = 0.0
    is_exiting: bool = False  # so it will start no more calls


class Purpose(Enum):
    ANSWER = auto()
    QUESTION = auto()
    ROLL_CALL = auto()  # a question to all, by a rank that is about to warn or time out
    WARNED = auto()  # the sender has dealt with the warning, so nobody else need


class Report(NamedTuple):
    purpose: Purpose
    calls: Sequence[CallRecord]
    wait: Wait | None
    waits_here: bool  # in the group that the report travels in
    exception: str | None  # by which the sender left the group


class Notice(NamedTuple):
    """Tells every rank that the group has broken."""

    number: int
    kind: str
    message: str
    missing: Sequence[int]
    is_departure: bool
    closed_at: int | None


def last_number(calls: Sequence[CallRecord]) -> int:
    return calls[-1].number if calls else 0


def has_closed(calls: Sequence[CallRecord]) -> bool:
    return bool(calls) and calls[-1].signature == encode("close")


def before_close(calls: Sequence[CallRecord]) -> Sequence[CallRecord]:
    return calls[:-1] if has_closed(calls) else calls
