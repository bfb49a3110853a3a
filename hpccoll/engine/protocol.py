"""How a message is cut and carried on the host. Every rank works out the same answer."""

from typing import NamedTuple

from hpccoll.engine.layout import FRAME_BYTES, NEVER
from hpccoll.engine.links import Links
from hpccoll.engine.placement import Task
from hpccoll.engine.scratch import whole_granules

KIB = 1024
# Below this, copying a message costs less than waiting for its receiver to finish with it.
WINDOW_FROM_BYTES = 4 * KIB
SINGLE_COPY_FROM_BYTES = 64 * KIB
MPI_SEGMENT_BYTES = 1024 * KIB
# A rank that hears from all others at once keeps this much of their data on each lane.
FAN_IN_BYTES = 2048 * KIB
SMALLEST_SEGMENT_BYTES = 4 * KIB


class Protocol(NamedTuple):
    segment_elements: int
    lanes: int
    window_from: int
    single_copy_from: int


def choose_protocol(task: Task, nbytes: int, links: Links) -> Protocol:
    """Choose for the size class whose smallest message has `nbytes`."""
    segment_bytes = FRAME_BYTES if links.shared_memory else MPI_SEGMENT_BYTES
    segment_bytes = min(segment_bytes, max(FAN_IN_BYTES // task.fan_in, SMALLEST_SEGMENT_BYTES))
    return Protocol(
        segment_elements=whole_granules(segment_bytes // task.partial_dtype.itemsize),
        lanes=2,
        window_from=WINDOW_FROM_BYTES if links.shared_memory else NEVER,
        single_copy_from=SINGLE_COPY_FROM_BYTES if links.single_copy else NEVER,
    )
