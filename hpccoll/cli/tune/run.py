"""Shares the budget among collectives and sizes, shows progress, and writes the file."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hpccoll import ProcessGroup
from hpccoll.arrays.dtypes import FLOAT32
from hpccoll.cli.bench.trial import Trial, Workload
from hpccoll.cli.tune.search import DEFAULT, Budget, BudgetSpentError, Search, WrongResultError
from hpccoll.config.document import naming_source
from hpccoll.config.files import check_writable
from hpccoll.errors import ConfigError
from hpccoll.planning import tuning_file
from hpccoll.planning.tuning_file import Rule, Tuning
from hpccoll.schedules.collectives import COLLECTIVES

# A timing stands for the sizes within this factor of its own.
REACH = 2
STEP = REACH * REACH
CROWDED_LOAD = 1.5  # for each core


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


def run(world: ProcessGroup, options: argparse.Namespace) -> int:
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
