"""Turns requests into tasks and programs, and remembers a bounded number of them."""

import bisect
from typing import NamedTuple, TypeAlias

from hpccoll.arrays.dtypes import BYTE
from hpccoll.config import CollectiveConfig
from hpccoll.engine import signature
from hpccoll.engine.assembler import HostProgram
from hpccoll.engine.cuda.program import DeviceProgram
from hpccoll.engine.endpoint import Endpoint
from hpccoll.engine.placement import Task
from hpccoll.engine.protocol import UNADJUSTED, Adjustments, choose_protocol
from hpccoll.group.memo import Memo
from hpccoll.group.request import Request
from hpccoll.group.selection import Selector
from hpccoll.group.tuning import Table
from hpccoll.group.tuning_file import Rule
from hpccoll.schedules import registry
from hpccoll.schedules.hierarchy import Nodes
from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.steps import Position

AnyProgram: TypeAlias = HostProgram | DeviceProgram


def meeting(call: str) -> Request:
    """Return a barrier, which is an all-reduce of nothing, signed as `call`."""
    return Request(call, "all_reduce", BYTE)


class Choice(NamedTuple):
    algorithm: Algorithm
    rule: Rule | None = None  # of the tuning file, if one applies
    band: int = 0  # tells apart the sizes on the two sides of a rule

    @property
    def adjustments(self) -> Adjustments:
        return self.rule.adjustments if self.rule else UNADJUSTED


class Planner:
    def __init__(self, endpoint: Endpoint, config: CollectiveConfig, nodes: Nodes) -> None:
        self.selector = Selector(config, nodes)
        self._endpoint = endpoint
        self._position = Position(endpoint.comm.rank, endpoint.comm.size, arity=config.tree_arity)
        self._programs: Memo[tuple[Request, Choice], AnyProgram] = Memo()
        self._choices: Memo[tuple[str, int, bool], Choice] = Memo()
        self._table = Table({})

    def follow(self, table: Table) -> None:
        """Take tuned choices from `table`, which must be the same on all ranks."""
        self._table = table
        self._choices.clear()

    def program(self, request: Request, nbytes: int) -> AnyProgram:
        """Programs do not depend on lengths, so a new length costs only the choice of algorithm."""
        choice = self.choose(request, nbytes)
        key = (request, choice)
        program = self._programs.get(key)
        if program is None:
            task = self.task(request, nbytes)
            program = self._programs[key] = self._compile(task, request, choice.adjustments)
        return program

    def task(self, request: Request, nbytes: int) -> Task:
        call, _, dtype, op, root, _, on_device = request
        algorithm = self.choose(request, nbytes).algorithm
        return Task(
            algorithm,
            self._position._replace(root=root or 0),
            op,
            BYTE if op is None else dtype,
            signature.encode(call, op, dtype, root, algorithm.name, on_device),
            signature.types_digest(op, dtype),
        )

    def counts_like(self, request: Request, count: int) -> range:
        """Return the element counts of the same bit length that get the same program."""
        itemsize = request.dtype.itemsize
        chosen = self.choose(request, count * itemsize)

        def is_same(other: int) -> bool:
            return self.choose(request, other * itemsize) == chosen

        end = 1 << count.bit_length()
        if is_same(end >> 1) and is_same(end - 1):
            return range(end >> 1, end)
        below, above = range(end >> 1, count), range(count, end)
        start = below.start + bisect.bisect_left(below, True, key=is_same)
        stop = above.start + bisect.bisect_left(above, True, key=lambda other: not is_same(other))
        return range(start, stop)

    def choose(self, request: Request, nbytes: int) -> Choice:
        if request.algorithm:
            return Choice(request.algorithm)
        key = (request.collective, nbytes, request.on_device)
        chosen = self._choices.get(key)
        if chosen is None:
            chosen = self._choices[key] = self._select(*key)
        return chosen

    def _select(self, collective: str, nbytes: int, on_device: bool) -> Choice:
        rule, band = (None, 0) if on_device else self._table.look_up(collective, nbytes)
        if rule and rule.algorithm:
            return Choice(registry.find(collective, rule.algorithm), rule, band)
        return Choice(self.selector.select(collective, nbytes, on_device), rule, band)

    def _compile(self, task: Task, request: Request, adjustments: Adjustments) -> AnyProgram:
        links, mailboxes = self._endpoint.links, self._endpoint.host.mailboxes
        if request.on_device:
            return DeviceProgram(task, is_direct=links.cuda_aware)
        edges = mailboxes.edge_of if mailboxes else {}
        return HostProgram(task, choose_protocol(task, links, adjustments), edges)
