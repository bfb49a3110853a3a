"""The algorithms for large groups, on small ones whose ranks are placed on nodes in every way."""

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI

from hpccoll.planning.selection import Levels, relay_count
from hpccoll.schedules import registry
from hpccoll.schedules.algorithms import bruck, direct
from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.hierarchical.levels import is_in_rank_order
from hpccoll.schedules.registry import find, names
from support import limits
from support.calls import assert_equal
from support.scenarios import SCANS, Scenario, Trial, play, uneven

SIZE = MPI.COMM_WORLD.size
pytestmark = [
    pytest.mark.mpi,
    pytest.mark.skipif(SIZE < 3, reason="two levels need two nodes, one of two ranks"),
]

FIRST_RANK_ON_NODE = {
    "pairs": lambda rank: rank - rank % 2,
    "round_robin": lambda rank: rank % 2,
    "one_apart": lambda rank: min(rank, 1),
}
LONG_ROWS = limits.MANY_SEGMENTS_BYTES // 4


@pytest.fixture(scope="module", params=FIRST_RANK_ON_NODE)
def placed(request, new_group):
    first = FIRST_RANK_ON_NODE[request.param]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hpccoll.bootstrap.setup._first_rank_on_node", lambda comm: first(comm.rank))
        group = new_group()
    with group:
        yield group


@pytest.fixture
def two_levels(placed, monkeypatch):
    """Give names to a collective's two-level forms, which otherwise only auto can choose."""
    nodes = placed._state.topology.nodes
    composed = {}
    monkeypatch.setattr(registry, "find", lambda *key: composed.get(key) or find(*key))

    def names_of(collective):
        forms = scans(collective, nodes) if collective in SCANS else on_blocks(collective, nodes)
        named = {(collective, str(levels)): levels.compose(nodes) for levels in forms}
        composed.update(named)
        return [name for _, name in named]

    return names_of


def on_blocks(collective, nodes):
    smallest = min(map(len, nodes))
    yield Levels(
        COLLECTIVES[collective], None, None, relay_count(COLLECTIVES[collective], SIZE, smallest)
    )
    for index, name in enumerate(names(collective)):
        yield Levels(
            COLLECTIVES[collective], None, find(collective, name), smallest if index % 2 else 1
        )


def scans(collective, nodes):
    for name in names("scan") if is_in_rank_order(nodes) else ():
        yield Levels(COLLECTIVES[collective], find("scan", name), find("scan", name))


def play_each(group, scenario, algorithms):
    """Work out the expected result once, since that costs more than the calls do."""
    trial = Trial(group, scenario)
    target = trial.x if trial.out is None else trial.out
    before = target.copy()
    for algorithm in algorithms:
        target[...] = before
        trial.scenario = scenario._replace(algorithm=algorithm)  # names it in a failure
        trial.verify(trial.call(algorithm=algorithm))


@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter"])
def test_blocks_of_any_lengths(placed, two_levels, collective):
    one_long = tuple(LONG_ROWS if rank == 1 else 5 * rank for rank in range(SIZE))
    algorithms = (None, *two_levels(collective))
    for rows in (0, uneven(SIZE), uneven(SIZE, 9000), one_long):
        play_each(placed, Scenario(collective, rows), algorithms)


@pytest.mark.parametrize("collective", SCANS)
def test_scans(placed, two_levels, collective):
    algorithms = (None, *two_levels(collective))
    for rows in (0, 1, 700, LONG_ROWS):
        out_layout = None if rows > 1 else np.copy
        play_each(placed, Scenario(collective, rows, out_layout=out_layout), algorithms)


@pytest.mark.parametrize(("dtype", "big"), [(np.float16, 2048), (ml_dtypes.bfloat16, 256)])
def test_half_types_are_rounded_once(placed, two_levels, dtype, big):
    """A partial sum in the half type would lose each 1 that it adds to `big`."""
    contributions = np.array([big] + [1] * (SIZE - 1), np.float32)
    x = np.full(40 * SIZE, contributions[placed.rank], dtype)

    def expected(ranks, count, divisor=1):
        return np.full(count, contributions[:ranks].sum() / divisor).astype(dtype)

    for algorithm in two_levels("reduce_scatter"):
        result = placed.reduce_scatter(x, "mean", algorithm=algorithm)
        assert_equal(result, expected(SIZE, 40, divisor=SIZE))
    for exclusive, collective in enumerate(SCANS):
        for algorithm in two_levels(collective):
            result = placed.scan(x.copy(), exclusive=bool(exclusive), algorithm=algorithm)
            assert_equal(result, expected(placed.rank + 1 - exclusive, x.size))


def test_an_all_to_all_of_several_windows(placed, monkeypatch):
    monkeypatch.setattr(direct, "WINDOW", 2 if SIZE < 5 else 3)
    for rows in (1, uneven(SIZE)):
        play(placed, Scenario("all_to_all", rows, algorithm="windowed"))
    one_long = tuple(LONG_ROWS if rank == 1 else 9000 * rank for rank in range(SIZE))
    play(placed, Scenario("all_to_all", one_long, algorithm="windowed"), times=1)


@pytest.mark.parametrize("collective", ["reduce", "broadcast"])
def test_teams_of_several_ranks(placed, monkeypatch, collective):
    monkeypatch.setattr(bruck, "MOST_TEAMS", 1 if SIZE < 5 else 2)
    for root, rows in enumerate((1, 1000, LONG_ROWS)):
        play(placed, Scenario(collective, rows, root=root, algorithm="bruck"), times=1)
