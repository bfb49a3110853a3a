"""The checks' findings, printed so that the report's length does not grow with the job."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeAlias

MARGIN = 21
WIDTH = 100
MOST_NAMES = 4
MOST_FINDINGS_OF_A_TOPIC = 6


class Level(IntEnum):
    OK = 0
    WARNING = 1  # jobs work, but are slower than they could be, or not set up as was meant
    FAILURE = 2


LABELS = {Level.OK: "ok", Level.WARNING: "warn", Level.FAILURE: "FAIL"}


class Finding(NamedTuple):
    """What a check says. Its text names no host or rank, so that like nodes say the same."""

    level: Level
    text: str
    remedy: str = ""


Findings: TypeAlias = Iterator[Finding]


def ok(text: str) -> Finding:
    return Finding(Level.OK, text)


def warning(text: str, remedy: str) -> Finding:
    return Finding(Level.WARNING, text, remedy)


def failure(text: str, remedy: str) -> Finding:
    return Finding(Level.FAILURE, text, remedy)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class Host(NamedTuple):
    name: str
    ranks: tuple[int, ...]


class Report:
    """Prints each topic as it comes, so that a crash in the next one loses nothing."""

    def __init__(self) -> None:
        self.hosts: Sequence[Host] = ()
        self._counts: Counter[Level] = Counter()

    def add(self, topic: str, findings_by_rank: Sequence[Sequence[Finding]]) -> None:
        ranks_with: dict[Finding, set[int]] = defaultdict(set)
        for rank, findings in enumerate(findings_by_rank):
            for finding in findings:
                ranks_with[finding].add(rank)

        worst_first = sorted(ranks_with, key=lambda finding: -finding.level)
        shown = set(worst_first[:MOST_FINDINGS_OF_A_TOPIC])
        for finding, ranks in ranks_with.items():
            self._counts[finding.level] += 1
            if finding in shown:
                is_everywhere = len(ranks) == len(findings_by_rank)
                _print_finding(topic, finding, "" if is_everywhere else self._locate(ranks))
        if left_out := len(ranks_with) - len(shown):
            _print_paragraph(f"({left_out:,} more on other ranks, and none is worse)")

    def finish(self) -> int:
        """Print the verdict, and return the exit status."""
        failures, warnings = self._counts[Level.FAILURE], self._counts[Level.WARNING]
        print(f"\n{counted(failures, 'failure')}, {counted(warnings, 'warning')}", flush=True)
        return int(failures > 0)

    def _locate(self, ranks: set[int]) -> str:
        # Containers can give several nodes one name.
        touched = dict.fromkeys(host.name for host in self.hosts if ranks.intersection(host.ranks))
        names = abridged(list(touched))
        if all(ranks.issuperset(host.ranks) for host in self.hosts if host.name in touched):
            return names
        noun = "rank" if len(ranks) == 1 else "ranks"
        return f"{noun} {abridged([str(rank) for rank in sorted(ranks)])} on {names}"


def abridged(names: Sequence[str]) -> str:
    first, rest = names[:MOST_NAMES], names[MOST_NAMES:]
    return ", ".join(first) + (f" and {len(rest):,} more" if rest else "")


def _print_finding(topic: str, finding: Finding, place: str) -> None:
    _print_paragraph(finding.text, heading=f"{LABELS[finding.level]:<6}{topic}")
    if place:
        _print_paragraph(f"Where: {place}")
    if finding.remedy:
        _print_paragraph(f"Remedy: {finding.remedy}")


def _print_paragraph(text: str, heading: str = "") -> None:
    paragraph = textwrap.fill(
        text,
        WIDTH,
        initial_indent=heading.ljust(MARGIN),
        subsequent_indent=" " * MARGIN,
        break_long_words=False,  # paths and flags are there to be copied
        break_on_hyphens=False,
    )
    print(paragraph, flush=True)
