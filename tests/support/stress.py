"""A seeded mix of blocking and async calls on overlapping groups, checked against NumPy."""

import contextlib
import random
import time

from hpccoll.schedules import registry
from support import layouts
from support.guards import guarded
from support.scenarios import ELEMENTWISE, ON_ROWS, Scenario, Trial

MOST_UNFINISHED = 12
LAYOUTS = (guarded, guarded, guarded, layouts.strided, layouts.byte_swapped)


def stress(world, calls, seed):
    shared = random.Random(seed)  # every rank draws the same from this one
    own = random.Random(f"{seed} on rank {world.rank}")
    rank, unfinished = world.rank, []
    splits = [(0, -rank), (rank % 2, rank), (rank // 2, rank), (0 if rank else None, rank)]
    with contextlib.ExitStack() as stack:
        children = [world.split(color, key) for color, key in splits]
        groups = [world, *(child and stack.enter_context(child) for child in children)]
        for number in range(calls):
            group, call_seed = shared.choice(groups), shared.random()
            if group is None:
                continue
            scenario = _draw(random.Random(call_seed), own, group.size)
            trial = Trial(group, scenario, seed=number % 3)
            if own.random() < 0.02:
                time.sleep(own.uniform(0, 0.003))
            if own.random() < 0.5:
                trial.verify(trial.call())
            else:
                unfinished.append((trial, trial.call(async_op=True)))
            if unfinished and own.random() < 0.2:
                own.choice(unfinished)[1].done()
            while len(unfinished) > own.randint(0, MOST_UNFINISHED):
                trial, work = unfinished.pop(own.randrange(len(unfinished)))
                trial.verify(work.wait())
        for trial, work in unfinished:
            trial.verify(work.wait())


def _draw(shared, own, size):
    collective = shared.choice([*ELEMENTWISE, *ON_ROWS])
    most_rows = shared.choices([3, 300, 5000, 100_000], weights=[50, 35, 13, 2])[0]
    counts = tuple(shared.choice([0, most_rows, shared.randint(0, most_rows)]) for _ in range(size))
    return Scenario(
        collective,
        rows=shared.choice([counts, counts[0]]),
        row_shape=shared.choice([(), (), (3,)]),
        dtype=shared.choice(["int32", "int32", "uint8", "float64", "float16"]),
        op=shared.choice(["sum", "sum", "max"]),
        root=shared.randrange(size),
        algorithm=shared.choice([None, shared.choice(registry.names(collective))]),
        learns_counts=shared.random() < 0.5,
        x_layout=own.choice(LAYOUTS),
        out_layout=own.choice([None, *LAYOUTS]),
    )
