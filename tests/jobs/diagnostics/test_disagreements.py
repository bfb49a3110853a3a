"""Ranks that disagree about counts, fused arrays, plans or messages. Each case breaks a group."""

import numpy as np
import pytest

import hpccoll
from hpccoll import (
    CollectiveConfig,
    CollectiveTimeout,
    GroupBrokenError,
    MismatchError,
    ProcessGroup,
)
from support.guards import assert_guards_intact, guarded
from support.jobs import assert_finished, in_job

both_links = pytest.mark.parametrize("shared_memory", [True, False])
RANKS = 3
LONG = 100_000


def new_group(timeout=30, **settings):
    return ProcessGroup(hpccoll.init().comm, CollectiveConfig(timeout=timeout, **settings))


def mismatch_of(group, call):
    """Return the mismatch's text. A rank that only sends learns of it when it next waits."""
    with pytest.raises((MismatchError, GroupBrokenError)) as caught:  # noqa: PT012
        call()
        group.barrier()
    errors = [str(e) for e in group.comm.allgather(caught.value) if isinstance(e, MismatchError)]
    assert errors
    return errors[0]


def assert_counts_mismatch(group, name, counts):
    """Every rank's arrays fit its own counts."""
    own, total = counts[group.rank], sum(counts)
    lengths = (own, total) if "gather" in name else (total, own)
    x, out = (guarded(np.zeros(length)) for length in lengths)
    assert name in mismatch_of(group, lambda: getattr(group, name)(x, counts=counts, out=out))
    assert_guards_intact(x, out)


def assert_all_to_all_mismatch(group, sent, expected):
    """Only the block from the first rank to the last is in dispute."""
    send_counts = [1, 1, sent if group.rank == 0 else 1]
    recv_counts = [expected if group.rank == RANKS - 1 else 1, 1, 1]
    x, out = guarded(np.ones(sum(send_counts))), guarded(np.zeros(sum(recv_counts)))
    counts = {"send_counts": send_counts, "recv_counts": recv_counts}
    assert "all_to_all" in mismatch_of(group, lambda: group.all_to_all(x, out=out, **counts))
    assert_guards_intact(x, out)
    assert group.rank != RANKS - 1 or not out[:expected].any()


@both_links
@in_job(RANKS, check=assert_finished)
def test_counts_that_disagree(shared_memory):
    is_odd = hpccoll.init().rank == RANKS - 1
    for usual, odd in [([1, 2, 3], [2, 1, 3]), ([LONG, 0, 2], [0, 2, 2])]:
        for name in ("all_gather", "gather", "scatter", "reduce_scatter"):
            group = new_group(shared_memory=shared_memory)
            assert_counts_mismatch(group, name, odd if is_odd else usual)
    for sent, expected in [(2, 1), (0, 1), (1, 0), (LONG, 1), (LONG, LONG + 1), (2 * LONG, LONG)]:
        assert_all_to_all_mismatch(new_group(shared_memory=shared_memory), sent, expected)


def arrays(*lengths):
    return [np.ones(length) for length in lengths]


# Each is given whether this is the rank that differs.
DISAGREEMENTS = {
    "rows": lambda g, odd: g.all_gather(np.ones(2 + odd)),
    "row shapes": lambda g, odd: g.all_gather(np.ones((2, 3) if odd else (3, 2))),
    "row shapes, auto": lambda g, odd: g.all_gather(np.ones((2, 2 + odd)), counts="auto"),
    "row shapes, dealt": lambda g, odd: g.all_to_all(np.ones((6, 2, 3) if odd else (6, 3, 2))),
    "auto": lambda g, odd: g.all_gather(np.ones(1, int), counts="auto" if odd else None),
    "exclusive": lambda g, odd: g.scan(np.ones(3), exclusive=odd),
    "reproducible": lambda g, odd: g.all_reduce(np.ones(3), reproducible=odd),
    "fused lengths": lambda g, odd: g.all_reduce_many(arrays(2, 3) if odd else arrays(3, 2)),
    "fused arrays": lambda g, odd: g.all_reduce_many(arrays(3 * LONG, 3 * LONG)[odd:]),
    "nothing fused": lambda g, odd: g.all_reduce_many(arrays(0)[odd:]),
    "object calls": lambda g, odd: g.broadcast_object(1) if odd else g.all_gather_object(1),
    "plan lengths": lambda g, odd: g.plan("all_reduce", np.ones(2 + odd)),
    "plan ops": lambda g, odd: g.plan("scan", np.ones(2), "min" if odd else "max"),
    "plans run": lambda g, odd: [g.plan("all_reduce", x) for x in arrays(2, 3)][odd].run(),
    "async": lambda g, odd: g.all_reduce(np.ones(2 + odd), async_op=True).wait(),
}


@both_links
@in_job(2, check=assert_finished)
def test_other_disagreements(shared_memory):
    for case, call in DISAGREEMENTS.items():
        group = new_group(shared_memory=shared_memory)
        text = mismatch_of(group, lambda call=call, group=group: call(group, group.rank == 1))
        assert all(f"rank {rank}, call" in text for rank in range(2)), (case, text)


@in_job(2, check=assert_finished)
def test_a_mismatch_in_dropped_work_is_raised_by_the_next_call():
    group = new_group()
    x = np.ones(2 + group.rank)
    assert "all_gather" in mismatch_of(group, lambda: group.all_gather(x, async_op=True))


@in_job(2, check=assert_finished)
def test_work_behind_a_mismatch_fails_too():
    group = new_group()
    works = [group.all_reduce(np.ones(2 + group.rank), async_op=True)]
    assert "float64" in mismatch_of(group, lambda: works.append(group.barrier(async_op=True)))
    for work in works:
        with pytest.raises((MismatchError, GroupBrokenError)):
            work.wait()


@in_job(2, check=assert_finished)
def test_a_message_of_the_wrong_count_or_dtype():
    for count, dtype in [(3, "float64"), (LONG, "float64"), (0, "float64"), (4, "int64")]:
        group, out = new_group(), guarded(np.zeros(4))

        def exchange(group=group, out=out, x=np.ones(count, dtype)):  # noqa: B008
            return group.recv(out, 0) if group.rank else group.send(x, 1)

        text = mismatch_of(group, exchange)
        assert f"send({count} x {dtype})" in text
        assert "recv(4 x float64)" in text
        assert not out.any()
        assert_guards_intact(out)


@in_job(2, check=assert_finished)
def test_an_absent_peer_times_out():
    for call in [
        lambda group: group.recv(None, 1),
        lambda group: group.send(np.ones(LONG), 1),
        lambda group: group.all_gather(np.ones(3), async_op=True).wait(),
    ]:
        group = new_group()
        group.all_gather(np.ones(3))  # compiles, which the short timeout leaves no time for
        group = new_group(timeout=1)
        if group.rank == 0:
            with pytest.raises(CollectiveTimeout) as caught:
                call(group)
            assert list(caught.value.missing_ranks) == [1]
        group.comm.Barrier()
