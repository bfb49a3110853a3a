"""Where the ranks are: on which nodes, and on which cores."""

import os
from collections import Counter
from collections.abc import Sequence

from hpccoll.cli.doctor.findings import Findings, counted, ok, warning
from hpccoll.cli.doctor.report import Host, abridged

BINDING_REMEDY = (
    "Give each rank a core: mpiexec --bind-to core, srun --cpu-bind=cores, or I_MPI_PIN=1. Look "
    "for a taskset around the launcher, and under SLURM pass --cpus-per-task to srun too."
)


def check_nodes(hosts: Sequence[Host]) -> Findings:
    sizes = [len(host.ranks) for host in hosts]
    text = f"{counted(sum(sizes), 'rank')} on {counted(len(hosts), 'node')}"
    if len(hosts) > 1:
        text += f", {_span(sizes)} on each"
    if any(host.ranks[-1] - host.ranks[0] >= len(host.ranks) for host in hosts):
        text += ", numbered across the nodes"
    yield ok(f"{text}: {abridged([host.name for host in hosts])}")


def check_cores(cores_by_rank: Sequence[frozenset[int]]) -> Findings:
    """Judge one node's bindings."""
    ranks = len(cores_by_rank)
    cores = len(frozenset().union(*cores_by_rank))
    usage = f"{counted(ranks, 'rank')} on {counted(cores, 'core')}"
    crowds = [(n, len(mask)) for mask, n in Counter(cores_by_rank).items() if n > len(mask)]
    installed = os.cpu_count() or cores

    if ranks > cores == 1 and installed > 1:
        text = f"all {ranks} ranks of a node are pinned to one of its {installed} cores"
        yield warning(text, BINDING_REMEDY)
    elif ranks > cores:
        remedy = f"Start at most {counted(cores, 'rank')} on a node, or ask for more cores."
        yield warning(f"oversubscribed: {usage}, so they take turns", remedy)
    elif crowds:
        crowd, room = max(crowds)
        text = f"{usage}, but {crowd} of the ranks are pinned to the same {counted(room, 'core')}"
        yield warning(text, BINDING_REMEDY)
    elif all(len(mask) == installed for mask in cores_by_rank):
        yield ok(f"{usage}, not bound")
    else:
        widths = [len(mask) for mask in cores_by_rank]
        kind = "of its own" if sum(widths) == cores else "that others may use too"
        yield ok(f"{usage}, each bound to {_span(widths)} {kind}")


def _span(numbers: Sequence[int]) -> str:
    return " to ".join(map(str, sorted({min(numbers), max(numbers)})))
