"""`hpccoll tune`: measures which choices are fastest here, and writes a tuning file.

The command line is checked in full before MPI starts. The budget is then shared among collectives
and sizes. Every decision rests on numbers that all ranks share, so they all make the same calls.
"""

import argparse
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import hpccoll
from hpccoll import ProcessGroup
from hpccoll.arrays.dtypes import FLOAT32
from hpccoll.cli import argument_type, exiting_on
from hpccoll.cli.bench.trial import BENCHMARKS, Trial, Workload, slowest
from hpccoll.config.collective import config_from_environment
from hpccoll.config.files import check_writable, naming_source
from hpccoll.config.values import find_name, parse_seconds, parse_size
from hpccoll.errors import ConfigError, HpccollError
from hpccoll.native.layout import AS_FIRST
from hpccoll.planning import tuning_file
from hpccoll.planning.assembler import KIB, choose_protocol
from hpccoll.planning.planner import Request
from hpccoll.planning.tuning_file import Rule, Table, Tuning
from hpccoll.schedules import registry
from hpccoll.schedules.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    COLLECTIVES,
    REDUCE,
    REDUCE_SCATTER,
)
from hpccoll.schedules.hierarchical.levels import TWO_LEVEL_COLLECTIVES

if TYPE_CHECKING:
    from mpi4py import MPI

TUNABLE = [name for name in BENCHMARKS if name in COLLECTIVES]
USUAL = [
    each.name for each in (ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL)
]

# A timing stands for the sizes within this factor of its own.
REACH = 2
STEP = REACH * REACH
CROWDED_LOAD = 1.5  # for each core

Times: TypeAlias = NDArray[Any]  # by round, and then by size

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


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "tune",
        help="find the fastest choices for this machine",
        description="Time algorithms, protocols and segment sizes, and write a tuning file. "
        "Start it with mpiexec or srun, laid out as your program will be.",
    )
    parser.set_defaults(command=partial(_run, parser))
    add = parser.add_argument
    size, seconds = argument_type(parse_size), argument_type(parse_seconds)
    add("-o", "--output", default="tuning.json", metavar="FILE", help="(default: tuning.json)")
    add("--budget", type=seconds, default="60s", help="time to spend (default: 60s)")
    add(
        "--collectives",
        type=argument_type(_collectives),
        nargs="+",
        default=[USUAL],
        metavar="NAME",
        help=f"any of {', '.join(TUNABLE)} (default: {', '.join(USUAL)})",
    )
    add("-b", "--minbytes", type=size, default="16", help="smallest size (default: 16)")
    add("-e", "--maxbytes", type=size, default="16M", help="largest size (default: 16M)")


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    if options.budget == 0:
        parser.error("--budget must be a time above 0, such as 60s or 5min")
    if options.minbytes > options.maxbytes:
        parser.error(f"-b is {options.minbytes} bytes, more than -e, {options.maxbytes}")
    if not options.output.lower().endswith(".json"):
        parser.error(f"-o must name a .json file, not {options.output!r}")
    named = {name for names in options.collectives for name in names}
    options.collectives = [name for name in TUNABLE if name in named]
    with exiting_on(parser, HpccollError):
        world = hpccoll.init(_untuned_config())
    return _tune(world, options)


def _untuned_config() -> hpccoll.CollectiveConfig:
    """The environment's, less what would hide auto. Its tuning file may be the one to be made."""
    reset: dict[str, Any] = {"tuning_file": None, "tree_threshold_bytes": None}
    for collective in TWO_LEVEL_COLLECTIVES:
        reset |= {f"local_{collective}": "auto", f"global_{collective}": None}
    return dataclasses.replace(config_from_environment(with_layout=True), **reset)


def _collectives(text: str) -> list[str]:
    names = []
    for typed in text.strip(", ").split(","):
        name = find_name(typed, TUNABLE)
        if name is None:
            raise ValueError(f"{typed!r} is not one of {', '.join(TUNABLE)}")
        names.append(name)
    return names


