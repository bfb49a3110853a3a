"""Turns requests into tasks and programs, and remembers a bounded number of them."""

import bisect
from typing import NamedTuple

from hpccoll.arrays.dtypes import BYTE
from hpccoll.config import CollectiveConfig, auto
from hpccoll.engine import signature
from hpccoll.engine.assembler import HostProgram
from hpccoll.engine.cuda.program import DeviceProgram
from hpccoll.engine.endpoint import Endpoint
from hpccoll.engine.placement import Task
from hpccoll.group.request import Request
from hpccoll.group.selection import select
from hpccoll.schedules import registry
from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.steps import Position

MOST_PLANS = 256


class Plan(NamedTuple):
    program: HostProgram | DeviceProgram
    counts: range  # the element counts that it serves
    units: int  # of the program, per element


def size_class(count: int) -> range:
    """Return the counts of the same bit length. One program serves them all."""
    return range(1 << count.bit_length() >> 1, 1 << count.bit_length())


class Planner:
    def __init__(self, endpoint: Endpoint, config: CollectiveConfig, num_nodes: int) -> None:
        self._endpoint = endpoint
        self._config = config
        self._num_nodes = num_nodes
        self._rank = endpoint.comm.rank
        self._size = endpoint.comm.size
        self._plans: dict[tuple[Request, int], list[Plan]] = {}
        self._meetings: dict[str, HostProgram] = {}

    def plan(self, request: Request, count: int) -> Plan:
        key = (request, count.bit_length())
        for plan in self._plans.get(key, ()):
            if count in plan.counts:
                return plan
        if len(self._plans) >= MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        task = self.task(request, count)
        smallest_bytes = size_class(count).start * request.dtype.itemsize
        program: HostProgram | DeviceProgram
        if request.on_device:
            program = self._endpoint.compile_for_device(task)
        else:
            program = self._endpoint.compile(task, smallest_bytes)
        plan = Plan(
            program,
            self._counts_with_same_algorithm(request, count),
            units=request.dtype.itemsize // task.dtype.itemsize,
        )
        self._plans.setdefault(key, []).append(plan)
        return plan

    def meeting(self, call: str) -> HostProgram:
        if call not in self._meetings:
            self._meetings[call] = self._endpoint.compile(self.meeting_task(call), 0)
        return self._meetings[call]

    def meeting_task(self, call: str) -> Task:
        """Return a barrier, which is an all-reduce of nothing, signed as `call`."""
        name = auto.fastest_all_reduce(0, self._size, not self._endpoint.links.mpi)
        algorithm = registry.find("all_reduce", name)
        return Task(algorithm, Position(self._rank, self._size), None, BYTE, signature.encode(call))

    def task(self, request: Request, count: int) -> Task:
        algorithm = self._algorithm(request, count)
        return Task(
            algorithm,
            Position(self._rank, self._size, request.root or 0, self._config.tree_arity),
            request.op,
            BYTE if request.op is None else request.dtype,
            signature.encode(
                request.collective,
                request.op,
                request.dtype,
                request.root,
                algorithm.name,
                request.on_device,
            ),
        )

    def _algorithm(self, request: Request, count: int) -> Algorithm:
        nbytes = count * request.dtype.itemsize
        return request.algorithm or select(
            request.collective, nbytes, self._size, self._num_nodes, self._config, request.on_device
        )

    def _counts_with_same_algorithm(self, request: Request, count: int) -> range:
        """Narrow the size class where a threshold falls inside it."""

        def is_same(other: int) -> bool:
            return self._algorithm(request, other) is self._algorithm(request, count)

        counts = size_class(count)
        below, above = range(counts.start, count), range(count, counts.stop)
        start = below.start + bisect.bisect_left(below, True, key=is_same)
        stop = above.start + bisect.bisect_left(above, True, key=lambda other: not is_same(other))
        return range(start, stop)
