"""How a message is cut and carried on the host. All ranks get the same segments and lanes."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from hpccoll.native.layout import AS_FIRST, FRAME_BYTES, LANES, NEVER, Cutting
from hpccoll.native.linux import has_split_last_level_cache
from hpccoll.planning.placement import Task, whole_granules
from hpccoll.schedules.collectives import ALL_GATHER, ALL_TO_ALL, BROADCAST, Part

if TYPE_CHECKING:
    from hpccoll.transport.links import Links

KIB = 1024
# A shared-memory message of this size is still in the cache when it is read, and hides the flags.
SHARED_MESSAGE_BYTES = 32 * KIB
# Below this, copying a message costs less than waiting for its receiver to finish with it.
WINDOW_FROM_BYTES = 4 * KIB
STREAM_FROM_BYTES = 4 * KIB
STREAM_OUTPUT_FROM_BYTES = 4096 * KIB
# A pair has few messages under way, so longer ones stay in the cache.
PAIR = 2
PAIR_BROADCAST_BYTES = 128 * KIB  # once short segments have filled the pipeline
PAIR_PIECE_BYTES = {ALL_GATHER: 64 * KIB, ALL_TO_ALL: 128 * KIB}
SINGLE_COPY_PIECE_BYTES = 256 * KIB  # repays a system call, yet as a frame still fits the cache
LANES_ON_ONE_LINK = 2
MPI_SEGMENT_BYTES = 1024 * KIB
# A rank that hears from all others at once keeps this much of their data on each lane.
FAN_IN_BYTES = 2048 * KIB
SMALLEST_SEGMENT_BYTES = 4 * KIB


class Protocol(NamedTuple):
    """`layout.Program` explains the fields."""

    segment_elements: int
    lanes: int
    later_elements: int = AS_FIRST
    later_elements_in_windows: int = AS_FIRST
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
    if not links.shared_memory:
        segment_bytes = wanted.segment_bytes or MPI_SEGMENT_BYTES
        return Protocol(_elements(task, segment_bytes), LANES_ON_ONE_LINK)
    # Refilling a frame that a distant core has just read means taking back every line of it.
    # Streaming stores do not wait for that. A frame that is lent comes back by itself.
    is_one_way = task.chunk_count == 1 or task.cutting is not Cutting.EVEN
    may_stream = is_one_way and has_split_last_level_cache()
    stream_output_from = STREAM_OUTPUT_FROM_BYTES
    if wanted.streaming_stores is not None:
        may_stream = may_stream and wanted.streaming_stores
        stream_output_from = STREAM_FROM_BYTES if wanted.streaming_stores else NEVER
    # Where all ranks send and receive at once, two copies cannot be shared between two cores.
    is_exchange = task.collective.writes is Part.ALL_BLOCKS and not task.collective.has_root
    copies_once = is_exchange and links.single_copy and wanted.single_copy

    segment_bytes = FRAME_BYTES // _payloads_per_frame(task, links)
    later = later_in_windows = AS_FIRST
    if wanted.segment_bytes:
        segment_bytes = min(segment_bytes, wanted.segment_bytes)
    elif copies_once:
        segment_bytes = min(segment_bytes, SINGLE_COPY_PIECE_BYTES)
    elif not links.mpi:
        segment_bytes = min(segment_bytes, _first_bytes_in_node(task))
        later, later_in_windows = _later_elements_in_node(task)
    return Protocol(
        _elements(task, segment_bytes),
        LANES if links.mpi else LANES_ON_ONE_LINK,
        later_elements=later,
        later_elements_in_windows=later_in_windows,
        window_from=WINDOW_FROM_BYTES,
        single_copy_from=SMALLEST_SEGMENT_BYTES if copies_once else NEVER,
        stream_from=STREAM_FROM_BYTES if may_stream else NEVER,
        stream_output_from=stream_output_from,
    )


def _elements(task: Task, segment_bytes: int) -> int:
    fair_share = max(FAN_IN_BYTES // task.fan_in, SMALLEST_SEGMENT_BYTES)
    return whole_granules(min(segment_bytes, fair_share) // task.partial_dtype.itemsize)


def _first_bytes_in_node(task: Task) -> int:
    if task.position.size == PAIR and task.collective in PAIR_PIECE_BYTES:
        return PAIR_PIECE_BYTES[task.collective]
    messages = task.chunk_count if task.cutting <= Cutting.WINDOW else 1
    return SHARED_MESSAGE_BYTES * messages


def _later_elements_in_node(task: Task) -> tuple[int, int]:
    """Scratch memory is laid out for the first segments, so these algorithms must need none."""
    collective, name = task.collective, task.algorithm.name
    if name == "two_shot":  # in which every rank sees whether any rank has copied
        return AS_FIRST, _elements(task, FRAME_BYTES)
    if (collective, name, task.position.size) == (BROADCAST, "direct", PAIR):
        elements = _elements(task, PAIR_BROADCAST_BYTES)
        return elements, elements
    return AS_FIRST, AS_FIRST


def _payloads_per_frame(task: Task, links: Links) -> int:
    """A direct algorithm that deals blocks out has a piece for each neighbour in one round."""
    deals = task.collective.reads is Part.ALL_BLOCKS
    return max(links.largest_node - 1, 1) if deals and task.algorithm.name == "direct" else 1
