"""`explain`: what a call would run, worked out without communicating."""

from dataclasses import dataclass
from typing import Any

from hpccoll.arrays import scalars
from hpccoll.arrays.adapt import describe
from hpccoll.engine.protocol import choose_protocol
from hpccoll.group.membership import Membership
from hpccoll.group.request import check_request
from hpccoll.schedules import cost
from hpccoll.schedules.registry import COLLECTIVES

# Round figures for a current server and a 100 Gbit/s network, not measurements of this machine.
SHARED_MEMORY = cost.Link(latency=0.5e-6, bandwidth=10e9)
MPI_ON_ONE_NODE = cost.Link(latency=1e-6, bandwidth=6e9)
NETWORK = cost.Link(latency=2e-6, bandwidth=10e9)
REDUCE_BANDWIDTH = 15e9

_KEYWORDS = {
    "all_reduce": {"op", "out", "algorithm"},
    "reduce": {"op", "root", "out", "algorithm"},
    "broadcast": {"root", "algorithm"},
    "barrier": set(),
}


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a call would run. Print it for the details."""

    algorithm: str
    _lines: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join(self._lines)


def explain(group: Membership, name: str, x: Any, /, **kwargs: Any) -> Explanation:
    if name not in _KEYWORDS:
        raise ValueError(f"name must be one of {', '.join(_KEYWORDS)}, not {name!r}")
    if unknown := kwargs.keys() - _KEYWORDS[name]:
        raise TypeError(f"{name} takes no argument {min(unknown)!r}")
    size = len(group.topology.node_of)
    if name in COLLECTIVES:
        buffer = describe(scalars.box(x) if isinstance(x, scalars.SCALAR_TYPES) else x, "x")
        op, root = kwargs.get("op", "sum"), kwargs.get("root", 0)
        request = check_request(name, buffer, op, root, kwargs.get("algorithm"), size)
        task, nbytes = group.planner.task(request, buffer.size), buffer.nbytes
    else:
        task, nbytes = group.planner.meeting_task(name), 0

    links = group.endpoint.links
    protocol = choose_protocol(task, nbytes, links)
    segment_bytes = protocol.segment_elements * task.dtype.itemsize
    link = SHARED_MEMORY if links.shared_memory else MPI_ON_ONE_NODE
    link = NETWORK if group.topology.num_nodes > 1 else link
    seconds = cost.predict(
        task.algorithm, task.position, nbytes, link, REDUCE_BANDWIDTH, segment_bytes
    )
    lines = (
        f"{name} of {nbytes} bytes: {task.algorithm.name}",
        f"  levels:    one, over {size} rank(s) on {group.topology.num_nodes} node(s)",
        f"  links:     {links}",
        f"  segments:  up to {segment_bytes} bytes, on {protocol.lanes} lane(s)",
        f"  predicted: {seconds * 1e6:.1f} us, on typical hardware",
    )
    return Explanation(task.algorithm.name, lines)
