"""Goes round many comparisons until time is up, so that each meets every state of the machine."""

import argparse
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from speedups import FEWEST_SAMPLES, Samples, Series, append_samples, new_samples, tables_by_size

from hpccoll import ProcessGroup
from hpccoll.bootstrap.launchers import library_name
from hpccoll.cli.bench.trial import Contender, Trial, Workload, slowest
from hpccoll.config.values import parse_size

SAMPLES_PER_VISIT = 4


class Comparison(NamedTuple):
    case: str
    size: str
    trial: Trial
    peers: list[Contender]


def new_parser(description: str, cases: Iterable[str], seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--cases", nargs="+", choices=cases, default=list(cases))
    add("--seconds", type=float, default=seconds, help="how long to keep sampling")
    add("--by-distance", action="store_true", help="split by near and far cores")
    add("--save", type=Path, metavar="FILE", help="append the samples to it, as lines of JSON")
    return parser


def checked_trial(group: ProcessGroup, workload: Workload, size: str) -> Trial:
    trial = Trial(group, workload, parse_size(size) // workload.dtype.itemsize)
    check(trial, trial.ours, f"hpccoll's {workload.collective}")
    return trial


def check(trial: Trial, contender: Contender, name: str) -> None:
    if wrong := trial.count_wrong(contender):
        raise SystemExit(f"{name} of {trial.nbytes} bytes has {wrong} wrong elements")


def compare(
    world: ProcessGroup, comparisons: list[Comparison], options: argparse.Namespace
) -> Samples:
    samples = _measure(world, comparisons, options)
    if world.rank == 0:
        print("Speed-up (hpccoll's microseconds)", tables_by_size(samples), sep="\n\n", flush=True)
        if options.save:
            append_samples(samples, options.save)
    return samples


def _measure(
    world: ProcessGroup, comparisons: list[Comparison], options: argparse.Namespace
) -> Samples:
    distance: Callable[[], str] = lambda: "any"  # noqa: E731
    distances = ["any"]
    if options.by_distance:
        from core_distance import CoreDistance

        distance, distances = CoreDistance(world).name, ["near", "far"]

    samples, library = new_samples(), library_name()
    for each in comparisons:
        for cores in distances:  # so that a size which gets no sample shows as missing
            samples[Series(each.case, library, world.size, cores)][each.size] = []

    deadline = time.monotonic() + options.seconds
    taken = 0
    while world.broadcast(time.monotonic() < deadline) or taken < FEWEST_SAMPLES:
        for case, size, trial, peers in comparisons:
            contenders = [trial.ours, *peers]
            for contender in contenders:
                trial.sample(contender, 0)  # brings the buffers back into the cache
            for root in range(taken, taken + SAMPLES_PER_VISIT):
                cores = distance()
                seconds = [trial.sample(contender, root) for contender in contenders]
                if distance() == cores:
                    series = Series(case, library, world.size, cores)
                    samples[series][size].append(slowest(world.comm, seconds).tolist())
        taken += SAMPLES_PER_VISIT
    return samples