class Case(NamedTuple):
    """What one rule is sought for."""

    collective: str
    sizes: Sequence[int]

    def bound(self, rule: Rule) -> Rule:
        if COLLECTIVES[self.collective].is_personalized:
            return rule
        [size] = self.sizes
        return rule._replace(from_bytes=size // REACH, below_bytes=size * REACH)

    def __str__(self) -> str:
        sizes = self.sizes[0] if len(self.sizes) == 1 else "all"
        return f"{self.collective:<14} {sizes:>10} bytes"


def _tune(world: ProcessGroup, options: argparse.Namespace) -> int:
    def say(line: str) -> None:
        if world.rank == 0:
            print(line, flush=True)

    setting = world._state.setting
    try:
        if world.size == 1:
            raise ConfigError("one rank has nothing to tune; start it with mpiexec or srun")
        _on_first_rank(world, lambda: _check_output(options.output))
        say(f"Tuning for {setting}, for up to {options.budget:g} s after compiling")
        if world.all_reduce(_is_crowded(world), "lor"):
            say("Warning: a node has more to run than it has cores, so timings may mislead")
        tuning = Tuning(setting, _find_rules(world, options, say))
        _on_first_rank(world, lambda: tuning_file.save(options.output, tuning))
    except (ConfigError, WrongResultError) as error:  # which all ranks raise
        if world.rank == 0:
            print(f"hpccoll tune: error: {error}", file=sys.stderr, flush=True)
        world.barrier()  # the launcher may end the job when any rank fails
        return 1
    count = sum(map(len, tuning.rules.values()))
    say(f"Wrote {count} rule(s). To use them, set HPCCOLL_TUNING_FILE={options.output}")
    return 0


def _is_crowded(world: ProcessGroup) -> bool:
    last_minutes_load, *_ = os.getloadavg()
    is_busy = last_minutes_load > CROWDED_LOAD * (os.cpu_count() or 1)
    return is_busy or world._state.topology.local.oversubscribed


def _find_rules(
    world: ProcessGroup, options: argparse.Namespace, say: Callable[[str], None]
) -> dict[str, list[Rule]]:
    for collective in options.collectives:
        Trial(world, Workload(collective), world.size)  # compiles, outside the budget
    cases = _cases(options)
    rules: dict[str, list[Rule]] = {collective: [] for collective in options.collectives}
    budget = Budget(world.comm, options.budget)
    for done, case in enumerate(cases):
        try:
            seconds = budget.left() * len(case.sizes) / sum(len(c.sizes) for c in cases[done:])
            rule, speedup = Search(world, case.collective, case.sizes, budget).run(seconds)
        except BudgetSpentError:
            if not done:
                raise ConfigError("the --budget ran out before anything was measured") from None
            say(f"The budget is spent, so {len(cases) - done} case(s) keep their defaults")
            break
        if rule != DEFAULT:
            rules[case.collective].append(case.bound(rule))
        gain = "" if rule == DEFAULT else f" ({speedup:.2f} times as fast)"
        say(f"[{done + 1:>2}/{len(cases)}] {case}: {rule}{gain}")
    return rules


def _cases(options: argparse.Namespace) -> list[Case]:
    """Short ones come first, and pass on the time that they do not need."""
    sizes = [max(options.minbytes, FLOAT32.itemsize)]
    while sizes[-1] * STEP <= options.maxbytes:
        sizes.append(sizes[-1] * STEP)
    unsized = [name for name in options.collectives if COLLECTIVES[name].is_personalized]
    sized = [name for name in options.collectives if name not in unsized]
    cases = [Case(name, [size]) for size in sizes for name in sized]
    return cases + [Case(name, sizes) for name in unsized]


def _check_output(path: str) -> None:
    with naming_source(path):
        check_writable(path)


def _on_first_rank(world: ProcessGroup, action: Callable[[], None]) -> None:
    failure = None
    if world.rank == 0:
        try:
            action()
        except ConfigError as error:
            failure = error
    if failure := world.broadcast_object(failure):
        raise failure


class BudgetSpentError(Exception):
    pass


class Budget:
    def __init__(self, comm: "MPI.Intracomm", seconds: float) -> None:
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
    """Finds the best rule: one choice at a time, then a final against the default."""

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
        has_later_segments = nbytes > protocol.channels * segment_bytes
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
