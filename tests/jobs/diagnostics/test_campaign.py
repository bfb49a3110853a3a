"""Random faults in random programs: none hangs, and no call returns a wrong result."""

import numpy as np
import pytest

import hpccoll
from hpccoll import CollectiveConfig, MismatchError, ProcessGroup
from support import campaign, faults
from support.jobs import assert_finished, in_job
from support.scenarios import Scenario

pytestmark = pytest.mark.waits

SEEDS_PER_SURVIVABLE_KIND = 16
SEEDS_PER_FATAL_KIND = 3
SEEDS_PER_HARMLESS_KIND = 8


def cases(kinds, seeds):
    return [faults.draw(kind, seed) for kind in kinds for seed in seeds]


def test_a_slice_of_the_campaign():
    seeds = range(1000, 1002)  # the whole campaign has others
    planted = campaign.run(cases([*faults.SURVIVABLE, *faults.HARMLESS], seeds))
    assert planted == dict.fromkeys([*faults.SURVIVABLE, *faults.HARMLESS], len(seeds))


def test_a_deliberate_exit():
    assert campaign.run(cases(["sys.exit(143)"], [1000])) == {"sys.exit(143)": 1}


@pytest.mark.slow
def test_two_hundred_faults():
    planted = campaign.run(
        cases(faults.SURVIVABLE, range(SEEDS_PER_SURVIVABLE_KIND))
        + cases(faults.FATAL, range(SEEDS_PER_FATAL_KIND))
        + cases(faults.HARMLESS, range(SEEDS_PER_HARMLESS_KIND))
    )
    print(dict(planted))
    for kind in faults.HARMLESS:
        assert planted.pop(kind) == SEEDS_PER_HARMLESS_KIND
    assert planted.keys() == {*faults.SURVIVABLE, *faults.FATAL}
    assert planted.total() >= 200


@in_job(2, check=assert_finished)
def test_peers_learn_of_an_exception_that_leaves_work_unfinished():
    world = hpccoll.init()
    world.barrier()
    group = ProcessGroup(world.comm, CollectiveConfig(timeout=3))
    if world.rank == 1:
        with pytest.raises(ZeroDivisionError), group:  # noqa: PT012
            work = group.barrier(async_op=True)
            raise ZeroDivisionError
    world.barrier()  # only now can that work finish
    group.barrier() if world.rank == 0 else work.wait()
    world.comm.Barrier()
    if world.rank == 0:
        with pytest.raises(MismatchError, match=r"close\(\)"):
            group.barrier()
    world.comm.Barrier()  # rank 1 waits here, where it answers no questions


def case_of(usual, odd):
    return faults.Case("skipped call", 0, 2, "shared", 0, culprit=1, place=0, usual=usual, odd=odd)


def test_the_reference_pairs_calls_by_position():
    scenario = Scenario("all_reduce", 50)
    first, second = faults.Step(scenario, seed=0), faults.Step(scenario, seed=1)
    case = case_of([first, second], [second])
    assert np.array_equal(case.right_result(0, 0), scenario.x_of(0, 0) + scenario.x_of(1, 1))
    with pytest.raises(AssertionError, match="needs rank 1"):
        case.right_result(0, 1)


def test_the_reference_lets_only_a_sender_finish_a_mismatched_call():
    scenario = Scenario("broadcast", 50, root=0)
    case = case_of([faults.Step(scenario, 0)], [faults.Step(scenario._replace(rows=49), 0)])
    assert np.array_equal(case.right_result(0, 0), scenario.x_of(0, 0))
    with pytest.raises(AssertionError, match="needs rank 0"):
        case.right_result(1, 0)
