"""Finds the best rule for one collective: one choice at a time, then a final against the default.

Every decision rests on numbers that all ranks share, so they all make the same calls.

Each array of timings is indexed by round and then by size.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from hpccoll import ProcessGroup
from hpccoll.arrays.dtypes import FLOAT32
from hpccoll.cli.bench.trial import Trial, Workload, slowest
from hpccoll.errors import HpccollError
from hpccoll.native.layout import AS_FIRST
from hpccoll.planning.protocol import KIB, choose_protocol
from hpccoll.planning.request import Request
from hpccoll.planning.tuning_file import Rule, Table
from hpccoll.schedules import registry
from hpccoll.schedules.collectives import COLLECTIVES

Times: TypeAlias = NDArray[Any]

CLEAR_SPEEDUP = 1.1
SHARE_OF_ROUNDS_TO_WIN = 0.8
WORST_SPEEDUP_AT_ANY_SIZE = 0.95
FEWEST_ROUNDS = 7

DEFAULT = Rule()
OPTIONS: dict[str, Sequence[Any]] = {
    "segment_bytes": [size * KIB for size in (16, 32, 64, 128, 256, 512, 1024, 2048)],
    "single_copy": [False, True],
    "streaming_stores": [False, True],
}
HEATS = 1 + len(OPTIONS)  # the first is between algorithms
FEWEST_ROUNDS_IN_A_HEAT = 3
MOST_ROUNDS = 25
SPEEDUP_TO_LEAD = 1.03


class BudgetSpentError(Exception):
    pass


class Budget:
    def __init__(self, comm: MPI.Intracomm, seconds: float) -> None:
        comm.Barrier()
        self._comm = comm
        self._end = time.monotonic() + seconds

    def left(self) -> float:
        """Collective. Return the seconds left, or raise if there are none."""
        seconds: float = self._comm.bcast(self._end - time.monotonic())
        if seconds <= 0:
            raise BudgetSpentError
        return seconds


def speedup(default: Times, candidate: Times) -> float:
    """Return the geometric mean, over the sizes, of the ratio of the medians."""
    return float(np.exp(np.log(_speedups(default, candidate)).mean()))


def clearly_wins(default: Times, candidate: Times) -> bool:
    if len(default) < FEWEST_ROUNDS:
        return False
    rounds_won = np.log(default / candidate).mean(axis=1) > 0
    return bool(
        speedup(default, candidate) >= CLEAR_SPEEDUP
        and rounds_won.mean() >= SHARE_OF_ROUNDS_TO_WIN
        and _speedups(default, candidate).min() >= WORST_SPEEDUP_AT_ANY_SIZE
    )


def _speedups(default: Times, candidate: Times) -> Any:
    return np.median(default, axis=0) / np.median(candidate, axis=0)


class WrongResultError(HpccollError):
    pass


class Outcome(NamedTuple):
    rule: Rule = DEFAULT
    speedup: float = 1.0


class Search:
    def __init__(
        self, group: ProcessGroup, collective: str, sizes: Sequence[int], budget: Budget
    ) -> None:
        self._group = group
        self._collective = collective
        self._budget = budget
        self._follow(DEFAULT)
        self._trials = []
        for nbytes in sizes:
            budget.left()
            self._trials.append(Trial(group, Workload(collective), nbytes // FLOAT32.itemsize))

    def run(self, seconds: float) -> Outcome:
        """Aim to take `seconds`, and take more only for the fewest rounds that mean anything."""
        share = seconds / (HEATS + 1)
        self._check(DEFAULT)
        leader = self._heat(DEFAULT, [*map(Rule, registry.names(self._collective))], share)
        for field, options in OPTIONS.items():
            adjusted = (leader.adjustments._replace(**{field: option}) for option in options)
            rivals = [leader._replace(adjustments=each) for each in adjusted]
            leader = self._heat(leader, rivals, share)
        if leader == DEFAULT:
            return Outcome()
        self._check(leader)
        # The best of many noisy timings flatters its owner, so the final takes fresh ones.
        default, candidate = self._race([DEFAULT, leader], FEWEST_ROUNDS, share)
        if not clearly_wins(default, candidate):
            return Outcome()
        return Outcome(leader, speedup(default, candidate))

    def _heat(self, leader: Rule, rivals: Sequence[Rule], seconds: float) -> Rule:
        by_effect: dict[object, Rule] = {}
        for rule in (leader, *rivals):
            by_effect.setdefault(self._effect(rule), rule)
        # Nodes with unlike CPUs may differ on which rules are alike.
        rules: list[Rule] = self._group.comm.bcast(list(by_effect.values()))
        if len(rules) == 1:
            return leader
        times = self._race(rules, FEWEST_ROUNDS_IN_A_HEAT, seconds)
        speedups = [speedup(times[0], each) for each in times]
        return rules[int(np.argmax(speedups))] if max(speedups) >= SPEEDUP_TO_LEAD else leader

    def _effect(self, rule: Rule) -> object:
        """Return what the rule comes to at the longest size, so that equal ones are timed once."""
        self._follow(rule)
        group, collective = self._group._state, COLLECTIVES[self._collective]
        nbytes = self._trials[-1].nbytes
        op = "sum" if collective.has_op else None
        request = Request(collective.name, collective.name, FLOAT32, op)
        task = group.planner.task(request, collective.agreed_bytes(nbytes))
        protocol = choose_protocol(task, group.endpoint.links, rule.adjustments)
        segment_bytes = min(protocol.segment_elements * task.dtype.itemsize, nbytes)
        thresholds = protocol.single_copy_from, protocol.stream_from, protocol.stream_output_from
        is_reached = tuple(nbytes >= threshold for threshold in thresholds)
        has_later_segments = nbytes > protocol.lanes * segment_bytes
        later_elements = protocol.later_elements if has_later_segments else AS_FIRST
        return task.algorithm, segment_bytes, later_elements, is_reached

    def _race(self, rules: Sequence[Rule], fewest_rounds: int, seconds: float) -> list[Times]:
        """Time the rules in turn, so that a slow spell of the machine falls on all alike."""
        until = self._budget.left() - seconds
        rounds = []
        for number in range(MOST_ROUNDS):
            if number >= fewest_rounds and self._budget.left() <= until:
                break
            times = np.empty((len(rules), len(self._trials)))
            for index in np.roll(range(len(rules)), number):
                times[index] = self._sample(rules[index], root=number)
            rounds.append(times)
        return list(slowest(self._group.comm, rounds).swapaxes(0, 1))

    def _sample(self, rule: Rule, root: int) -> list[float]:
        self._follow(rule)
        seconds = []
        for trial in self._trials:
            self._budget.left()
            trial.sample(trial.ours, root)  # plans the call, which later ones need not do
            seconds.append(trial.sample(trial.ours, root))
        return seconds

    def _check(self, rule: Rule) -> None:
        self._follow(rule)
        for trial in self._trials:
            self._budget.left()
            if wrong := trial.count_wrong(trial.ours):
                call = f"{self._collective} of {trial.nbytes} bytes ({rule})"
                raise WrongResultError(f"{call} gave {wrong} wrong elements")

    def _follow(self, rule: Rule) -> None:
        group_state = self._group._state
        group_state.retune(Table({self._collective: [rule]}))
