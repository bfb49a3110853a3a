"""What `hpccoll trace` prints: time by collective, who was waited for, and what never ended."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from hpccoll.cli.trace.matching import waits_in_collective, waits_in_receives
from hpccoll.cli.trace.model import NANOSECONDS_PER_SECOND, SEND, Call, Run, name_ranks

MOST_ROWS = 16
MICROSECONDS_PER_SECOND = 1_000_000


def time_by_collective(run: Run) -> Iterator[str]:
    durations: dict[str, list[int]] = defaultdict(list)
    nbytes: Counter[str] = Counter()
    for call in run.calls():
        if call.end is not None:
            durations[call.name].append(call.end - call.begin)
            nbytes[call.name] += call.nbytes
    rows = [
        (
            name,
            str(len(times)),
            str(nbytes[name]),
            _seconds(sum(times)),
            _microseconds(sum(times) / len(times)),
            _microseconds(max(times)),
        )
        for name, times in sorted(durations.items(), key=lambda item: -sum(item[1]))
    ]
    yield "Time by collective, summed over the ranks"
    yield from _table(("call", "calls", "bytes", "time (s)", "mean (us)", "longest (us)"), rows)


def waits_by_rank(run: Run, collectives: Sequence[list[Call]]) -> Iterator[str]:
    in_collectives: Counter[int] = Counter()
    in_receives: Counter[int] = Counter()
    times_last: Counter[int] = Counter()
    for parts in collectives:
        waits = list(waits_in_collective(parts))
        times_last.update({wait.awaited for wait in waits})
        for wait in waits:
            in_collectives[wait.awaited] += wait.nanoseconds
    for wait in waits_in_receives(run):
        in_receives[wait.awaited] += wait.nanoseconds
    totals = in_collectives + in_receives
    if not totals:
        yield "No rank waited for another."
        return

    ranks = sorted(run.hosts, key=lambda rank: -totals[rank])
    rows = [
        (
            f"{rank} ({run.hosts[rank]})",
            str(times_last[rank]),
            _seconds(in_collectives[rank]),
            _seconds(in_receives[rank]),
        )
        for rank in ranks
    ]
    yield "Time that the others waited for each rank, summed over them"
    titles = ("rank", "times last", "in collectives (s)", "in receives (s)")
    yield from _table(titles, rows[:MOST_ROWS])
    yield from _rest(len(rows), "ranks")
    worst = ranks[0]
    yield (
        f"The others waited longest for rank {worst} on {run.hosts[worst]}: "
        f"{_seconds(totals[worst])} s, {totals[worst] / totals.total():.0%} of all waiting."
    )


def unfinished_calls(run: Run, collectives: Sequence[list[Call]]) -> Iterator[str]:
    found = [
        (min(call.begin for call in parts), _describe_collective(run, parts))
        for parts in collectives
        if any(call.end is None for call in parts)
    ]
    found += [
        (call.begin, _describe_message(run, call))
        for call in run.calls()
        if call.is_message and call.end is None
    ]
    if found:
        yield "Calls that never ended"
        yield from (f"  {line}" for _, line in sorted(found)[:MOST_ROWS])
        yield from _rest(len(found), "calls")


def _describe_collective(run: Run, parts: list[Call]) -> str:
    group, number = parts[0].group, parts[0].number
    ranks_by_state = defaultdict(list)
    for call in parts:
        state = f"stopped in {call.name}" if call.end is None else f"finished {call.name}"
        ranks_by_state[state].append(call.rank)
    present = {call.rank for call in parts}
    for rank in run.members[group]:
        if rank is not None and rank not in present:
            ranks_by_state["never began it" if rank in run.hosts else "left no trace"].append(rank)
    states = (f"{name_ranks(ranks)} {state}" for state, ranks in ranks_by_state.items())
    return f"{run.group_names[group]}, call {number}: {'; '.join(states)}"


def _describe_message(run: Run, call: Call) -> str:
    direction = "to" if call.name == SEND else "from"
    return (
        f"{run.group_names[call.group]}: rank {call.rank} stopped in {call.name} {direction} "
        f"rank {call.details['peer']}, tag {call.details['tag']}"
    )


def _rest(count: int, things: str) -> Iterator[str]:
    if count > MOST_ROWS:
        yield f"  ... and {count - MOST_ROWS} more {things}"


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    name_width, *widths = (max(map(len, column)) for column in zip(titles, *rows, strict=True))
    for name, *cells in (titles, *rows):
        yield "  ".join(["", name.ljust(name_width), *map(str.rjust, cells, widths)])


def _seconds(nanoseconds: float) -> str:
    return f"{nanoseconds / NANOSECONDS_PER_SECOND:.6f}"


def _microseconds(nanoseconds: float) -> str:
    return f"{nanoseconds / NANOSECONDS_PER_SECOND * MICROSECONDS_PER_SECOND:.1f}"
