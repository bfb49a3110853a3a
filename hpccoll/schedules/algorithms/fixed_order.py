"""Reductions in the order that `reproducible=True` promises: ((x0 + x1) + (x2 + x3)) + x4.

At each level, neighbouring *teams* of 1, 2, 4, ... ranks merge. The last team may be short, or have
no neighbour and be carried up. A team's total is shared out among its first few ranks, its
*holders*, in *lanes* of the message:

- Two full teams merge by recursive halving, so the merged team has twice the holders.
- If the right team is short, or the lanes cannot be halved again, its holders hand their lanes to
  the left team's holders.

Below, h is ceil(log2(p)). Bytes are for p up to 2 MAX_LANES, and grow by n/MAX_LANES per further
level.
"""

from collections.abc import Iterator
from typing import NamedTuple

from hpccoll.schedules.algorithms import bisection
from hpccoll.schedules.steps import (
    Complexity,
    Position,
    Receive,
    Reduce,
    Round,
    Send,
    ceil_log2,
    chunk,
    renumber,
    spread,
    take_over,
    unfinished,
)

MAX_LANES = 16  # a team of one talks to this many holders at once


class _Merge(NamedTuple):
    """One rank's part in one level. Each entry is a peer, and the chunks that travel."""

    given: list[tuple[int, range]]
    taken: list[tuple[int, range]]


def lane_count(size: int) -> int:
    """How many ranks hold the total of a team of `size`."""
    return min(bisection.corner_count(size), MAX_LANES)


def all_reduce(position: Position) -> Iterator[Round]:
    """Merge the teams, then send the results back along the same edges.

    Steps: 2h. Bytes: at most 2n.
    """
    message = range(lane_count(position.size))
    yield from _merge_teams(position, message)
    for merge in reversed(list(_merges(position, message))):
        sends = [Send(peer, chunks) for peer, chunks in merge.taken]
        yield [*sends, *(Receive(peer, chunks) for peer, chunks in merge.given)]


def all_reduce_complexity(size: int, arity: int) -> Complexity:
    merging = _merging_complexity(size, lane_share=1 / lane_count(size))
    return merging._replace(rounds=2 * merging.rounds, traffic=2 * merging.traffic)


def reduce(position: Position) -> Iterator[Round]:
    """Merge the teams, then send each lane to the root.

    Steps: h + 1. Bytes: at most 2n.
    """
    message = range(lane_count(position.size))
    yield from _merge_teams(position, message)
    yield [
        step
        for holder, lane in _final_lanes(position, message)
        for step in _hand_over(position, lane, holder, position.root)
    ]


def reduce_complexity(size: int, arity: int) -> Complexity:
    merging = _merging_complexity(size, lane_share=1 / lane_count(size))
    return _add_delivery(merging, rounds=1, share=1)


def reduce_scatter(position: Position) -> Iterator[Round]:
    """Merge the teams, send each lane to the first of its owners, and scatter it from there.

    Steps: h + 1, and log2(p/MAX_LANES) more in larger groups. Bytes: about n.
    """
    message = range(position.size)
    yield from _merge_teams(position, message)
    lanes = _final_lanes(position, message)
    yield [
        step for holder, lane in lanes for step in _hand_over(position, lane, holder, lane.start)
    ]
    owners = next(lane for _, lane in lanes if position.rank in lane)
    scatter = bisection.scatter(Position(owners.index(position.rank), len(owners)))
    yield from unfinished(renumber(scatter, owners, owners, len(owners)))


def reduce_scatter_complexity(size: int, arity: int) -> Complexity:
    longest_lane = -(-size // lane_count(size))
    rounds = 1 + ceil_log2(longest_lane)
    lane_share = longest_lane / size
    return _add_delivery(_merging_complexity(size, lane_share), rounds, share=2 * lane_share)


def _merging_complexity(size: int, lane_share: float) -> Complexity:
    lanes, levels = lane_count(size), ceil_log2(size)
    levels_without_halving = levels - ceil_log2(lanes)
    share = (lanes - 1 + levels_without_halving) * lane_share
    return Complexity(rounds=levels, traffic=share, reduced=share)


def _add_delivery(merging: Complexity, rounds: int, share: float) -> Complexity:
    """An upper bound: the busiest rank of the merging need not be that of the delivery."""
    return Complexity(merging.rounds + rounds, merging.traffic + share, merging.reduced + share)


def _merge_teams(position: Position, message: range) -> Iterator[Round]:
    for merge in _merges(position, message):
        steps: Round = [Send(peer, chunks) for peer, chunks in merge.given]
        for peer, chunks in merge.taken:
            steps.append(Reduce(tuple(sorted([position.rank, peer])), chunks))
        yield steps


def _merges(position: Position, message: range) -> Iterator[_Merge]:
    rank, size = position.rank, position.size
    for level in range(ceil_log2(size)):
        team_size = 1 << level
        first = rank - rank % (2 * team_size)
        middle = first + team_size
        if middle < size:
            right = range(middle, min(middle + team_size, size))
            yield _merge(rank, range(first, middle), right, message)


def _merge(rank: int, left: range, right: range, message: range) -> _Merge:
    holders = lane_count(len(left) + len(right))
    right_holders = lane_count(len(right))

    def lane_of(holder: int) -> range:
        return _lane(holder - left.start, holders, message)

    if holders > len(left):
        partner = rank ^ len(left)
        return _Merge(given=[(partner, lane_of(partner))], taken=[(partner, lane_of(rank))])
    if rank in left[:holders]:
        giver = right[left.index(rank) % right_holders]
        return _Merge(given=[], taken=[(giver, lane_of(rank))])
    if rank in right[:right_holders]:
        takers = left[right.index(rank) : holders : right_holders]
        return _Merge(given=[(taker, lane_of(taker)) for taker in takers], taken=[])
    return _Merge(given=[], taken=[])


def _lane(holder: int, holders: int, message: range) -> range:
    """The chunks of a team's `holder`-th rank. Its lowest bit chose a half, the next a quarter."""
    index = 0
    for bit in range(ceil_log2(holders)):
        index = 2 * index + (holder >> bit & 1)
    return spread(chunk(index), holders, over=message)


def _final_lanes(position: Position, message: range) -> list[tuple[int, range]]:
    holders = lane_count(position.size)
    return [(holder, _lane(holder, holders, message)) for holder in range(holders)]


def _hand_over(position: Position, lane: range, holder: int, taker: int) -> Round:
    if holder == taker or position.rank not in (holder, taker):
        return []
    return [Send(taker, lane)] if position.rank == holder else [take_over(holder, lane)]
