"""The text that `hpccoll explain` prints."""

from hpccoll.cli.explain.ranking import Ranking
from hpccoll.schedules.pricing import Link, Machine


def report(collective: str, nodes: int, ranks_per_node: int, nbytes: int, machine: Machine) -> str:
    entries = Ranking(collective, nodes, ranks_per_node).entries(nbytes, machine)
    best = entries[0].seconds
    lines = [
        f"{collective} of {nbytes} bytes on {nodes} node(s) of {ranks_per_node} rank(s)",
        "Predicted, not measured, for:",
        f"  inside a node:  {_describe(machine.local)} for each rank",
        f"  between nodes:  {_describe(machine.network)} for each node",
        f"  reduction:      {machine.reduce_bandwidth / 1e9:g} GB/s for each rank",
        "",
        f"{'':4} {'predicted':>12} {'x best':>9}  algorithm",
    ]
    for seconds, name, is_auto, is_barred in entries:
        mark = "auto" if is_auto else ""
        ratio = f"{seconds / best:.2f}" if best else "-"
        lines.append(f"{mark:4} {_duration(seconds):>12} {ratio:>9}  {name}{' *' * is_barred}")
    if any(entry.is_barred for entry in entries):
        lines += ["", "* has a fan-in or a chain as long as the group, so auto never picks it"]
    return "\n".join(lines)


def _describe(link: Link) -> str:
    times = f"latency {link.latency * 1e6:g} us, gap {link.gap * 1e6:g} us"
    return f"{times}, {link.bandwidth / 1e9:g} GB/s"


def _duration(seconds: float) -> str:
    for unit, scale in (("s ", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.2f} us"
