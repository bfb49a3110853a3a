"""Groups that span nodes: every pair of strategies, and the order that `reproducible` fixes."""

import contextlib
import itertools

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI

from hpccoll import AllReduceStrategy, BroadcastStrategy, ReduceStrategy
from hpccoll.native.layout import STAGING_BYTES
from hpccoll.planning.selection import SHORT_BLOCK_BYTES, SLICED_FROM_BYTES
from support import limits
from support.calls import assert_equal
from support.scenarios import ELEMENTWISE, ON_ROWS, Scenario, play, uneven

pytestmark = pytest.mark.mpi

SIZE = MPI.COMM_WORLD.size
spans_nodes = pytest.mark.skipif(SIZE < 3, reason="two levels need two nodes, one of two ranks")
STRATEGIES = {
    "all_reduce": AllReduceStrategy,
    "reduce": ReduceStrategy,
    "broadcast": BroadcastStrategy,
}
SLICED = SLICED_FROM_BYTES // 4 + 3


@contextlib.contextmanager
def on_nodes(new_group, **settings):
    """Yield a group on nodes of two ranks, interleaved. With an odd size, one node has only one."""
    if SIZE % 2 == 0:
        with (
            new_group(num_devices=2, **settings) as parent,
            parent.split(0, parent.rank % 2) as group,
        ):
            yield group
        return
    with pytest.MonkeyPatch.context() as patch:  # declared nodes cannot be uneven
        nodes = (SIZE + 1) // 2
        patch.setattr("hpccoll.bootstrap.setup._first_rank_on_node", lambda comm: comm.rank % nodes)
        group = new_group(**settings)
    with group:
        yield group


def settings_of_every_pair():
    """The collectives have separate settings, so one group tries a pair for each of them."""
    pairs = {name: list(itertools.product(each, repeat=2)) for name, each in STRATEGIES.items()}
    for index in range(max(map(len, pairs.values()))):
        yield {name: each[index] for name, each in pairs.items() if index < len(each)}


@spans_nodes
@pytest.mark.parametrize(
    "pairs", list(settings_of_every_pair()), ids=lambda pairs: "-".join(pairs["all_reduce"])
)
def test_every_pair_of_strategies(new_group, pairs):
    settings = {
        f"{scope}_{collective}": strategy
        for collective, pair in pairs.items()
        for scope, strategy in zip(("local", "global"), pair, strict=True)
    }
    with on_nodes(new_group, **settings) as group:
        for collective, (local, across) in pairs.items():
            text = str(group.explain(collective, np.ones(1)))
            assert local == "auto" or f"{local.value} inside each node" in text
            assert across == "auto" or f"{across.value} between nodes" in text
            for root in [0] if collective == "all_reduce" else range(SIZE):
                play(group, Scenario(collective, 1, root=root), times=1)
                play(group, Scenario(collective, SLICED, root=root, out_layout=None), times=1)
        play(group, Scenario("all_reduce", 100, dtype="float16", op="mean"), times=1)


