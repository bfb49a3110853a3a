"""Any collective as data, with its arguments and the result that NumPy expects.

A scenario is set up apart from being run, so it serves blocking calls, `async_op` and plans alike.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from kernel_support.reference import expected_result
from support.calls import assert_equal, contribution
from support.guards import assert_guards_intact, guarded

JOINING = ("all_gather", "gather")
ON_ROWS = (*JOINING, "scatter", "reduce_scatter", "all_to_all")
SCANS = ("scan", "exclusive_scan")
ELEMENTWISE = ("all_reduce", "reduce", "broadcast", *SCANS)
WITH_OP = ("all_reduce", "reduce", "reduce_scatter", *SCANS)
WITH_ROOT = ("reduce", "broadcast", "gather", "scatter")


class Scenario(NamedTuple):
    collective: str
    rows: int | tuple[int, ...]  # of each rank's x, or counts to pass
    row_shape: tuple[int, ...] = ()
    dtype: object = "int32"
    op: str = "sum"
    root: int = 0
    algorithm: str | None = None
    learns_counts: bool = False  # where ranks can, they find out each other's counts
    # These may differ between ranks.
    x_layout: Callable = guarded
    out_layout: Callable | None = guarded  # None passes no `out`

    def rows_sent(self, rank, size):
        """Return the rows of each block that `rank` deals out."""
        if isinstance(self.rows, int):
            return [len(part) for part in np.array_split(np.empty((self.rows, 0)), size)]
        # Rotated, so that what a rank sends to a peer differs from what it gets back.
        shift = 2 * rank if self.collective == "all_to_all" else 0
        return [self.rows[(peer + shift) % size] for peer in range(size)]

    def x_of(self, rank, seed):
        rows = self.rows
        if not isinstance(rows, int):
            rows = rows[rank] if self.collective in JOINING else sum(rows)
        return contribution(rank, (rows, *self.row_shape), self.dtype, seed)

    def result_of(self, rank, size, seed):
        collective, inputs = self.collective, [self.x_of(peer, seed) for peer in range(size)]

        def block(array, sender):
            return np.split(array, np.cumsum(self.rows_sent(sender, size)))[rank]

        if collective in ("reduce", "gather") and rank != self.root:
            return None
        if collective in JOINING:
            return np.concatenate(inputs)
        if collective == "all_to_all":
            return np.concatenate([block(x, sender) for sender, x in enumerate(inputs)])
        if collective in ("broadcast", "scatter"):
            whole = inputs[self.root]
        elif collective == "exclusive_scan" and rank == 0:
            whole = np.full_like(inputs[0], identity(self.op, inputs[0].dtype))
        else:
            ranks = {"scan": rank + 1, "exclusive_scan": rank}.get(collective, size)
            whole = reduced(self.op, inputs[:ranks])
        return block(whole, self.root) if collective in ON_ROWS else whole

    def keywords(self, rank, size):
        collective = self.collective
        keywords = {"algorithm": self.algorithm}
        if collective in WITH_OP:
            keywords["op"] = self.op
        if collective in WITH_ROOT:
            keywords["root"] = self.root
        if collective == "exclusive_scan":
            keywords["exclusive"] = True
        if collective not in ON_ROWS or isinstance(self.rows, int):
            return keywords
        if collective != "all_to_all":
            is_auto = self.learns_counts and collective in JOINING
            return keywords | {"counts": "auto" if is_auto else self.rows}
        received = [self.rows_sent(sender, size)[rank] for sender in range(size)]
        return keywords | {
            "send_counts": self.rows_sent(rank, size),
            "recv_counts": None if self.learns_counts else received,
        }


def reduced(op, arrays):
    case = SimpleNamespace(op=op, target=arrays[0].dtype)
    flat = [array.ravel() for array in arrays]
    return expected_result(case, flat, len(arrays)).reshape(arrays[0].shape)


def identity(op, dtype):
    if dtype.kind == "b":
        return op in ("prod", "land", "band", "min")
    if op in ("min", "max"):
        limits = np.iinfo(dtype) if dtype.kind in "iu" else SimpleNamespace(min=-np.inf, max=np.inf)
        return limits.max if op == "min" else limits.min
    return ~dtype.type(0) if op == "band" else int(op in ("prod", "land"))


class Trial:
    """One rank's arrays for a scenario."""

    def __init__(self, group, scenario, seed=0):
        self.group, self.scenario, self.seed = group, scenario, seed
        self.name = scenario.collective.removeprefix("exclusive_")
        self.keywords = scenario.keywords(group.rank, group.size)
        self.expected = scenario.result_of(group.rank, group.size, seed)
        self.x = self.out = None
        if self.name != "scatter" or group.rank == scenario.root:
            self.x = scenario.x_layout(scenario.x_of(group.rank, seed))
        if scenario.out_layout and self.expected is not None and self.name != "broadcast":
            self.out = self.keywords["out"] = scenario.out_layout(np.ones_like(self.expected))

    def call(self, **more):
        return getattr(self.group, self.name)(self.x, **self.keywords | more)

    def plan(self):
        return self.group.plan(self.name, self.x, **self.keywords)

    def refill(self, seed):
        self.seed = seed
        self.expected = self.scenario.result_of(self.group.rank, self.group.size, seed)
        if self.x is not None:
            self.x[...] = self.scenario.x_of(self.group.rank, seed)

    def verify(self, result):
        try:
            self._verify(result)
        except AssertionError as error:
            error.add_note(f"with seed {self.seed} in {self.scenario}")
            raise

    def _verify(self, result):
        assert_guards_intact(self.x, self.out)
        if self.expected is None:
            assert result is None
        else:
            if self.out is not None or self.name not in ON_ROWS:
                assert result is (self.x if self.out is None else self.out)
            elif isinstance(result, np.ndarray):
                assert result.dtype == self.expected.dtype
            assert_equal(np.asarray(result), self.expected)
        if self.x is not None and result is not self.x:
            assert_equal(np.asarray(self.x), self.scenario.x_of(self.group.rank, self.seed))


def play(group, scenario, times=2):
    """The general path runs the first call, and a fast path may run the others."""
    for seed in range(times):
        trial = Trial(group, scenario, seed)
        trial.verify(trial.call())


def uneven(size, scale=1):
    """Return counts that all differ, one of them zero if there are three ranks or more."""
    return tuple(0 if rank == 2 else (3 * rank + 2) * scale + 1 for rank in range(size))
