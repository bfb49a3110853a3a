"""The sizes at which the engine changes how it carries a message."""

from hpccoll.native import layout
from hpccoll.planning import assembler

THRESHOLD_BYTES = (
    layout.INLINE_BYTES,
    layout.EAGER_HEADER_PAYLOAD_BYTES,
    assembler.WINDOW_FROM_BYTES,
    assembler.SHARED_MESSAGE_BYTES,
)
STREAMED_OUTPUT_BYTES = assembler.STREAM_OUTPUT_FROM_BYTES
SEGMENT_BYTES = (layout.STAGING_BYTES, assembler.MPI_SEGMENT_BYTES)
# Enough segments for every channel to come round again, the last of them short.
MANY_SEGMENTS_BYTES = (layout.CHANNELS + 1) * max(SEGMENT_BYTES) + 24


def counts_around(limits, itemsize):
    return sorted({nbytes // itemsize + step for nbytes in limits for step in (-1, 0, 1)})
