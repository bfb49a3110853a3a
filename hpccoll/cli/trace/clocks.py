"""Puts all nodes on one clock, from the ends of the calls that synchronise them."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hpccoll.cli.trace.model import Call, Run

MOST_DRIFT = 1e-4  # how fast two quartz clocks may part


class Sample(NamedTuple):
    """The end of one call by two clocks, and by how much the two ends may really differ."""

    time: int
    reference: int
    uncertainty: int


def align(run: Run, collectives: Iterable[list[Call]]) -> list[str]:
    """Make times count from the run's first call. Return the hosts placed by time of day alone."""
    clock_of = {process.rank: process.clock for process in run.processes}
    epochs = {process.clock: process.epoch for process in run.processes}
    calls: dict[str, list[Call]] = defaultdict(list)
    for process in run.processes:
        calls[process.clock] += process.calls
    meetings = _meetings_by_clock(collectives, clock_of) if len(epochs) > 1 else {}

    placed: set[str] = set()
    guessed = []
    for process in run.processes:
        if process.clock not in placed:
            guessed.append(process.host)
            _shift(calls[process.clock], epochs[process.clock] - run.started)
            _spread_from(process.clock, placed, calls, meetings)
    _shift(run.calls(), -min((call.begin for call in run.calls()), default=0))
    return guessed[1:]  # the first is the reference


Meeting = dict[str, Call]  # the quickest part in one call, on each clock


def _meetings_by_clock(
    collectives: Iterable[list[Call]], clock_of: dict[int, str]
) -> dict[str, list[Meeting]]:
    meetings = defaultdict(list)
    for parts in collectives:
        if all(call.synchronises and call.end is not None for call in parts):
            slowest_first = sorted(parts, key=_duration, reverse=True)
            meeting = {clock_of[call.rank]: call for call in slowest_first}
            for clock in meeting:
                meetings[clock].append(meeting)
    return meetings


def _spread_from(
    first: str, placed: set[str], calls: dict[str, list[Call]], meetings: dict[str, list[Meeting]]
) -> None:
    """Place the clocks that met `first`, then those that met them, and so on."""
    placed.add(first)
    references = deque([first])
    while references and len(placed) < len(calls):
        reference = references.popleft()
        samples = defaultdict(list)
        for meeting in meetings.get(reference, ()):
            known = meeting[reference]
            for clock in meeting.keys() - placed:
                call = meeting[clock]
                uncertainty = max(_duration(call), _duration(known))
                samples[clock].append(Sample(call.last_seen, known.last_seen, uncertainty))
        for clock in sorted(samples):
            _correct(calls[clock], samples[clock])
            placed.add(clock)
            references.append(clock)


def _correct(calls: list[Call], samples: list[Sample]) -> None:
    times, references, uncertainties = np.array(sorted(samples), np.int64).T
    # A sample is of use unless another, even after drifting this far, is more certain.
    drift = ((times - times[0]) * MOST_DRIFT).astype(np.int64)
    best_before = np.minimum.accumulate(uncertainties - drift) + drift
    best_after = np.minimum.accumulate((uncertainties + drift)[::-1])[::-1] - drift
    is_useful = uncertainties <= np.minimum(best_before, best_after)

    moments = np.array([(call.begin, call.last_seen) for call in calls], np.int64)
    offsets = np.interp(moments, times[is_useful], (references - times)[is_useful])
    corrected = moments + np.rint(offsets).astype(np.int64)
    for call, (begin, end) in zip(calls, corrected.tolist(), strict=True):
        call.begin = begin
        if call.end is not None:
            call.end = max(begin, end)


def _shift(calls: Iterable[Call], offset: int) -> None:
    for call in calls:
        call.begin += offset
        if call.end is not None:
            call.end += offset


def _duration(call: Call) -> int:
    return call.last_seen - call.begin
