"""Tells apart the jobs that were traced into one directory."""

from collections.abc import Sequence

from hpccoll.cli.trace.model import Process, Run


def find_runs(processes: Sequence[Process]) -> list[Run]:
    """Return the runs, oldest first."""
    runs: list[list[Process]] = []
    for part in sorted(_join_by_groups(processes), key=lambda part: _lifetime(part)[0]):
        if earlier := next((run for run in runs if _look_like_one_job(run, part)), None):
            earlier += part
        else:
            runs.append(part)
    return [Run(run) for run in runs]


def _join_by_groups(processes: Sequence[Process]) -> list[list[Process]]:
    """A group's identity is random, so processes that share one are certainly of one job."""
    parts: list[tuple[set[int], list[Process]]] = []
    for process in processes:
        identities, joined = set(process.groups), [process]
        apart = []
        for their_identities, theirs in parts:
            if their_identities.isdisjoint(process.groups):
                apart.append((their_identities, theirs))
            else:
                their_identities |= identities
                identities, joined = their_identities, theirs + joined
        parts = [*apart, (identities, joined)]
    return [joined for _, joined in parts]


def _look_like_one_job(earlier: list[Process], later: list[Process]) -> bool:
    """Ranks that share no group have only this to go by."""
    ranks = {process.rank for process in earlier}
    return (
        earlier[0].size == later[0].size
        and ranks.isdisjoint(process.rank for process in later)
        and _lifetime(later)[0] <= _lifetime(earlier)[1]
    )


def _lifetime(processes: list[Process]) -> tuple[int, int]:
    firsts, lasts = zip(*(process.lifetime for process in processes), strict=True)
    return min(firsts), max(lasts)
