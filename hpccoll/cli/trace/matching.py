"""Finds the ranks' parts in each call, and who waited for whom."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from hpccoll.cli.trace.model import RECEIVE, SEND, Call, Run


class Wait(NamedTuple):
    call: Call
    awaited: int
    nanoseconds: int


def match_collectives(run: Run) -> list[list[Call]]:
    parts = defaultdict(list)
    for call in run.calls():
        if not call.is_message:
            parts[call.group, call.number].append(call)
    return list(parts.values())


def waits_in_collective(parts: list[Call]) -> Iterator[Wait]:
    """Each rank waited for the last to arrive while it was still there."""
    arrivals = sorted(parts, key=lambda call: call.begin)
    begins = [call.begin for call in arrivals]
    for call in parts:
        if call.end is None:
            continue
        # Where all must arrive, an error in the clocks is not allowed to change who was last.
        arrived = len(arrivals) if call.synchronises else bisect_right(begins, call.end)
        last = arrivals[arrived - 1]
        if last.begin > call.begin:
            yield Wait(call, last.rank, min(last.begin, call.end) - call.begin)


def waits_in_receives(run: Run) -> Iterator[Wait]:
    sends = {
        (call.group, call.rank, call.details["peer"], call.details["tag"], call.number): call
        for call in run.calls()
        if call.name == SEND
    }
    for call in run.calls():
        if call.name == RECEIVE and call.end is not None:
            key = (call.group, call.details["peer"], call.rank, call.details["tag"], call.number)
            send = sends.get(key)
            if send is not None and send.begin > call.begin:
                yield Wait(call, send.rank, min(send.begin, call.end) - call.begin)
