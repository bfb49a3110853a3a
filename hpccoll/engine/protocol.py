"""How a message is cut and carried on the host. All ranks get the same segments and lanes."""

from typing import NamedTuple

from hpccoll.engine.layout import FRAME_BYTES, NEVER
from hpccoll.engine.links import Links
from hpccoll.engine.linux import has_split_last_level_cache
from hpccoll.engine.placement import Task
from hpccoll.engine.scratch import whole_granules

KIB = 1024
# A shared-memory message of this size is still in the cache when it is read, and hides the flags.
SHARED_MESSAGE_BYTES = 32 * KIB
# Below this, copying a message costs less than waiting for its receiver to finish with it.
WINDOW_FROM_BYTES = 4 * KIB
STREAM_FROM_BYTES = 4 * KIB
SINGLE_COPY_FROM_BYTES = 64 * KIB
MPI_SEGMENT_BYTES = 1024 * KIB
# A rank that hears from all others at once keeps this much of their data on each lane.
FAN_IN_BYTES = 2048 * KIB
SMALLEST_SEGMENT_BYTES = 4 * KIB


class Protocol(NamedTuple):
    segment_elements: int
    lanes: int
    window_from: int = NEVER
    single_copy_from: int = NEVER
    stream_from: int = NEVER


def choose_protocol(task: Task, nbytes: int, links: Links) -> Protocol:
    """Choose for the size class whose smallest message has `nbytes`."""

    def elements(segment_bytes: int) -> int:
        fair_share = max(FAN_IN_BYTES // task.fan_in, SMALLEST_SEGMENT_BYTES)
        return whole_granules(min(segment_bytes, fair_share) // task.partial_dtype.itemsize)

    if not links.shared_memory:
        return Protocol(elements(MPI_SEGMENT_BYTES), lanes=2)
    chunk_count = task.algorithm.chunk_count(task.position.size)
    segment_bytes = (
        FRAME_BYTES if links.mpi else min(SHARED_MESSAGE_BYTES * chunk_count, FRAME_BYTES)
    )
    # Refilling a frame that a distant core has just read means taking back every line of it.
    # Streaming stores do not wait for that. A frame that is lent comes back by itself.
    is_one_way = chunk_count == 1
    return Protocol(
        elements(segment_bytes),
        lanes=2,
        window_from=WINDOW_FROM_BYTES,
        stream_from=STREAM_FROM_BYTES if is_one_way and has_split_last_level_cache() else NEVER,
    )
