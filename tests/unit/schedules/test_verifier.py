"""Planted faults: each check of the verifier must catch the mistake that it is there for."""

import pytest

from hpccoll.schedules.registry import ALGORITHMS, Algorithm, find
from hpccoll.schedules.steps import WHOLE, Cut, Receive, Reduce, Send, chunk, take_over
from hpccoll.schedules.verifier import ScheduleError, verify

BOTH = range(2)
FIRST, SECOND = chunk(0), chunk(1)


def verify_written(*rounds_by_rank, collective="all_reduce", chunk_count=1, **claims):
    algorithm = Algorithm(
        collective,
        "written",
        rounds=lambda position: rounds_by_rank[position.rank],
        complexity=None,
        chunk_count=lambda size: chunk_count,
        **claims,
    )
    return verify(algorithm, size=len(rounds_by_rank))


def caught(pattern):
    return pytest.raises(ScheduleError, match=pattern)


def exchange(peer, order=(0, 1), chunks=WHOLE):
    return [Send(peer, chunks), Reduce(order, chunks)]


def test_a_send_carries_the_value_from_before_its_round():
    proof = verify_written([exchange(1)], [exchange(0)[::-1]])
    assert [str(result) for result in proof.results] == ["(x0 + x1)"]
    assert proof.rounds == 1


def test_the_critical_path_includes_waiting_for_a_message_to_be_taken():
    proof = verify_written(
        [[Send(1, WHOLE)], [Send(2, WHOLE)]],
        [[Receive(0, WHOLE)]],
        [[Receive(0, WHOLE)]],
        collective="broadcast",
    )
    assert proof.rounds == 2


class TestMessages:
    def test_sending_first_on_both_sides_needs_buffering(self):
        with pytest.raises(ScheduleError) as error:
            verify_written(
                [[Send(1, WHOLE)], [Reduce((0, 1), WHOLE)]],
                [[Send(0, WHOLE)], [Reduce((0, 1), WHOLE)]],
            )
        assert str(error.value).splitlines() == [
            "deadlock",
            "  rank 0, round 0: waits for rank 1 to take its message",
            "  rank 1, round 0: waits for rank 0 to take its message",
        ]

    def test_receiving_first_on_both_sides(self):
        with caught(r"deadlock\n.*rank 0, round 1: waits for rank 1 to send\n.*rank 1, round 1"):
            verify_written(
                [exchange(1, chunks=FIRST), [Reduce((0, 1), SECOND)], [Send(1, SECOND)]],
                [exchange(0, chunks=FIRST), [Reduce((0, 1), SECOND)], [Send(0, SECOND)]],
                chunk_count=2,
            )

    def test_a_round_takes_none_of_its_messages_before_all_are_sent(self):
        with caught("deadlock"):
            verify_written(
                [[Send(1, FIRST)], [Send(1, SECOND)]],
                [[Receive(0, FIRST), Receive(0, SECOND)]],
                collective="broadcast",
                chunk_count=2,
            )

    def test_a_message_that_is_never_sent(self):
        with caught(r"deadlock\n.*rank 1, round 0: waits for rank 0 to send, but that rank has"):
            verify_written([], [[Receive(0, WHOLE)]], collective="broadcast")

    def test_a_message_that_is_never_taken(self):
        with caught(r"left over\n.*rank 0, round 1: waits for rank 1 to take its message"):
            verify_written([exchange(1), [Send(1, WHOLE)]], [exchange(0)])

    def test_messages_match_in_the_order_listed(self):
        with caught(r"rank 1, round 0: Receive.* does not match rank 0's Send"):
            verify_written(
                [[Send(1, FIRST), Send(1, SECOND)]],
                [[Receive(0, SECOND), Receive(0, FIRST)]],
                collective="broadcast",
                chunk_count=2,
            )


