"""Draws a program of collectives with one fault in it, and says what each call may return.

Calls pair up by their position, as in MPI. So when a rank skips one of two calls that look alike,
its second joins the others' first, and the right result of that is made from those very inputs.
Each call of a program has data of its own, so a result from any other pairing shows.
"""

import random
from typing import NamedTuple

import numpy as np

from hpccoll.schedules import registry
from support import layouts
from support.guards import guarded
from support.scenarios import ELEMENTWISE, JOINING, ON_ROWS, WITH_OP, WITH_ROOT, Scenario

COLLECTIVES = (*ELEMENTWISE, *ON_ROWS)
REPRODUCIBLE = ("all_reduce", "reduce", "reduce_scatter")
DTYPES = ("int32", "float32", "float64")
OPS = ("sum", "max")
DISTINCT_CALLS = 3  # few, so that calls repeat, which is when they take the fast path
MOST_CALLS = 8

# The collectives in which each argument can be wrong. A scatter takes its dtype from the root.
WRONG_ARGUMENTS = {
    "collective": COLLECTIVES,
    "count": COLLECTIVES,
    "row shape": tuple(name for name in ON_ROWS if name != "scatter"),
    "dtype": tuple(name for name in COLLECTIVES if name != "scatter"),
    "op": WITH_OP,
    "root": WITH_ROOT,
    "reproducible": REPRODUCIBLE,
    "algorithm": tuple(name for name in COLLECTIVES if len(registry.names(name)) > 1),
    "refused": COLLECTIVES,
}
SURVIVABLE = (*WRONG_ARGUMENTS, "skipped call", "extra call", "caught exception", "handler raises")
# In these, the other ranks get to finish.
EXITS = {"sys.exit(0)": 0, "sys.exit(1)": 1, "sys.exit(143)": 143, "handler exits": 143}
FATAL = ("kill", "uncaught exception", "os._exit(0)", *EXITS)
# These happen on one rank just before a step, and every call must still return the right result.
HARMLESS = (
    "slow rank",
    "forked child exits",
    "forked child raises",
    "multiprocessing child",
    "handlers make calls",
)
SIGNALLED = ("handler raises", "handler exits")  # at any moment up to the culprit's last step
LEAVING = ("caught exception", "handler raises", *FATAL)


class Step(NamedTuple):
    scenario: Scenario
    seed: int  # of its data
    reproducible: bool = False
    is_refused: bool = False

    def agrees_with(self, other):
        return not self.is_refused and self._replace(seed=0) == other._replace(seed=0)


class Case(NamedTuple):
    kind: str
    seed: int
    size: int
    links: str
    async_share: float
    culprit: int
    place: int
    usual: list[Step]
    odd: list[Step]  # the culprit's

    def steps_of(self, rank):
        return self.odd if rank == self.culprit else self.usual

    def right_result(self, rank, position):
        """Return what the call may return, or raise if it needs a call that was never made."""
        own, inputs = self.steps_of(rank)[position], []
        for peer in range(self.size):
            steps = self.steps_of(peer)
            is_matched = position < len(steps) and own.agrees_with(steps[position])
            is_needed = _needs_data(own.scenario, rank, peer, self.size)
            assert is_matched or not is_needed, f"it needs rank {peer}, which made no such call"
            inputs.append(own.scenario.x_of(peer, (steps[position] if is_matched else own).seed))
        return result_from(own.scenario, inputs, rank)

    def __str__(self):
        return (
            f"{self.kind!r} with seed {self.seed}: "
            f"rank {self.culprit} of {self.size}, at step {self.place}, over {self.links} links"
        )


def result_from(scenario, inputs, rank):
    """Return the scenario's reference result for these inputs, in place of its seeded ones."""

    class WithInputs(Scenario):
        def x_of(self, rank, seed):
            return inputs[rank]

    return WithInputs(*scenario).result_of(rank, len(inputs), seed=None)


def _needs_data(scenario, rank, peer, size):
    """Whether any element of `rank`'s result comes from `peer`: the others send only zeros."""
    probe = scenario._replace(op="sum")
    inputs = [np.full_like(probe.x_of(sender, 0), sender == peer) for sender in range(size)]
    return bool(np.any(result_from(probe, inputs, rank)))


