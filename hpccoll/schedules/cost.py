"""Predicts a collective's time from its algorithm's complexity: the alpha-beta-gamma model."""

from typing import NamedTuple

from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.steps import Position

TYPICAL_SEGMENT_BYTES = 256 * 1024  # the piece that a rank stores before it can forward


class Link(NamedTuple):
    """A rank's connection to the others, on which it can send and receive at once."""

    latency: float  # seconds
    bandwidth: float  # bytes per second, in each direction
    gap: float = 0.0  # seconds that each message keeps a rank busy; `predict` leaves it out


def predict(
    algorithm: Algorithm,
    position: Position,
    nbytes: int,
    link: Link,
    reduce_bandwidth: float,
    segment_bytes: int = TYPICAL_SEGMENT_BYTES,
) -> float:
    """Seconds until the last rank has finished, so all ranks get the same answer.

    The first segment goes through every stage in turn. The others follow it at the pace of the
    busiest rank. `reduce_bandwidth` is the bytes per second that a rank can add to its own.
    """
    if position.size == 1:
        return 0.0
    complexity = algorithm.complexity(position.size, position.arity)
    seconds_per_byte = complexity.traffic / link.bandwidth + complexity.reduced / reduce_bandwidth
    pipeline_fill_bytes = (complexity.stages - 1) * min(nbytes, segment_bytes)
    return complexity.rounds * link.latency + (pipeline_fill_bytes + nbytes) * seconds_per_byte
