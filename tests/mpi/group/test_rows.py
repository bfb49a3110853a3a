"""The collectives that deal out or join blocks of rows."""

import array
import time

import numpy as np
import pytest

from hpccoll.schedules.registry import ALGORITHMS
from support import layouts, limits
from support.calls import assert_equal, assert_usable
from support.guards import guarded
from support.scenarios import JOINING, ON_ROWS, Scenario, Trial, play, uneven

pytestmark = pytest.mark.mpi

every_collective = pytest.mark.parametrize("collective", ON_ROWS)
every_algorithm = pytest.mark.parametrize(
    ("collective", "algorithm"),
    [(entry.collective, entry.name) for entry in ALGORITHMS if entry.collective in ON_ROWS]
    + [(collective, None) for collective in ON_ROWS],
)
RECORD = np.dtype([("id", "i2"), ("position", "f8", 3), ("flag", "?")], align=True)


def only(rank, rows, size, others=0):
    return tuple(rows if peer == rank else others for peer in range(size))


def test_a_repeated_all_to_all_notices_that_another_ranks_rows_have_changed(group):
    def x_of(rank, rows_of_last):
        rows = rows_of_last if rank == group.size - 1 else 2 * group.size
        return np.arange(rows) + 100 * rank

    for step, rows in enumerate([4, 4, 4, 9, 9, 4, 0, 0, 4]):
        pieces = (np.array_split(x_of(rank, rows), group.size) for rank in range(group.size))
        expected = np.concatenate([each[group.rank] for each in pieces])
        out = guarded(np.zeros_like(expected)) if step % 2 else None
        time.sleep(0.06 * (step == 4 and group.rank == 0))  # Python then finishes the exchange
        assert_equal(group.all_to_all(x_of(group.rank, rows), out=out), expected)


def test_an_all_to_all_may_have_new_counts_in_every_call(group):
    random = np.random.default_rng(0)
    for seed in range(40):
        rows = tuple(random.choice([0, 1, 7, 900, 30_000], group.size).tolist())
        scenario = Scenario("all_to_all", rows, row_shape=(3,), learns_counts=seed % 2 == 0)
        trial = Trial(group, scenario._replace(out_layout=guarded if seed % 3 else None), seed)
        takes_general_path = seed % 5 == group.rank
        trial.verify(trial.call(async_op=True).wait() if takes_general_path else trial.call())


