"""How a message is cut and carried on the host. All ranks get the same segments and lanes."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from hpccoll.engine.layout import FRAME_BYTES, LANES, NEVER, Cutting
from hpccoll.engine.linux import has_split_last_level_cache
from hpccoll.engine.placement import Task
from hpccoll.engine.scratch import whole_granules

if TYPE_CHECKING:
    from hpccoll.engine.links import Links

KIB = 1024
# A shared-memory message of this size is still in the cache when it is read, and hides the flags.
SHARED_MESSAGE_BYTES = 32 * KIB
# Below this, copying a message costs less than waiting for its receiver to finish with it.
WINDOW_FROM_BYTES = 4 * KIB
STREAM_FROM_BYTES = 4 * KIB
STREAM_OUTPUT_FROM_BYTES = 2048 * KIB
SINGLE_COPY_FROM_BYTES = 4096 * KIB  # once the arrays leave the cache, every copy is dear
SINGLE_COPY_PIECE_BYTES = 256 * KIB  # repays a system call, yet as a frame still fits the cache
SINGLE_COPY_RANKS = 2  # more readers contend for the kernel's locks on the pages
LANES_ON_ONE_LINK = 2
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
    stream_output_from: int = STREAM_OUTPUT_FROM_BYTES


class Adjustments(NamedTuple):
    """What tuning asks for, within what the links can do. None leaves it to the built-in rule."""

    segment_bytes: int | None = None
    single_copy: bool | None = None
    streaming_stores: bool | None = None


UNADJUSTED = Adjustments()


def choose_protocol(task: Task, links: Links, wanted: Adjustments = UNADJUSTED) -> Protocol:
    def elements(segment_bytes: int) -> int:
        fair_share = max(FAN_IN_BYTES // task.fan_in, SMALLEST_SEGMENT_BYTES)
        return whole_granules(min(segment_bytes, fair_share) // task.partial_dtype.itemsize)

    if not links.shared_memory:
        return Protocol(elements(wanted.segment_bytes or MPI_SEGMENT_BYTES), LANES_ON_ONE_LINK)
    # Refilling a frame that a distant core has just read means taking back every line of it.
    # Streaming stores do not wait for that. A frame that is lent comes back by itself.
    is_one_way = task.chunk_count == 1 or task.cutting is not Cutting.EVEN
    may_stream = is_one_way and has_split_last_level_cache()
    stream_output_from = STREAM_OUTPUT_FROM_BYTES
    if wanted.streaming_stores is not None:
        may_stream = may_stream and wanted.streaming_stores
        stream_output_from = STREAM_FROM_BYTES if wanted.streaming_stores else NEVER
    single_copy_from = _single_copy_from(task, links, wanted.single_copy)

    segment_bytes = FRAME_BYTES // _payloads_per_frame(task, links)
    if wanted.segment_bytes:
        segment_bytes = min(segment_bytes, wanted.segment_bytes)
    elif single_copy_from != NEVER:
        segment_bytes = min(segment_bytes, SINGLE_COPY_PIECE_BYTES)
    elif not links.mpi:
        messages = task.chunk_count if task.cutting <= Cutting.WINDOW else 1
        segment_bytes = min(segment_bytes, SHARED_MESSAGE_BYTES * messages)
    return Protocol(
        elements(segment_bytes),
        LANES if links.mpi else LANES_ON_ONE_LINK,
        window_from=WINDOW_FROM_BYTES,
        single_copy_from=single_copy_from,
        stream_from=STREAM_FROM_BYTES if may_stream else NEVER,
        stream_output_from=stream_output_from,
    )


def _single_copy_from(task: Task, links: Links, is_wanted: bool | None) -> int:
    # Where all ranks send and receive at once, two copies cannot be shared between two cores.
    is_exchange = task.algorithm.collective in ("all_gather", "all_to_all")
    if not (is_exchange and links.single_copy):
        return NEVER
    if is_wanted is None:
        return SINGLE_COPY_FROM_BYTES if links.largest_node <= SINGLE_COPY_RANKS else NEVER
    # No full segment is shorter, so a peer's distance cannot give one message two forms.
    return SMALLEST_SEGMENT_BYTES if is_wanted else NEVER


def _payloads_per_frame(task: Task, links: Links) -> int:
    """A direct algorithm that deals blocks out has a piece for each neighbour in one round."""
    deals = task.algorithm.collective in ("scatter", "reduce_scatter", "all_to_all")
    return max(links.largest_node - 1, 1) if deals and task.algorithm.name == "direct" else 1
