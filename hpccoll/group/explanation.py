"""`explain`: what a call would run, worked out without communicating."""

import math
from dataclasses import dataclass

import numpy as np

from hpccoll.arrays import adapt
from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import check_counts
from hpccoll.group.calls import numbers
from hpccoll.group.calls.elementwise import fill_buckets, group_by_request
from hpccoll.group.state import GroupState
from hpccoll.native.post_layout import NUMBER, Form
from hpccoll.planning.assembler import Protocol, choose_protocol
from hpccoll.planning.device_program import DeviceTask
from hpccoll.planning.planner import Request
from hpccoll.runtime.post import CALLS, Arguments
from hpccoll.schedules.collectives import COLLECTIVES, Part
from hpccoll.schedules.cost import Link, Machine, price, survey

# Round figures, like the default machine's, and not measurements of this one.
OVER_MPI = Machine(local=Link(latency=1e-6, bandwidth=6e9))
GPU_IPC = Link(latency=20e-6, bandwidth=100e9)
GPU_DIRECT = Link(latency=100e-6, bandwidth=20e9)
GPU_STAGED = Link(latency=100e-6, bandwidth=5e9)
GPU_REDUCE_BANDWIDTH = 500e9


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a call would run. Print it for the details."""

    algorithm: str
    _lines: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join(self._lines)


def _request(group: GroupState, given: Arguments) -> tuple[Request, int, int]:
    """Return what the call asks for, its bytes, and the bytes that the choice goes by."""
    name, x, counts, context = given.collective, given.x, given.counts, group.dispatcher.context
    if name == "scatter" and x is None:
        raise TypeError("to explain a scatter, x must be an array like the root's, on any rank")
    if CALLS[name].form == Form.ELEMENTS and numbers.is_pair(x, given.op):
        x = numbers.encode_pair(x)
    elif CALLS[name].form == Form.ELEMENTS and numbers.is_number(x):
        request = numbers.check(context, given, type(numbers.plain(x)))
        return request, request.dtype.itemsize, NUMBER.itemsize
    arrays = list(x) if name == "all_reduce_many" else [adapt.as_array(x)]
    buffers = [describe(array, "x") for array in arrays or [np.empty(0)]]
    nbytes, size = sum(buffer.nbytes for buffer in buffers), len(group.topology.node_of)
    members = group_by_request(context, given, buffers)
    request = next(iter(members))
    collective = COLLECTIVES[request.collective]
    if name == "all_reduce_many":  # each bucket has its own algorithm, and the longest's is shown
        buckets = (bucket for kind in members for bucket in fill_buckets(members[kind], kind))
        longest = max(sum(member.nbytes for member in bucket) for bucket in buckets)
        return request, nbytes, longest
    if collective.reads is not Part.OWN_BLOCK:
        return request, nbytes, collective.agreed_bytes(nbytes)
    if counts is None or isinstance(counts, str):
        return request, nbytes * size, nbytes * size
    row_bytes = math.prod(buffers[0].shape[1:]) * request.dtype.itemsize
    nbytes = sum(check_counts("counts", counts, size)) * row_bytes
    return request, nbytes, nbytes


def _later_segments(protocol: Protocol, itemsize: int) -> str:
    if protocol.later_elements_in_windows <= protocol.segment_elements:
        return ""
    condition = "" if protocol.later_elements else " if all arrays are from empty()"
    return f"; later ones up to {protocol.later_elements_in_windows * itemsize} bytes{condition}"


def explain(group: GroupState, name: str, given: Arguments) -> Explanation:
    request, nbytes, deciding_bytes = _request(group, given)
    choice = group.planner.choose(request, deciding_bytes)
    task = group.planner.task(request, deciding_bytes)
    on_device = request.on_device
    levels = group.planner.selector.levels.get(task.algorithm, "one")
    size = len(group.topology.node_of)
    links = group.endpoint.links
    gpu, route = group.endpoint.gpu, links.describe()
    if on_device:
        protocol = gpu.protocol_for(DeviceTask(task, choice.is_through_host))
        short = f"through the host, by {route}; longer calls take " * choice.is_through_host
        route = short + gpu.describe()
    else:
        protocol = choose_protocol(task, links, choice.adjustments)
    elements, channels = protocol.segment_elements, protocol.channels
    later = _later_segments(protocol, task.dtype.itemsize)
    segment_bytes = elements * task.dtype.itemsize
    machine = Machine() if links.shared_memory else OVER_MPI
    if on_device and not choice.is_through_host:
        link = GPU_DIRECT if links.cuda_aware else GPU_STAGED
        has_ipc = links.shared_memory and not gpu.obstacle
        machine = Machine(GPU_IPC if has_ipc else link, link, GPU_REDUCE_BANDWIDTH)
    steps = survey(task.algorithm, group.topology.nodes, task.position.root, task.position.arity)
    seconds = price(steps, nbytes, machine, segment_bytes, channels) if size > 1 else 0.0
    tuned = [f"  tuned:     {choice.rule}, from {group.config.tuning_file}"] if choice.rule else []
    lines = (
        f"{name} of {nbytes} bytes: {task.algorithm.name}",
        f"  levels:    {levels}, over {size} rank(s) on {group.topology.num_nodes} node(s)",
        f"  links:     {route}",
        f"  segments:  up to {segment_bytes} bytes, on {channels} channel(s){later}",
        *tuned,
        f"  predicted: {seconds * 1e6:.1f} us, on typical hardware",
    )
    return Explanation(task.algorithm.name, lines)
