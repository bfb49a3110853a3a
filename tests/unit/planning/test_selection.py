"""What auto chooses for each placement is an algorithm that is right for that placement."""

import pytest

from hpccoll.cli.explain import equal_nodes, float32_task, protocol_on
from hpccoll.config import CollectiveConfig
from hpccoll.native.layout import STAGING_BYTES, Opcode, Place
from hpccoll.planning.assembler import assemble
from hpccoll.planning.selection import Selector
from hpccoll.schedules.steps import Position
from hpccoll.schedules.verifier import verify

PLACEMENTS = {
    "blocks": equal_nodes(5, 4),
    "uneven": ((0, 1, 2, 3, 4, 5), (6,), (7, 8, 9)),
    "round_robin": ((0, 3, 6, 9), (1, 4, 7), (2, 5, 8)),
    "scattered": ((0, 2, 4), (1, 3, 6), (5, 7, 9), (8, 10, 12), (11, 13)),
}


def choose(collective, nodes, nbytes):
    return Selector(CollectiveConfig(), nodes).select(collective, nbytes, on_device=False)


@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter", "scan", "exclusive_scan"])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_the_choice_is_proved(collective, placement):
    nodes = PLACEMENTS[placement]
    for nbytes in (8, 2**15, 2**22, 2**30):
        verify(choose(collective, nodes, nbytes), size=sum(map(len, nodes)))


@pytest.mark.parametrize(
    ("collective", "placement", "has_two_levels"),
    [
        ("all_gather", "round_robin", True),
        ("all_gather", "scattered", False),
        ("scan", "uneven", True),
        ("scan", "round_robin", False),
    ],
)
def test_a_placement_that_does_not_suit_two_levels_runs_flat(collective, placement, has_two_levels):
    assert (choose(collective, PLACEMENTS[placement], 8).name == "two_level") == has_two_levels


def test_one_small_node_does_not_give_a_short_all_gather_a_round_for_each_rank():
    nodes = (*equal_nodes(15, 64), (960,))
    schedule = choose("all_gather", nodes, 2**20).schedule(Position(0, 961))
    assert len(list(schedule.rounds)) < len(nodes)


@pytest.mark.parametrize("collective", ["reduce_scatter", "all_to_all"])
@pytest.mark.parametrize("layout", [(4, 3), (2, 17), (3, 40), (4, 200)], ids=str)
def test_what_a_rank_deals_to_its_node_fits_a_staging(collective, layout):
    nodes = equal_nodes(*layout)
    task = float32_task(choose(collective, nodes, 2**30), Position(0, layout[0] * layout[1]))
    program = assemble(task, protocol_on(nodes, task), {peer: peer for peer in nodes[0][1:]})
    sends = [each for each in program.instructions if each.opcode == Opcode.SHARED_SEND]
    bundles = [each.end_chunk - each.first_chunk for each in sends if each.place == Place.BUNDLE]
    assert max(bundles, default=0) <= STAGING_BYTES
    pieces = 1 + max(each.piece for each in sends)
    assert pieces * protocol_on(nodes, task).segment_elements * task.dtype.itemsize <= STAGING_BYTES