@every_algorithm
def test_counts_of_every_kind(group, collective, algorithm):
    size, last = group.size, group.size - 1
    all_rows = [0, 1, last, 4 * size, 4 * size + 1, (0,) * size, uneven(size), uneven(size, 700)]
    all_rows += [only(0, 5, size), only(last, 40_000, size), only(size // 2, 40_000, size, 1)]
    for index, rows in enumerate(all_rows):
        scenario = Scenario(collective, rows, root=index % size, algorithm=algorithm)
        play(group, scenario)
        play(group, scenario._replace(row_shape=(3,), learns_counts=True, out_layout=None), 1)


@every_algorithm
def test_blocks_either_side_of_every_threshold(group, collective, algorithm):
    for index, rows in enumerate(limits.counts_around(limits.THRESHOLD_BYTES, 4)):
        rows *= 1 if collective in JOINING else group.size
        play(group, Scenario(collective, rows, root=index % group.size, algorithm=algorithm), 1)


@pytest.mark.parametrize("collective", ["all_gather", "all_to_all"])
def test_blocks_either_side_of_streamed_output(world, collective):
    if world.size != 2:
        pytest.skip("more ranks would only take longer")
    for rows in limits.counts_around([limits.STREAMED_OUTPUT_BYTES], 4):
        play(world, Scenario(collective, rows if collective in JOINING else 2 * rows))


@every_algorithm
def test_one_block_of_many_segments_among_shorter_ones(group, collective, algorithm):
    longest = limits.MANY_SEGMENTS_BYTES // 8
    rows = (7, longest, 0, 70_000, 1, 300)[: group.size] if group.size > 1 else (longest,)
    play(
        group, Scenario(collective, rows, (), "int64", root=group.size - 1, algorithm=algorithm), 1
    )


@every_collective
@pytest.mark.parametrize("row_shape", [(0,), (2, 0), (2, 3)])
def test_rows_keep_their_shape(group, collective, row_shape):
    for rows in (5, uneven(group.size)):
        play(group, Scenario(collective, rows, row_shape, out_layout=None, learns_counts=True))


@every_collective
def test_ranks_may_hold_their_arrays_differently(group, collective):
    """Plain arrays take the fast path in the second call, while other ranks cannot."""
    choices = (guarded, *layouts.LAYOUTS, None)
    for turn in range(len(choices)):
        x_layout = choices[(turn + group.rank) % (len(choices) - 1)]
        out_layout = choices[(turn + 3 * group.rank) % len(choices)]
        for rows in (7, uneven(group.size)):
            play(group, Scenario(collective, rows, (3,), x_layout=x_layout, out_layout=out_layout))


@every_collective
def test_ranks_may_spell_one_call_differently(group, collective):
    scenario = Scenario(collective, 2 * group.size, out_layout=None)
    counts = [scenario.rows if collective in JOINING else 2] * group.size
    spellings = [
        lambda trial: trial.call(),
        lambda trial: trial.call(async_op=True).wait(),
        lambda trial: trial.call(algorithm="auto"),
        lambda trial: trial.call(
            **{"send_counts" if collective == "all_to_all" else "counts": counts}
        ),
    ]
    for turn in range(2 * len(spellings)):
        trial = Trial(group, scenario, seed=turn)
        trial.verify(spellings[(turn + group.rank) % len(spellings)](trial))


@every_collective
def test_arrays_in_shared_memory(group, collective):
    room = [group.empty(150_000 * group.size**2, "int32") for _ in range(2)]

    def inside(memory):
        def layout(values):
            memory[3 : 3 + values.size] = values
            return memory[3 : 3 + values.size]

        return layout

    for rows in (2000 * group.size, uneven(group.size, 9000)):
        play(
            group, Scenario(collective, rows, x_layout=inside(room[0]), out_layout=inside(room[1]))
        )


@pytest.mark.parametrize("collective", [name for name in ON_ROWS if name != "reduce_scatter"])
@pytest.mark.parametrize("dtype", [RECORD, "uint8", "bool", "float16", "complex128", "S3"], ids=str)
def test_any_dtype_can_be_moved(world, collective, dtype):
    for rows in (7, uneven(world.size)):
        play(world, Scenario(collective, rows, dtype=dtype, out_layout=None))


@every_collective
def test_tensors_give_tensors(world, collective):
    torch = pytest.importorskip("torch")
    scenario = Scenario(
        collective, uneven(world.size), (2,), x_layout=torch.tensor, out_layout=None
    )
    trial = Trial(world, scenario)
    result = trial.call()
    trial.verify(result)
    assert isinstance(result, torch.Tensor) == (trial.expected is not None)


@pytest.mark.parametrize("kind", [int, float, np.float32, np.array])
def test_a_scalar_is_one_row(group, kind):
    ranks = np.array([kind(rank) for rank in range(group.size)])
    for _ in range(2):
        assert_equal(group.all_gather(kind(group.rank)), ranks)
        assert_equal(group.all_to_all(kind(group.rank)), ranks[: 0 if group.rank else None])
        assert_equal(group.reduce_scatter(kind(group.rank), "max"), ranks[-1:][group.rank :])


@pytest.mark.parametrize(
    "sequence",
    [
        tuple,
        np.uint8,
        lambda counts: np.array(counts, ">i2"),
        lambda counts: array.array("q", counts),
        lambda counts: list(np.uint64(counts)),
        lambda counts: range(counts[0], counts[-1] + 1),
    ],
)
def test_counts_may_be_any_integer_sequence(world, sequence):
    counts = tuple(range(200, 200 + world.size))  # their sum overflows a byte
    for collective in ("all_gather", "scatter", "reduce_scatter"):
        trial = Trial(world, Scenario(collective, counts))
        trial.verify(trial.call(counts=sequence(counts)))


@pytest.mark.parametrize("collective", [*JOINING, "all_to_all"])
@pytest.mark.parametrize("learns_counts", [True, False])
def test_return_counts(group, collective, learns_counts):
    scenario = Scenario(collective, uneven(group.size), (2,), learns_counts=learns_counts)
    trial = Trial(group, scenario)
    result, counts = trial.call(return_counts=True)
    trial.verify(result)
    received = [scenario.rows_sent(sender, group.size)[group.rank] for sender in range(group.size)]
    if result is not None:
        assert list(counts) == (received if collective == "all_to_all" else list(scenario.rows))


def test_a_repeated_all_to_all_follows_its_peers_changing_rows(group):
    """Rank 0 has none to send, so its own arguments never change."""
    for dtype in map(np.dtype, ("<i4", ">i4")):
        for rows in (3, 3, 11, 3, 11, 0):
            inputs = [np.arange(rows * rank) + rank for rank in range(group.size)]
            expected = np.concatenate([np.array_split(x, group.size)[group.rank] for x in inputs])
            assert_equal(group.all_to_all(inputs[group.rank].astype(dtype)), expected)


@pytest.mark.parametrize("rows", [3, 100_000])
def test_out_may_be_x(group, rows):
    everything = only(0, rows, group.size)  # rank 0's result is then as long as its x
    scenarios = [Scenario(name, everything) for name in ON_ROWS if name != "all_to_all"]
    for scenario in [*scenarios, Scenario("all_to_all", rows * group.size)]:
        for seed in range(2):
            trial = Trial(group, scenario, seed)
            if group.rank == 0 or scenario.collective == "all_to_all":
                trial.out = trial.x
            trial.verify(trial.call(out=trial.out))


@pytest.mark.parametrize("collective", [*JOINING, "scatter", "reduce_scatter"])
@pytest.mark.parametrize("scale", [1, 9000])
def test_the_shorter_array_may_be_this_ranks_block_of_the_longer(group, collective, scale):
    counts = uneven(group.size, scale)
    own = slice(sum(counts[: group.rank]), sum(counts[: group.rank + 1]))
    trial = Trial(group, Scenario(collective, counts))
    if collective in JOINING and trial.out is not None:
        trial.out[own] = trial.x
        trial.x = trial.out[own]
    elif collective not in JOINING and trial.x is not None:
        trial.out = trial.x[own]
    result = trial.call(out=trial.out)
    assert result is trial.out
    assert result is None or np.array_equal(result, trial.expected)


@pytest.mark.parametrize(
    ("collective", "name"),
    [(collective, "counts") for collective in ON_ROWS if collective != "all_to_all"]
    + [("all_to_all", "send_counts"), ("all_to_all", "recv_counts")],
)
def test_bad_counts_are_refused_by_name(world, collective, name):
    size = world.size
    bad = [
        (ValueError, [2] * (size + 1)),
        (ValueError, []),
        (ValueError, [-1] + [2] * (size - 1)),
        (TypeError, [2.0] * size),
        (TypeError, 2),
        (TypeError, np.full((size, 1), 2)),
    ]
    if collective != "scatter" or size == 1:  # only its root can tell what they must add up to
        bad.append((ValueError, [3] * size))
    trial = Trial(world, Scenario(collective, (2,) * size))
    for kind, counts in bad:
        with pytest.raises(kind, match=name):
            trial.call(**{name: counts})
    trial.verify(trial.call())


@pytest.mark.parametrize("collective", ["all_gather", "scatter", "reduce_scatter", "all_to_all"])
def test_a_bad_out_is_refused_even_in_a_repeated_call(world, collective):
    scenario = Scenario(collective, 4 * world.size)
    play(world, scenario)
    trial = Trial(world, scenario)
    length = len(trial.out)
    for kind, out in [
        (ValueError, np.zeros(length + 1, "int32")),
        (ValueError, np.zeros(length - 1, "int32")),
        (TypeError, np.zeros(length, "float32")),
        (ValueError, np.frombuffer(bytes(4 * length), "int32")),
    ]:
        with pytest.raises(kind, match="out"):
            trial.call(out=out)
        assert not out.any()
    assert_usable(world)


@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter", "all_to_all"])
def test_partial_overlaps_and_objects_are_refused(world, collective):
    scenario = Scenario(collective, 4 * world.size)
    play(world, scenario)
    trial, call = Trial(world, scenario), getattr(world, collective)
    memory = np.zeros(200, "int32")
    with pytest.raises(ValueError, match="overlaps"):
        call(memory[1:][: len(trial.x)], out=memory[: len(trial.out)])
    with pytest.raises(TypeError, match="Python objects"):
        call(trial.x.astype(object))
    assert_usable(world)