class TestResults:
    def test_a_contribution_counted_twice(self):
        with caught(r"rank 0, round 1: ranks \[1\] are counted twice"):
            verify_written(
                [[Reduce((0, 1), WHOLE)], [Reduce((0, 1, 2), WHOLE)]],
                [[Send(0, WHOLE)], [Send(0, WHOLE)]],
                [[Send(0, WHOLE)]],
                collective="reduce",
            )

    def test_a_contribution_left_out(self):
        with caught(r"rank 0, round 0: chunk 0 ends with .* \[0, 1\], not of \[0, 1, 2\]"):
            verify_written([[Reduce((0, 1), WHOLE)]], [[Send(0, WHOLE)]], [], collective="reduce")

    def test_a_chunk_left_out(self):
        with caught("rank 0: no step writes chunk 1 to the output"):
            verify_written([exchange(1)], [exchange(0)], chunk_count=2)

    def test_a_rank_that_a_broadcast_misses(self):
        with caught("rank 2: no step writes chunk 0 to the output"):
            verify_written([[Send(1, WHOLE)]], [[Receive(0, WHOLE)]], [], collective="broadcast")

    def test_partners_that_each_put_their_own_value_first(self):
        with caught(r"rank 0 has \(x0 \+ x1\), but rank 1 has \(x1 \+ x0\)"):
            verify_written([exchange(1, order=(0, 1))], [exchange(0, order=(1, 0))])

    def test_the_same_order_with_different_brackets(self):
        with caught(r"rank 1 has \(x0 \+ \(x1 \+ x2\)\), but rank 2 has \(x0 \+ x1 \+ x2\)"):
            verify_written(
                [[Send(2, WHOLE)], [Reduce((0, 1), WHOLE)], [Send(1, WHOLE)]],
                [exchange(2, order=(1, 2)), [Send(0, WHOLE)], [Receive(0, WHOLE)]],
                [exchange(1, order=(0, 1, 2))],
            )


class TestPlaces:
    def test_receiving_a_contribution(self):
        with caught("rank 1, round 0: Receive.* takes an unfinished value from input"):
            verify_written([[Send(1, WHOLE)]], [[Receive(0, WHOLE)]])

    def test_a_complete_value_in_scratch_is_finished_only_in_a_single_hop(self):
        received = [[Send(1, WHOLE)], [Receive(1, WHOLE)]]
        taken_over = [[Send(1, WHOLE)], [take_over(1, WHOLE)]]
        helper = [[Reduce((0, 1), WHOLE)], [Send(0, WHOLE)]]
        verify_written(received, helper, collective="reduce", single_hop=True)
        verify_written(taken_over, helper, collective="reduce")
        with caught("rank 0, round 1: Receive.* takes an unfinished value from scratch"):
            verify_written(received, helper, collective="reduce")
        with caught("rank 0, round 1: .* not single_hop"):
            verify_written(taken_over, helper, collective="reduce", single_hop=True)

    def test_receiving_a_result_before_the_last_write(self):
        with caught("rank 1, round 1: Receive.* does not write to the output"):
            verify_written(
                [[Reduce((0, 1), WHOLE)], [Send(1, WHOLE)]],
                [[Send(0, WHOLE)], [Receive(0, WHOLE)], [Reduce((1,), WHOLE)]],
            )

    def test_a_scan_that_passes_on_its_output(self):
        with caught("rank 2, round 0: Reduce.* takes a rounded result as an operand"):
            verify_written(
                [[Send(1, WHOLE), Reduce((0,), WHOLE)]],
                [[Reduce((0, 1), WHOLE)], [Send(2, WHOLE)]],
                [[Reduce((1, 2), WHOLE)]],
                collective="scan",
            )

    @pytest.mark.parametrize("step", [Send(2, BOTH), Reduce((0, 2), BOTH)])
    def test_reading_chunks_from_different_places(self, step):
        with caught("rank 0, round 1: .* mixes input and scratch chunks"):
            verify_written(
                [[Reduce((0, 1), FIRST)], [step], [Reduce((0,), BOTH)]],
                [[Send(0, FIRST)]],
                [[Send(0, BOTH)]],
                chunk_count=2,
            )

    def test_writing_chunks_to_different_places(self):
        with caught("rank 0, round 0: Reduce.* is the last write of only some of its chunks"):
            verify_written(
                [[Reduce((0, 1), BOTH)], [Reduce((0,), SECOND)]], [[Send(0, BOTH)]], chunk_count=2
            )

    def test_sending_a_block_that_has_not_arrived(self):
        with caught("rank 0, round 0: Send.* reads chunks that this rank does not have"):
            verify_written([[Send(1, SECOND)]], [], collective="all_gather", chunk_count=2)

    def test_a_block_that_stays_in_scratch(self):
        with caught("rank 1: no step writes chunk 1 to the output"):
            verify_written(
                [[Send(1, BOTH), Reduce((0,), FIRST)]],
                [[Receive(0, BOTH)]],
                collective="scatter",
                chunk_count=2,
            )


