"""Merges the jobs' raw results over the MPIs into Markdown, with misses in bold."""

import re
from collections import defaultdict

from catalogue import Case, Figure, Target
from speedups import Pair, Samples, Series, markdown_table, mean_and_worst, medians, speedup_cell

NUMBER = re.compile(r"-?\d+(\.\d+)?")
WIDE_GAP = re.compile(r" {2,}")


def _bold_if(is_miss: bool, text: str) -> str:
    return f"**{text}**" if is_miss else text


def _target(case: Case) -> str:
    return " / ".join("-" if least is None else f"{least:.3g}" for least in (case.mean, case.worst))


def _totals(case: Case, pairs: dict[str, Pair | None]) -> str:
    if not pairs or None in pairs.values():
        return "-"
    totals = zip(mean_and_worst(pairs.values()), (case.mean, case.worst), strict=True)
    return " / ".join(_bold_if(total < (least or 0), f"{total:.2f}") for total, least in totals)


def _machine(series: Series) -> str:
    return series.library if series.cores == "any" else f"{series.library}, {series.cores}"


def sample_tables(samples: Samples, cases: dict[str, Case]) -> str:
    """A table of means and worst sizes, and then each case by size."""
    by_case = defaultdict(dict)
    for series, pairs in medians(samples).items():
        by_case[series.case][_machine(series)] = pairs
    machines = list({machine: None for each in by_case.values() for machine in each})
    summary, details = [], []
    for name in filter(by_case.__contains__, cases):
        case, by_machine = cases[name], by_case[name]
        totals = [_totals(case, by_machine.get(machine, {})) for machine in machines]
        summary.append([case.title, _target(case), *totals])
        sizes = next(iter(by_machine.values()))
        rows = [
            [machine, *(_size_cell(case, pair) for pair in pairs.values())]
            for machine, pairs in by_machine.items()
            if any(pairs.values())
        ]
        details.append(markdown_table([case.title, *sizes], rows))
    return "\n\n".join(
        [
            "Speed-up: geometric mean / worst size. A dash means too few samples.",
            markdown_table(["Call", "Target", *machines], summary),
            "By size, with hpccoll's microseconds in brackets:",
            *details,
        ]
    )


def _size_cell(case: Case, pair: Pair | None) -> str:
    if pair is None:
        return "-"
    ours, theirs = pair
    return _bold_if(theirs / ours < (case.worst or 0), speedup_cell(pair))


def printed_tables(figure: Figure, outputs: dict[str, str]) -> str:
    """Join the tables that a script printed under each MPI. Its other lines come first."""
    notes, tables = {}, defaultdict(list)
    for mpi, output in outputs.items():
        heading = _cells(figure.heading)
        for line in output.splitlines():
            cells = _cells(line)
            if not cells:
                notes[line] = None
                heading = _cells(figure.heading)
            elif not heading:
                heading = cells
            elif len(cells) != len(heading):
                notes[line] = None
            elif set("".join(cells)) != {"-"}:
                targets = [each for each in figure.targets if re.match(each.row, line)]
                tables[tuple(heading)].append([mpi, *_judged(heading, cells, targets)])
    merged = [markdown_table(["MPI", *heading, "Target"], rows) for heading, rows in tables.items()]
    return "\n\n".join([*filter(None, notes), *merged])


def _cells(line: str) -> list[str]:
    """Columns are divided by bars or by wide gaps. Prose has none."""
    if line.startswith("|"):
        return [cell.strip() for cell in line.strip().strip("|").split("|")]
    return WIDE_GAP.split(line.strip()) if WIDE_GAP.search(line) else []


def _judged(heading: list[str], cells: list[str], targets: list[Target]) -> list[str]:
    """Return the cells with misses in bold, and one more that states the targets."""
    row, stated = dict(zip(heading, cells, strict=True)), []
    for target in targets:
        cell = row.get(target.column, "")
        if number := NUMBER.match(cell):
            row[target.column] = _bold_if(not target.least <= float(number[0]) <= target.most, cell)
            bound = f"≥ {target.least}" if target.least > 0 else f"≤ {target.most}"
            stated.append(f"{target.column} {bound}{'%' if cell.endswith('%') else ''}")
    return [*row.values(), ", ".join(stated)]
