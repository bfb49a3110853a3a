"""The pipeline's schedules, as data."""

import dataclasses
import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from hpccoll.pipeline.schedule import (
    ORDERS,
    Action,
    Kind,
    Pass,
    ScheduleError,
    Shape,
    build,
    even_parts,
    simulate,
)


def most_held(actions):
    """A microbatch is held from the rank's first action on it to its last."""
    spans = {}
    for position, action in enumerate(actions):
        spans.setdefault(action.work.microbatch, []).append(position)
    return max(
        sum(span[0] <= position <= span[-1] for span in spans.values())
        for position in range(len(actions))
    )


def check(name, shape):
    schedule = build(name, shape)
    slots = simulate(schedule)
    assert len(slots) == 2 * shape.stages * shape.microbatches
    assert len(simulate(build(name, shape, False))) == shape.stages * shape.microbatches
    if shape.chunks == 1 or shape.microbatches >= shape.ranks:
        busy, idle = 2 * shape.chunks * shape.microbatches, 2 * (shape.ranks - 1)
        assert max(slots.values()) + 1 == busy + idle, shape
    if name == "1f1b" and shape.chunks == 1:
        assert max(map(most_held, schedule.actions)) == min(shape.ranks, shape.microbatches), shape


@pytest.mark.parametrize("name", ORDERS)
def test_every_small_schedule_finishes_in_the_ideal_time(name):
    for sizes in itertools.product(range(1, 6), range(1, 4), range(1, 12)):
        check(name, Shape(*sizes))


@hypothesis.settings(max_examples=20, derandomize=True, deadline=None, database=None)
@hypothesis.given(
    strategies.sampled_from(list(ORDERS)),
    strategies.integers(1, 12),
    strategies.integers(1, 5),
    strategies.integers(1, 40),
)
def test_larger_schedules_do_too(name, ranks, chunks, microbatches):
    check(name, Shape(ranks, chunks, microbatches))


def test_batches_split_as_array_split_does():
    for rows, parts in itertools.product(range(1, 12), repeat=2):
        expected = [part.tolist() for part in np.array_split(np.arange(rows), parts) if part.size]
        assert [list(part) for part in even_parts(rows, parts)] == expected


def test_the_grid():
    assert str(build("1f1b", Shape(2, 1, 3))).splitlines() == [
        "rank 0: F0 F1 .  B0 F2 B1 .  B2",
        "rank 1: .  F0 B0 F1 B1 F2 B2 .",
    ]


def altered(schedule, change):
    actions = tuple(tuple(change(list(own))) for own in schedule.actions)
    return dataclasses.replace(schedule, actions=actions)


def test_blocking_sends_are_found_to_deadlock():
    """This schedule would run if sends were buffered."""

    def wait_at_once(actions):
        for action in actions:
            if action.kind is not Kind.WAIT:
                yield action
            if action.kind is Kind.RUN and Action(Kind.WAIT, action.work) in actions:
                yield Action(Kind.WAIT, action.work)

    with pytest.raises(ScheduleError, match=r"deadlocks:\n  rank 0 waits to finish the send"):
        simulate(altered(build("1f1b", Shape(2, 1, 2)), wait_at_once))


def test_ranks_on_different_schedules_are_found_to_deadlock():
    eager, patient = (build(name, Shape(2, 1, 3)) for name in ("1f1b", "gpipe"))
    mixed = dataclasses.replace(eager, actions=(eager.actions[0], patient.actions[1]))
    with pytest.raises(ScheduleError, match="deadlocks"):
        simulate(mixed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda actions: actions[1:], "never told"),
        (lambda actions: actions[:-1], "never told"),
        (lambda actions: [*actions, actions[-1]], "repeats"),
        (lambda actions: [*actions, Action(Kind.RUN, Pass(0, 99))], "not its own"),
        (lambda actions: actions[::-1], "only later"),
    ],
)
def test_lost_repeated_and_misplaced_actions_are_found(change, message):
    with pytest.raises(ScheduleError, match=message):
        simulate(altered(build("interleaved", Shape(3, 2, 4)), change))
