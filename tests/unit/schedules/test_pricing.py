"""The survey against the algorithms' closed forms, prices against the textbook, and auto."""

import subprocess
import sys

import pytest

from hpccoll.cli import main
from hpccoll.cli.explain import Ranking, equal_nodes
from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.cost import Link, Machine, price, survey
from hpccoll.schedules.hierarchical.levels import two_level
from hpccoll.schedules.registry import ALGORITHMS, find

ALPHA, BETA, GAMMA = 2e-6, 1e-9, 1e-10
FREE = Link(0, float("inf"))
MACHINE = Machine(FREE, Link(ALPHA, 1 / BETA), 1 / GAMMA)
WIRE_ONLY = Machine(FREE, Link(0, 1 / BETA), float("inf"))
SEGMENT = 1 << 16


def seconds(algorithm, nodes, nbytes=SEGMENT, machine=MACHINE):
    return price(survey(algorithm, nodes), nbytes, machine, SEGMENT, channels=2)


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=lambda each: f"{each.collective}-{each.name}")
@pytest.mark.parametrize("size", [2, 7, 16, 100, 300])
def test_a_few_ranks_show_what_the_closed_form_says(algorithm, size):
    surveyed = survey(algorithm._replace(complexity=None), equal_nodes(size, 1))
    expected = algorithm.complexity(size, 2)
    rounds = max(each.total() for each in surveyed.paths + surveyed.ranks)
    assert rounds == pytest.approx(expected.rounds, abs=2)
    assert surveyed.link_chunks / surveyed.chunk_count == pytest.approx(expected.traffic, rel=0.1)


@pytest.mark.parametrize(
    ("name", "rounds", "moved", "reduced"),
    [("ring", 14, 14 / 8, 7 / 8), ("recursive_doubling", 3, 3, 3), ("one_shot", 1, 7, 7)],
)
def test_one_segment_on_eight_nodes(name, rounds, moved, reduced):
    textbook = rounds * ALPHA + SEGMENT * (moved * BETA + reduced * GAMMA)
    assert seconds(find("all_reduce", name), equal_nodes(8, 1)) == pytest.approx(textbook)


def test_a_chain_pipelines_its_segments():
    found = seconds(find("broadcast", "ring"), equal_nodes(8, 1), 100 * SEGMENT, WIRE_ONLY)
    assert found == pytest.approx((6 + 100) * SEGMENT * BETA)


def test_the_ranks_of_a_node_share_its_link():
    nodes, doubling = equal_nodes(2, 8), find("all_reduce", "recursive_doubling")
    assert seconds(doubling, nodes, machine=WIRE_ONLY) == pytest.approx(8 * SEGMENT * BETA)
    for slices in (1, 4):
        layered = two_level("all_reduce", nodes, None, doubling, slices)
        assert seconds(layered, nodes, machine=WIRE_ONLY) == pytest.approx(SEGMENT * BETA)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_auto_spans_no_large_group(collective):
    for layout in ((33, 1), (5, 8), (40, 2)):
        ranking = Ranking(collective, *layout)
        for nbytes in (8, 2**16, 2**30):
            entries = ranking.entries(nbytes, Machine())
            (chosen,) = (entry for entry in entries if entry.is_auto)
            assert not chosen.is_barred
            assert any(entry.is_barred for entry in entries)


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("layout", [(6, 1), (100, 8), (256, 1)])
def test_auto_is_within_a_fifth_of_the_best_that_it_may_pick(collective, layout):
    ranking = Ranking(collective, *layout)
    for nbytes in (8, 2**12, 2**18, 2**30):
        allowed = [entry for entry in ranking.entries(nbytes, Machine()) if not entry.is_barred]
        (chosen,) = (entry for entry in allowed if entry.is_auto)
        assert chosen.seconds <= 1.2 * allowed[0].seconds, (nbytes, chosen, allowed[0])


def test_the_command_starts_no_mpi():
    program = """
import sys
from hpccoll.cli import main
main("explain all_reduce --nodes 64 --ranks-per-node 8 --bytes 64MiB --network-latency 5us".split())
assert not {"mpi4py.MPI", "numba"} & set(sys.modules)
"""
    text = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
    assert "Predicted, not measured" in text
    assert "latency 5 us" in text
    (chosen,) = (line for line in text.splitlines() if line.startswith("auto"))
    assert "rabenseifner between nodes" in chosen


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--nodes 0", "--nodes: must be from 1"),
        ("--nodes 1", "must be from 2"),
        ("--nodes 100000 --ranks-per-node 100", "not 10000000"),
        ("--bytes lots", "not a size"),
        ("--network-bandwidth 100Gb/s", "in bytes per second"),
        ("--local-bandwidth 100Gbps", "in bytes per second"),
        ("--network-bandwidth 0", "--network-bandwidth: must be from 1"),
        ("--local-latency nan", "not a time"),
    ],
)
def test_the_command_refuses_bad_input(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", "reduce", "--nodes", "2", "--bytes", "8", *arguments.split()])
    assert cause in capsys.readouterr().err
