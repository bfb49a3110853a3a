"""What follows from each collective's record."""

import pytest

from hpccoll.schedules.collectives import COLLECTIVES


@pytest.mark.parametrize(
    ("fact", "names"),
    [
        ("has_op", "all_reduce reduce reduce_scatter scan exclusive_scan"),
        ("has_root", "reduce broadcast gather scatter"),
        ("has_counts", "all_gather gather scatter reduce_scatter all_to_all"),
        ("is_scan", "scan exclusive_scan"),
        ("is_personalized", "all_to_all"),
        ("synchronises", "all_reduce all_gather reduce_scatter all_to_all"),
    ],
)
def test_which_collectives_a_fact_holds_for(fact, names):
    assert [name for name, each in COLLECTIVES.items() if getattr(each, fact)] == names.split()
