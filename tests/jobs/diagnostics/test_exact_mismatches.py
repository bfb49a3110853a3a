"""Exact sums go by their own names in a mismatch, and a refused one takes its number."""

import pytest

import hpccoll
from hpccoll import GroupBrokenError, MismatchError, ProcessGroup
from support.jobs import assert_finished, in_job


def refused_then_sum(group):
    with pytest.raises(TypeError, match="must be real"):
        group.exact_sum(1j)
    group.exact_sum(1.0)


@in_job(2, check=assert_finished)
def test_a_mismatch_names_the_exact_calls():
    world = hpccoll.init()
    for odd, shown in [
        (lambda g: g.exact_dot(1.0, 1.0), "exact_dot()"),
        (refused_then_sum, "call 2"),
    ]:
        group = ProcessGroup(world.comm)
        call = odd if group.rank else lambda g: g.exact_sum(1.0)
        with pytest.raises(MismatchError) as caught:
            call(group)
        assert "exact_sum()" in str(caught.value)
        assert shown in str(caught.value) or "refused" in str(caught.value)
        with pytest.raises(GroupBrokenError):
            group.exact_sum(1.0)
        group.close()