class TestCollectives:
    def test_a_scan_out_of_rank_order(self):
        with caught(r"chunk 0 ends as \(x1 \+ x0\), which is not in rank order"):
            verify_written(
                [[Send(1, WHOLE), Reduce((0,), WHOLE)]],
                [[Reduce((1, 0), WHOLE)]],
                collective="scan",
            )

    def test_an_exclusive_scan_that_includes_its_own_rank(self):
        with caught(r"rank 1, round 0: chunk 0 ends with .* \[0, 1\], not of \[0\]"):
            verify_written(
                [[Send(1, WHOLE)]], [[Reduce((0, 1), WHOLE)]], collective="exclusive_scan"
            )

    def test_reducing_data_that_should_only_move(self):
        with caught("rank 1, round 0: Reduce.* is not a copy"):
            verify_written([[Send(1, WHOLE)]], [[take_over(0, WHOLE)]], collective="broadcast")

    @pytest.mark.parametrize("step", [Send(1, FIRST), Receive(1, FIRST), Reduce((0,), SECOND)])
    def test_an_all_to_all_step_on_the_wrong_block(self, step):
        with caught("rank 0, round 0: .* must name chunk . in an all-to-all"):
            verify_written([[step]], [], collective="all_to_all", chunk_count=2)

    def test_an_all_to_all_that_sends_a_block_twice(self):
        with caught("rank 1, round 0: Receive.* does not write to the output"):
            verify_written(
                [[Send(1, SECOND)]] * 2,
                [[Receive(0, FIRST)]] * 2,
                collective="all_to_all",
                chunk_count=2,
            )

    def test_a_range_of_chunks_in_pieces(self):
        with caught("names several chunks, which Cut.PIECES does not allow"):
            verify(find("gather", "tree")._replace(cut=Cut.PIECES), size=4)

    def test_blocks_that_are_not_one_per_rank(self):
        with caught("Cut.WINDOW needs one chunk per rank, not 1"):
            verify(find("all_reduce", "tree")._replace(cut=Cut.WINDOW), size=4)


@pytest.mark.parametrize(
    ("steps", "complaint"),
    [
        ([Receive(1, BOTH), Reduce((0, 1), SECOND)], "two steps write the same chunk"),
        ([Reduce((0, 1), FIRST), Reduce((0, 1), FIRST)], "two steps write the same chunk"),
        ([Send(1, BOTH), Receive(1, SECOND)], "writes a chunk that is being sent"),
        ([Send(1, BOTH), Send(1, SECOND)], "neither equal nor disjoint"),
        ([Send(1, chunk(index)) for index in range(3)], "3 messages share one edge"),
        ([Receive(1, chunk(index)) for index in range(3)], "3 messages share one edge"),
        ([Reduce((), FIRST)], "must list some rank"),
        ([Reduce((0, 1, 0), FIRST)], "its own at most once"),
        ([Send(0, FIRST)], "0 is not another rank"),
        ([Receive(-1, FIRST)], "-1 is not another rank"),
        ([Reduce((0, 2), FIRST)], "2 is not another rank"),
        ([Send(1, chunk(3))], "consecutive chunks"),
        ([Send(1, chunk(-1))], "consecutive chunks"),
        ([Send(1, range(0))], "consecutive chunks"),
        ([Send(1, range(0, 3, 2))], "consecutive chunks"),
    ],
)
def test_a_round_that_the_engine_cannot_run(steps, complaint):
    with caught(f"rank 0, round 0: .*{complaint}"):
        verify_written([steps], [], chunk_count=3)


def test_a_false_single_hop_claim():
    with caught("not single_hop"):
        verify(find("all_reduce", "ring")._replace(single_hop=True), size=3)


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=lambda a: f"{a.collective}-{a.name}")
def test_dropping_any_step_of_a_real_algorithm(algorithm):
    schedules = verify(algorithm, size=5).schedules
    for rank, schedule in enumerate(schedules):
        for steps in schedule.rounds:
            for dropped in steps:
                damaged = [other.rounds for other in schedules]
                damaged[rank] = [[s for s in r if s is not dropped] for r in schedule.rounds]
                with pytest.raises(ScheduleError):
                    verify_written(
                        *damaged,
                        collective=algorithm.collective,
                        chunk_count=schedule.chunk_count,
                        single_hop=algorithm.single_hop,
                    )