def draw(kind, seed):
    """The same arguments give the same case, in any process."""
    dice = random.Random(f"{kind} {seed}")
    size = dice.randint(2, 4)
    links = dice.choice(["shared", "mpi", "mixed"][:size])
    # Calls of different collectives cannot agree by chance, so `agrees_with` is the whole truth.
    struck = dice.choice(WRONG_ARGUMENTS.get(kind, COLLECTIVES))
    unused, *others = dice.sample([name for name in COLLECTIVES if name != struck], DISTINCT_CALLS)
    victim = _exposed_to(kind, _draw_scenario(dice, struck, size), dice, size)
    repertoire = [victim, *(_draw_scenario(dice, name, size) for name in others)]
    scenarios = dice.choices(repertoire, [2, 1, 1], k=dice.randint(1, MOST_CALLS))
    place = dice.randrange(len(scenarios))
    scenarios[place] = victim
    usual = [Step(scenario, seed) for seed, scenario in enumerate(scenarios)]

    odd = usual.copy()
    if kind == "collective":
        odd[place] = Step(_draw_scenario(dice, unused, size), place)
    elif kind in WRONG_ARGUMENTS:
        odd[place] = _with_wrong(kind, usual[place], dice, size)
    elif kind == "skipped call":
        del odd[place]
    elif kind == "extra call":
        place = dice.randint(0, len(usual))
        odd.insert(place, Step(dice.choice(repertoire), len(usual)))
    elif kind in LEAVING:
        del odd[place:]
    async_share, culprit = dice.choice([0, 0.5, 1]), dice.randrange(size)
    return Case(kind, seed, size, links, async_share, culprit, place, usual, odd)


def _draw_scenario(dice, collective, size):
    most_rows = dice.choices([3, 300, 5000, 100_000], weights=[40, 30, 20, 10])[0]
    counts = tuple(dice.choice([0, most_rows, dice.randint(1, most_rows)]) for _ in range(size))
    return Scenario(
        collective,
        rows=dice.choice([counts, most_rows]),
        row_shape=dice.choice([(), (), (3,)]),
        dtype=dice.choice(DTYPES),
        op=dice.choice(OPS),
        root=dice.randrange(size),
        algorithm=dice.choice([None, dice.choice(registry.names(collective))]),
        learns_counts=dice.random() < 0.5,
        x_layout=dice.choice([guarded, guarded, layouts.strided]),
        out_layout=dice.choice([None, guarded]),
    )


def _exposed_to(kind, scenario, dice, size):
    """Return a scenario in which changing the argument is certain to be a disagreement."""
    if kind == "count":
        # Where ranks learn each other's counts, a different count is no fault.
        rows = scenario.rows
        if scenario.collective in ("scatter", "all_to_all") and isinstance(rows, int):
            rows = (rows,) * size
        return scenario._replace(rows=rows, learns_counts=False)
    if kind == "algorithm":  # the name that auto would choose agrees with None
        return scenario._replace(algorithm=dice.choice(registry.names(scenario.collective)))
    if kind == "reproducible":
        return scenario._replace(algorithm=None)
    return scenario


def _with_wrong(kind, step, dice, size):
    scenario = step.scenario

    def another(field, choices):
        value = dice.choice([each for each in choices if each != getattr(scenario, field)])
        return step._replace(scenario=scenario._replace(**{field: value}))

    if kind == "reproducible":
        return step._replace(reproducible=True)
    if kind == "refused":
        return step._replace(is_refused=True)
    if kind == "count":
        return another("rows", _other_rows(scenario))
    if kind == "row shape":
        return another("row_shape", [(), (2,), (3,)])
    algorithms = registry.names(scenario.collective)
    return another(kind, {"dtype": DTYPES, "op": OPS, "root": range(size)}.get(kind, algorithms))


def _other_rows(scenario):
    rows = scenario.rows
    if isinstance(rows, int):
        return [0, rows - 1, rows + 1, rows + 50_000]
    choices = [tuple(count + more for count in rows) for more in (1, 50_000)]
    if scenario.collective in (*JOINING, "scatter", "reduce_scatter"):
        choices.append(rows[::-1])  # the same total
    return choices