def play_everything(group):
    for collective in (*ELEMENTWISE, *ON_ROWS):
        for rows in (0, uneven(group.size), uneven(group.size, 9000)):
            play(group, Scenario(collective, rows, root=group.size - 1))
    for collective in STRATEGIES:
        play(group, Scenario(collective, limits.MANY_SEGMENTS_BYTES // 4, out_layout=None), times=1)


@spans_nodes
@pytest.mark.parametrize("shared_memory", [True, False])
def test_interleaved_nodes(new_group, shared_memory):
    with on_nodes(new_group, shared_memory=shared_memory) as group:
        assert group.comm.allgather(group.node)[:2] == [0, 1]
        play_everything(group)


@pytest.mark.skipif(SIZE < 4, reason="a rank is left out, and two levels need three")
def test_a_split_that_leaves_nodes_uneven(new_group):
    with on_nodes(new_group) as parent:
        group = parent.split(None if parent.rank == 0 else 0, key=-parent.rank)
        if group is not None:
            with group:
                assert set(group.comm.allgather(group.local_size)) == {1, 2}
                play_everything(group)


@pytest.mark.parametrize("num_devices", [n for n in range(1, SIZE) if SIZE % n == 0])
def test_declared_layouts(new_group, num_devices):
    with new_group(num_devices=num_devices) as group:
        assert group.node == group.rank // num_devices
        play_everything(group)


@pytest.mark.skipif(SIZE < 4, reason="blocks are bundled if one of two nodes has three ranks")
@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("node_of", [lambda r: r if r >= 3 else 0, lambda r: r % 4 == 1])
def test_blocks_on_both_sides_of_the_bundles_limit(new_group, monkeypatch, shared_memory, node_of):
    monkeypatch.setattr(
        "hpccoll.bootstrap.setup._first_rank_on_node", lambda comm: int(node_of(comm.rank))
    )
    lengths = [0, 1, 9, SHORT_BLOCK_BYTES, SHORT_BLOCK_BYTES + 1, 3000, 2 * STAGING_BYTES + 5]
    dice = np.random.default_rng(0)
    with new_group(shared_memory=shared_memory) as group:
        rank = group.rank
        assert group.explain("all_to_all", np.ones(SIZE)).algorithm == "two_level"
        for choices in (lengths[3:4], lengths[:4], lengths, lengths):
            counts = dice.choice(choices, (SIZE, SIZE))
            blocks = [[dice.integers(256, size=n, dtype=np.uint8) for n in row] for row in counts]
            result = group.all_to_all(np.concatenate(blocks[rank]), send_counts=counts[rank])
            assert_equal(result, np.concatenate([row[rank] for row in blocks]))
        play_everything(group)


def pairwise_sum(arrays):
    dtype = arrays[0].dtype
    level = [array.astype(np.float32) if dtype.itemsize == 2 else array for array in arrays]
    while len(level) > 1:
        level = [np.sum(level[i : i + 2], axis=0) for i in range(0, len(level), 2)]
    return level[0].astype(dtype)


def assert_pairwise_order(group, count, dtype):
    def values(rank):
        generator = np.random.default_rng(rank)
        return (generator.normal(size=count) * 10 ** generator.uniform(-3, 3, count)).astype(dtype)

    x, expected = values(group.rank), pairwise_sum(list(map(values, range(group.size))))
    for root in (0, group.size - 1):
        assert_equal(group.all_reduce(x.copy(), reproducible=True), expected)
        result = group.reduce(x.copy(), root=root, reproducible=True)
        assert result is None if group.rank != root else np.array_equal(result, expected)
    own_rows = np.array_split(expected, group.size)[group.rank]
    assert_equal(group.reduce_scatter(x, reproducible=True), own_rows)
    parts = group.all_reduce_many(np.array_split(x, 3), reproducible=True)
    assert_equal(np.concatenate(parts), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", ml_dtypes.bfloat16])
def test_reproducible_follows_the_pairwise_order(group, dtype):
    for count in (1, 1001, 300_001 if dtype == "float32" else 20_001):
        assert_pairwise_order(group, count, dtype)


def test_reproducible_ignores_the_config(new_group):
    settings = {"local_all_reduce": "ring", "global_reduce": "tree", "tree_arity": 3}
    with on_nodes(new_group, tree_threshold_bytes=100, **settings) as group:
        assert_pairwise_order(group, SLICED, "float32")


@pytest.mark.parametrize("name", ["all_reduce", "reduce", "reduce_scatter", "all_reduce_many"])
def test_reproducible_refuses_an_algorithm(world, name):
    x = [np.ones(3)] if name == "all_reduce_many" else np.ones(3)
    with pytest.raises(ValueError, match="reproducible"):
        getattr(world, name)(x, reproducible=True, algorithm="ring")
