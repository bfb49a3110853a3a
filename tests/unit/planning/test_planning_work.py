"""Planning one rank's call takes work in proportion to the group at most. Lines are counted."""

import gc
import sys

import pytest

from hpccoll.cli.explain import equal_nodes, float32_task, protocol_on
from hpccoll.config import CollectiveConfig
from hpccoll.planning.assembler import assemble
from hpccoll.planning.selection import Selector
from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.steps import Position

RANKS = 4000
MOST_LINES_PER_RANK = {"all_to_all": 120}  # it has two messages for each
OTHERS_MOST_LINES_PER_RANK = 20


def plan(collective, nodes):
    algorithm = Selector(CollectiveConfig(), nodes).select(collective, 2**26, on_device=False)
    task = float32_task(algorithm, Position(0, sum(map(len, nodes))))
    return assemble(task, protocol_on(nodes, task), {peer: peer for peer in nodes[0][1:]})


def lines_run_by(function):
    lines = 0

    def count(staging, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        function()
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize("ranks_per_node", [1, 8])
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_planning_is_linear(collective, ranks_per_node):
    nodes = equal_nodes(RANKS // ranks_per_node, ranks_per_node)
    plan(collective, nodes)  # loads the kernels
    most = RANKS * MOST_LINES_PER_RANK.get(collective, OTHERS_MOST_LINES_PER_RANK)
    assert 0 < lines_run_by(lambda: plan(collective, nodes)) < most
    assert gc.isenabled()
