"""A user's op that raises breaks the group, and no rank returns a wrong result."""

import pytest

import hpccoll
from hpccoll import CollectiveConfig, GroupBrokenError, ProcessGroup
from support.jobs import assert_finished, run_function

RANKS = 3
LONG = 100_000
POISON, DIVIDES_BY_ZERO = -1000, 1000


def fragile_sum(a, b):
    if min(a, b) == POISON:
        raise ValueError("poisoned")
    return (a + b) * ((max(a, b) - DIVIDES_BY_ZERO) // (max(a, b) - DIVIDES_BY_ZERO))


# Each comes with its length.
CALLS = [
    (lambda g, x, op: g.all_reduce(x, op), 5),
    (lambda g, x, op: g.all_reduce(x, op), LONG),
    (lambda g, x, op: g.all_reduce(x, op, algorithm="ring", async_op=True).wait(), LONG),
    (lambda g, x, op: g.all_reduce_many([x], op), 5),
    (lambda g, x, op: g.reduce_scatter(x, op), LONG),
    (lambda g, x, op: g.scan(x, op), 5),
]


def fail_in_every_call():
    world, op = hpccoll.init(), hpccoll.reduction(fragile_sum)
    for index, (call, count) in enumerate(CALLS * 2):
        config = CollectiveConfig(timeout=30, shared_memory=index < len(CALLS))
        group = ProcessGroup(world.comm, config)
        x = group.empty(count, "int64")
        for _ in range(2 * (index % 3 != 0)):  # a repeated call takes the compiled entry
            x[...] = 1
            call(group, x, op)
        x[...] = 1
        if group.rank == RANKS - 1:
            x[-1] = DIVIDES_BY_ZERO if index % 2 else POISON
        result = None
        with pytest.raises(GroupBrokenError, match=r"op's function raised .* rank \d in call"):  # noqa: PT012
            result = call(group, x, op)
            group.barrier()
        if result is not None:  # only a share that the bad element has no part in
            assert group.rank != RANKS - 1
            assert result.shape != x.shape or (result == group.rank + 1).all()
            assert result.shape == x.shape or (result == RANKS).all()
    assert world.all_reduce(1, op) == RANKS


@pytest.mark.slow
def test_an_op_that_raises_breaks_the_group():
    job = run_function(RANKS, fail_in_every_call)
    assert_finished(job, RANKS)
    assert "poisoned" in job.stderr, job
    assert "ZeroDivisionError" in job.stderr, job
