"""Every algorithm, over every link, at every size at which the protocol changes."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from hpccoll.arrays.dtypes import DTYPES_OF_OP
from hpccoll.native.layout import STAGING_BYTES
from hpccoll.schedules.registry import names
from support import limits
from support.calls import BASIC_ALGORITHMS, BASIC_COLLECTIVES, Call, check
from support.examples import draw_examples
from support.layouts import LAYOUTS, plain

pytestmark = pytest.mark.mpi
every_algorithm = pytest.mark.parametrize(
    ("collective", "algorithm"), [(entry.collective, entry.name) for entry in BASIC_ALGORITHMS]
)


@every_algorithm
def test_sizes_either_side_of_each_threshold(group, collective, algorithm):
    # A threshold applies to a whole message in some algorithms, and to a rank's share in others.
    thresholds = [n * parts for n in limits.THRESHOLD_BYTES for parts in (1, group.size)]
    for index, count in enumerate([0, 1, *limits.counts_around(thresholds, 4)]):
        call = Call(collective, count, root=index % group.size, algorithm=algorithm)
        check(group, call._replace(out_layout=plain if index % 2 else None))


@pytest.mark.parametrize("count", limits.counts_around(limits.SEGMENT_BYTES, 8))
def test_sizes_either_side_of_a_segment(group, count):
    for collective in BASIC_COLLECTIVES:
        check(group, Call(collective, count, "float64", root=group.size - 1))


@every_algorithm
def test_many_segments_on_every_channel(group, collective, algorithm):
    count = limits.MANY_SEGMENTS_BYTES // 8
    check(group, Call(collective, count, "int64", root=group.size // 2, algorithm=algorithm))


@every_algorithm
def test_every_root_with_fewer_elements_than_ranks(group, collective, algorithm):
    for root in range(group.size):
        check(group, Call(collective, max(group.size - 1, 1), root=root, algorithm=algorithm))


@pytest.mark.parametrize("arity", [3, 4])
@pytest.mark.parametrize("shared_memory", [True, False])
def test_trees_of_other_arities(new_group, arity, shared_memory):
    with new_group(tree_arity=arity, shared_memory=shared_memory) as group:
        for entry in BASIC_ALGORITHMS:
            for root in range(group.size if "tree" in entry.name else 0):
                check(group, Call(entry.collective, 1000, root=root, algorithm=entry.name))


@st.composite
def calls_by_rank(draw, size):
    entry = draw(st.sampled_from(BASIC_ALGORITHMS))
    op = draw(st.sampled_from(list(DTYPES_OF_OP)))
    call = Call(
        entry.collective,
        shape=(draw(st.integers(0, 4)), draw(st.integers(1, 40) | st.integers(1, 20_000))),
        dtype=draw(st.sampled_from(list(DTYPES_OF_OP[op]))).name,
        op=op,
        root=draw(st.integers(0, size - 1)),
        algorithm=draw(st.sampled_from([entry.name, None])),
    )
    layouts = st.sampled_from(LAYOUTS)
    return [
        call._replace(x_layout=draw(layouts), out_layout=draw(st.none() | layouts))
        for _ in range(size)
    ]


def test_random_calls_with_layouts_that_differ_by_rank(group, request):
    seed = f"{request.node.name} on {group.size}"
    for calls in draw_examples(group.comm, calls_by_rank(group.size), 60, seed):
        check(group, calls[group.rank])


@pytest.mark.parametrize("algorithm", names("all_reduce"))
def test_all_ranks_get_the_same_bits_every_time(group, algorithm):
    generator = np.random.default_rng(group.rank)
    x = generator.standard_normal(3000, np.float32)
    x[:500] = generator.choice([0.0, -0.0], 500)
    x[500:1000] = generator.choice([np.inf, -np.inf, np.nan, -np.nan, 1], 500)
    x.view(np.uint32)[1000:1100] = 0x7FC00001 + group.rank  # NaNs that tell whose they are
    results = [
        group.all_reduce(x.copy(), op, algorithm=algorithm).tobytes()
        for _ in range(2)
        for op in ("sum", "prod", "min", "max")
    ]
    assert results[:4] == results[4:]
    assert results == group.comm.bcast(results)


@pytest.mark.parametrize(("dtype", "large"), [(ml_dtypes.bfloat16, 256), (np.float16, 2048)])
def test_half_types_are_rounded_only_once(group, dtype, large):
    """Adding 1 to `large` in the type itself would change nothing."""
    expected = np.float32(large + group.size - 1).astype(dtype)
    for entry in BASIC_ALGORITHMS:
        if entry.collective != "broadcast":
            x = np.full(100, large if group.rank == 0 else 1, dtype)
            result = getattr(group, entry.collective)(x, algorithm=entry.name)
            assert result is None or (result == expected).all(), entry.name


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("algorithm", ["double_tree", None])
def test_half_types_in_messages_that_need_staging_buffers(group, dtype, algorithm):
    """One round may carry wide partial results beside narrow ones. Auto is two-level on nodes."""
    for nbytes in (STAGING_BYTES // 4, STAGING_BYTES * 3 + 24):
        check(group, Call("all_reduce", nbytes // 2, dtype, algorithm=algorithm))
