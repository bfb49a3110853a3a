"""The registry holds the public strategies, and the manual lists what the registry holds."""

import doctest
import re
from pathlib import Path

import pytest

from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.registry import ALGORITHMS, find, names, reproducible

MANUAL = Path(__file__).parents[3] / "docs" / "algorithms.md"


def test_names_are_the_public_strategies():
    assert {collective: names(collective) for collective in COLLECTIVES} == {
        "all_reduce": (
            "ring",
            "tree",
            "centralized",
            "recursive_doubling",
            "rabenseifner",
            "double_tree",
            "one_shot",
            "two_shot",
        ),
        "reduce": ("ring", "tree", "direct", "scatter_gather", "bruck"),
        "broadcast": ("ring", "tree", "direct", "bruck"),
        "all_gather": ("direct", "ring", "recursive_doubling", "bruck"),
        "gather": ("direct", "tree"),
        "scatter": ("direct", "tree"),
        "reduce_scatter": ("direct", "ring", "recursive_halving", "bruck"),
        "all_to_all": ("direct", "pairwise", "windowed"),
        "scan": ("ring", "recursive_doubling", "recursive_halving"),
        "exclusive_scan": ("ring", "recursive_doubling", "recursive_halving"),
    }


def test_every_entry_is_found_by_its_name():
    for algorithm in ALGORITHMS:
        assert find(algorithm.collective, algorithm.name) is algorithm


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(
        ValueError, match=r"^algorithm .* ring, tree, direct, scatter_gather, bruck, not 'two_shot'"
    ):
        find("reduce", "two_shot")


def test_an_unknown_collective_lists_the_choices():
    with pytest.raises(ValueError, match=r"^collective .* all_reduce, reduce, .*_scan, not 'x'"):
        names("x")


def test_reproducible_cannot_be_asked_for_by_name():
    with pytest.raises(ValueError, match="not 'reproducible'"):
        find("all_reduce", reproducible("all_reduce").name)


def test_reproducible_lists_its_collectives():
    with pytest.raises(ValueError, match="all_reduce, reduce, reduce_scatter, not 'scan'"):
        reproducible("scan")


def test_the_manual_has_a_row_for_each_entry():
    row = re.compile(rf"^\| `({'|'.join(COLLECTIVES)})` \| `(\w+)` \|.*\| (yes|no) \|$", re.M)
    assert row.findall(MANUAL.read_text(encoding="utf-8")) == [
        (entry.collective, entry.name, "yes" if entry.single_hop else "no") for entry in ALGORITHMS
    ]


def test_the_manuals_examples_print_what_it_shows():
    outcome = doctest.testfile(str(MANUAL), module_relative=False, encoding="utf-8")
    assert outcome.attempted > 0
    assert outcome.failed == 0
