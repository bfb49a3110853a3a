"""Makes a schedule, by placing the transfers around each rank's passes."""

import functools
import heapq
import itertools
import math
from collections import Counter

from hpccoll.pipeline import orders
from hpccoll.pipeline.orders import Pass, Shape
from hpccoll.pipeline.schedule import Action, Schedule, Verb, rehearse

# Interleaving is what 1F1B does with several chunks per rank.
ORDERS = {
    "gpipe": orders.gpipe,
    "1f1b": orders.one_forward_one_backward,
    "interleaved": orders.one_forward_one_backward,
}


@functools.lru_cache(maxsize=64)
def build(name: str, shape: Shape, has_backward: bool = True) -> Schedule:
    """Return the named schedule, checked."""
    order = ORDERS[name] if has_backward else orders.forward_only
    is_bounded = order is orders.one_forward_one_backward and shape.chunks == 1
    limit = shape.ranks if is_bounded else math.inf
    passes = [order(shape, rank) for rank in range(shape.ranks)]
    positions = {work: position for own in passes for position, work in enumerate(own)}
    actions = tuple(_with_transfers(shape, own, positions, limit) for own in passes)
    schedule = Schedule(shape, actions, has_backward)
    rehearse(schedule)
    return schedule


def _with_transfers(
    shape: Shape, passes: list[Pass], positions: dict[Pass, int], limit: float
) -> tuple[Action, ...]:
    """Post each receive one pass early, unless the rank would hold over `limit` microbatches.

    A send is waited for only where that costs nothing: before an input that the same peer
    produces after it has taken the send.
    """
    actions: list[Action] = []
    posted: set[Pass] = set()
    unsettled: dict[int, list[tuple[int, Pass]]] = {}  # by peer, with the consumer's position
    holds: Counter[int] = Counter()  # receives, saved activations and sends, by microbatch

    def release(work: Pass) -> None:
        holds[work.microbatch] -= 1
        if not holds[work.microbatch]:
            del holds[work.microbatch]

    def post(work: Pass) -> None:
        if work not in posted and shape.producer(work):
            posted.add(work)
            holds[work.microbatch] += 1
            actions.append(Action(Verb.POST, work))

    def settle(peer: int, reached: float) -> None:
        sends = unsettled.get(peer, [])
        while sends and sends[0][0] <= reached:
            _, sent = heapq.heappop(sends)
            release(sent)
            actions.append(Action(Verb.SETTLE, sent))

    for work, following in itertools.zip_longest(passes, passes[1:]):
        if producer := shape.producer(work):
            settle(shape.rank_of(producer), positions[producer])
        post(work)
        if not work.is_backward:
            holds[work.microbatch] += 1
        if following and (following.microbatch in holds or len(holds) < limit):
            post(following)
        actions.append(Action(Verb.RUN, work))
        if consumer := shape.consumer(work):
            holds[work.microbatch] += 1
            sends = unsettled.setdefault(shape.rank_of(consumer), [])
            heapq.heappush(sends, (positions[consumer], work))
        if producer:
            release(work)
        if work.is_backward:
            release(work)
    for peer in unsettled:
        settle(peer, math.inf)
    return tuple(actions)
