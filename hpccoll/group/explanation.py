"""`explain`: what a call would run, worked out without communicating."""

from dataclasses import dataclass
from typing import Any

from hpccoll.arrays import scalars
from hpccoll.arrays.adapt import describe
from hpccoll.engine.cuda import program
from hpccoll.engine.protocol import choose_protocol
from hpccoll.group.membership import Membership
from hpccoll.group.request import check_request
from hpccoll.schedules import cost
from hpccoll.schedules.registry import COLLECTIVES

# Round figures for a current server and a 100 Gbit/s network, not measurements of this machine.
SHARED_MEMORY = cost.Link(latency=0.5e-6, bandwidth=10e9)
MPI_ON_ONE_NODE = cost.Link(latency=1e-6, bandwidth=6e9)
NETWORK = cost.Link(latency=2e-6, bandwidth=10e9)
GPU_DIRECT = cost.Link(latency=100e-6, bandwidth=20e9)
GPU_STAGED = cost.Link(latency=100e-6, bandwidth=5e9)
REDUCE_BANDWIDTH = 15e9
GPU_REDUCE_BANDWIDTH = 500e9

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
    on_device = False
    if name in COLLECTIVES:
        buffer = describe(scalars.box(x) if isinstance(x, scalars.SCALAR_TYPES) else x, "x")
        op, root = kwargs.get("op", "sum"), kwargs.get("root", 0)
        request = check_request(name, buffer, op, root, kwargs.get("algorithm"), size)
        task, nbytes = group.planner.task(request, buffer.size), buffer.nbytes
        on_device = buffer.on_device
    else:
        task, nbytes = group.planner.meeting_task(name), 0

    links = group.endpoint.links
    if on_device:
        elements, lanes = program.segment_elements(task, links.cuda_aware), program.DEVICE_LANES
    else:
        elements, lanes, *_ = choose_protocol(task, nbytes, links)
    segment_bytes = elements * task.dtype.itemsize
    link = SHARED_MEMORY if links.shared_memory else MPI_ON_ONE_NODE
    link = NETWORK if group.topology.num_nodes > 1 else link
    if on_device:
        link = GPU_DIRECT if links.cuda_aware else GPU_STAGED
    reduce_bandwidth = GPU_REDUCE_BANDWIDTH if on_device else REDUCE_BANDWIDTH
    seconds = cost.predict(
        task.algorithm, task.position, nbytes, link, reduce_bandwidth, segment_bytes
    )
    lines = (
        f"{name} of {nbytes} bytes: {task.algorithm.name}",
        f"  levels:    one, over {size} rank(s) on {group.topology.num_nodes} node(s)",
        f"  links:     {links.describe(on_device)}",
        f"  segments:  up to {segment_bytes} bytes, on {lanes} lane(s)",
        f"  predicted: {seconds * 1e6:.1f} us, on typical hardware",
    )
    return Explanation(task.algorithm.name, lines)
