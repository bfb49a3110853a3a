"""The rules that each round must obey by itself, because the engine takes them for granted."""

from collections import Counter
from itertools import pairwise

from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.steps import Cut, Position, Receive, Reduce, Round, Send, Step, chunk

MAX_MESSAGES_PER_EDGE = 2  # in one round and one direction; the double tree needs two


class ScheduleError(Exception):
    """An algorithm is wrong, or does something that the engine cannot run."""


def sources(step: Receive | Reduce, rank: int) -> list[int]:
    """The ranks whose messages `rank` takes in `step`."""
    if isinstance(step, Receive):
        return [step.peer]
    return [source for source in step.ranks if source != rank]


def check_round(steps: Round, algorithm: Algorithm, position: Position, chunk_count: int) -> None:
    """Raise `ScheduleError` if `steps` cannot be one round of the rank at `position`."""
    sends = [step for step in steps if isinstance(step, Send)]
    writes = [step for step in steps if not isinstance(step, Send)]
    for step in steps:
        _check_step(step, position, chunk_count)
        _check_suits_algorithm(step, algorithm, position)
    _check_peers([send.peer for send in sends], position)
    _check_peers([peer for step in writes for peer in sources(step, position.rank)], position)

    sent = list({send.chunks for send in sends})
    received = [step.chunks for step in writes if isinstance(step, Receive)]
    if _overlap([step.chunks for step in writes]):
        raise ScheduleError("two steps write the same chunk")
    if _overlap(sent):
        raise ScheduleError("the ranges sent are neither equal nor disjoint")
    sends_only_input = COLLECTIVES[algorithm.collective].is_personalized
    if received and not sends_only_input and _overlap(sent + received):
        raise ScheduleError("a Receive writes a chunk that is being sent")


def _check_step(step: Step, position: Position, chunk_count: int) -> None:
    chunks = step.chunks
    if chunks.step != 1 or not 0 <= chunks.start < chunks.stop <= chunk_count:
        raise ScheduleError(f"{step} does not name consecutive chunks among {chunk_count}")
    if isinstance(step, Reduce) and (not step.ranks or step.ranks.count(position.rank) > 1):
        raise ScheduleError(f"{step} must list some rank, and its own at most once")


def _check_suits_algorithm(step: Step, algorithm: Algorithm, position: Position) -> None:
    collective = COLLECTIVES[algorithm.collective]
    if algorithm.cut is Cut.PIECES and len(step.chunks) > 1:
        raise ScheduleError(f"{step} names several chunks, which Cut.PIECES does not allow")
    if isinstance(step, Reduce):
        if not collective.has_op:
            if step.ranks != (position.rank,):
                raise ScheduleError(f"{step} is not a copy, but the collective only moves data")
        # One operand per rank is enough: the dry run shows that no contribution is in two of them.
        elif algorithm.single_hop and len(step.ranks) != position.size:
            raise ScheduleError(f"{step} leaves ranks out, so the algorithm is not single_hop")
    if collective.is_personalized:
        other_end = position.rank if isinstance(step, Reduce) else step.peer
        if step.chunks != chunk(other_end):
            raise ScheduleError(f"{step} must name chunk {other_end} in an all-to-all")


def _check_peers(peers: list[int], position: Position) -> None:
    for peer in peers:
        if peer == position.rank or not 0 <= peer < position.size:
            raise ScheduleError(f"{peer} is not another rank of the group")
    if len(peers) > MAX_MESSAGES_PER_EDGE:
        peer, count = Counter(peers).most_common(1)[0]
        if count > MAX_MESSAGES_PER_EDGE:
            raise ScheduleError(f"{count} messages share one edge with rank {peer}")


def _overlap(ranges: list[range]) -> bool:
    if len(ranges) < 2:
        return False
    in_order = sorted(ranges, key=lambda chunks: chunks.start)
    return any(earlier.stop > later.start for earlier, later in pairwise(in_order))
