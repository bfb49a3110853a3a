"""Checks requests, turns them into tasks and programs, and remembers a bounded number of those."""

import bisect
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias, TypeVar

from hpccoll.arrays import dtypes
from hpccoll.arrays.buffer import Buffer, Template
from hpccoll.arrays.dtypes import BYTE, DType
from hpccoll.config import CollectiveConfig
from hpccoll.config.values import check_integer
from hpccoll.diagnostics import fingerprints
from hpccoll.native.gpu_layout import THROUGH_HOST_BYTES
from hpccoll.planning.assembler import (
    UNADJUSTED,
    Adjustments,
    AssembledProgram,
    assemble,
    choose_protocol,
)
from hpccoll.planning.device_program import DeviceTask
from hpccoll.planning.placement import Task
from hpccoll.planning.selection import AUTO, Selector
from hpccoll.planning.tuning_file import Rule, Table
from hpccoll.schedules import registry
from hpccoll.schedules.collectives import COLLECTIVES, EXCLUSIVE_SCAN, Collective
from hpccoll.schedules.hierarchical.levels import Nodes
from hpccoll.schedules.registry import Algorithm, Order
from hpccoll.schedules.steps import Position
from hpccoll.transport.links import Links
from hpccoll_kernels.cpu import reduction_kernel
from hpccoll_kernels.user_op import UserOp


class Request(NamedTuple):
    call: str  # as the user knows it, which may be built on another collective
    collective: str
    dtype: DType
    op: str | None = None
    root: int | None = None
    algorithm: Algorithm | None = None
    on_device: bool = False


def check_request(
    name: str, x: Buffer | Template, op: object, root: object, algorithm: object, size: int
) -> Request:
    collective = COLLECTIVES[name]
    dtype = dtypes.native(x.dtype)
    op_name = dtypes.op_name(op, dtype) if collective.has_op else None
    if op_name == "mean" and collective.is_scan:
        raise TypeError("op 'mean' is not defined for a scan")
    if isinstance(op_name, UserOp):
        _check_user_op(op_name, collective, dtype)
    return Request(
        name,
        name,
        dtype,
        op_name,
        check_integer("root", root, range(size)) if collective.has_root else None,
        check_algorithm(name, algorithm),
        x.on_device,
    )


def _check_user_op(op: UserOp, collective: Collective, dtype: DType) -> None:
    if collective is EXCLUSIVE_SCAN:
        raise TypeError(f"an exclusive scan needs the op's identity, which {op!r} does not give")
    reduction_kernel(op, dtype, dtype)  # on every rank, though not all may come to reduce


def check_algorithm(collective: str, algorithm: object) -> Algorithm | None:
    if algorithm is None or isinstance(algorithm, Algorithm):  # which a plan has found already
        return algorithm
    if algorithm is Order.REPRODUCIBLE:
        return registry.reproducible(collective)
    if algorithm is Order.CONFLICTING:
        raise ValueError("reproducible=True fixes the algorithm, so algorithm must be None")
    if not isinstance(algorithm, str):
        raise TypeError(f"algorithm must be a name or None, not {type(algorithm).__name__}")
    name = algorithm.lower()
    return None if name == AUTO else registry.find(collective, name)


MOST_ENTRIES = 256

Key = TypeVar("Key")
Value = TypeVar("Value")

AnyProgram: TypeAlias = AssembledProgram | DeviceTask


class Memo(dict[Key, Value]):
    """A dict that starts afresh when it is full. Reading it costs what reading a dict does."""

    def __setitem__(self, key: Key, value: Value) -> None:
        if len(self) >= MOST_ENTRIES:
            self.clear()
        super().__setitem__(key, value)


def meeting(call: str) -> Request:
    """Return a barrier, which is an all-reduce of nothing, signed as `call`."""
    return Request(call, "all_reduce", BYTE)


class Choice(NamedTuple):
    algorithm: Algorithm
    rule: Rule | None = None  # of the tuning file, if one applies
    band: int = 0  # tells apart the sizes on the two sides of a rule
    is_through_host: bool = False

    @property
    def adjustments(self) -> Adjustments:
        return self.rule.adjustments if self.rule else UNADJUSTED


class Planner:
    def __init__(
        self,
        rank: int,
        nodes: Nodes,
        config: CollectiveConfig,
        links: Links,
        edges: Mapping[int, int],
    ) -> None:
        """`edges` numbers the peers that this rank shares memory with."""
        self.selector = Selector(config, nodes)
        self._links, self._edges = links, edges
        self._position = Position(rank, sum(map(len, nodes)), arity=config.tree_arity)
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
            program = self._programs[key] = self._compile(task, request, choice)
        return program

    def task(self, request: Request, nbytes: int) -> Task:
        call, _, dtype, op, root, _, on_device = request
        algorithm = self.choose(request, nbytes).algorithm
        return Task(
            algorithm,
            self._position._replace(root=root or 0),
            op,
            BYTE if op is None else dtype,
            fingerprints.encode(call, op, dtype, root, algorithm.name, on_device),
            fingerprints.types_digest(op, dtype),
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
        chosen = self._choose_algorithm(request, nbytes)
        if not request.on_device:
            return chosen
        # A user's op may round otherwise on the host, and an all-to-all has no agreed length.
        is_short = (
            nbytes <= THROUGH_HOST_BYTES and not COLLECTIVES[request.collective].is_personalized
        )
        return chosen._replace(is_through_host=is_short and not isinstance(request.op, UserOp))

    def _choose_algorithm(self, request: Request, nbytes: int) -> Choice:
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

    def _compile(self, task: Task, request: Request, choice: Choice) -> AnyProgram:
        if request.on_device:
            return DeviceTask(task, choice.is_through_host)
        return assemble(task, choose_protocol(task, self._links, choice.adjustments), self._edges)
