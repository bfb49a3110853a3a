"""The memory behind a group's calls on GPU arrays.

Each rank has an *arena* of device memory that its node's other ranks have opened by CUDA IPC. It
holds a staging buffer for each channel, and a staging ring for each message under way. The arena
and the arrays from `empty()` are the rank's *windows*.
"""

import ctypes

from hpccoll.native.layout import struct
from hpccoll.native.message_layout import RINGS

MIB = 1024 * 1024
GPU_CHANNELS = 2
MESSAGE_STREAM = GPU_CHANNELS  # its place after the channels' streams
GPU_STREAMS = GPU_CHANNELS + 1
GPU_SEGMENT_BYTES = 8 * MIB  # on every route, since a ring's rounding depends on it
GPU_RING_BYTES = 4 * MIB
GPU_RING_CHUNK_BYTES = 2 * MIB
FIRST_RING_OFFSET = GPU_CHANNELS * GPU_SEGMENT_BYTES
ARENA_BYTES = FIRST_RING_OFFSET + RINGS * GPU_RING_BYTES
ARENA_SLOT = 0
GPU_WINDOW_SLOTS = 256
# Calls up to this length are copied down, made on the host, and copied up.
THROUGH_HOST_BYTES = 128 * 1024
MOST_PARAMETERS = 256  # of a kernel
NO_READER = -1
CUDA_SUCCESS, CUDA_ERROR_NOT_READY, NO_FLAGS = 0, 600, 0  # as in cuda.h


@struct
class Driver(ctypes.Structure):
    """The addresses of the functions that compiled code calls."""

    cuCtxGetCurrent: int  # noqa: N815
    cuCtxPushCurrent_v2: int  # noqa: N815
    cuCtxPopCurrent_v2: int  # noqa: N815
    cuMemcpyAsync: int  # noqa: N815
    cuLaunchKernel: int  # noqa: N815
    cuStreamQuery: int  # noqa: N815
    cuStreamWaitEvent: int  # noqa: N815
    cuEventQuery: int  # noqa: N815
    cuEventRecord: int  # noqa: N815


@struct
class GpuKernel(ctypes.Structure):
    function: int
    capacity: int  # how many sources it has parameters for
    source_itemsize: int
    pack_length: int


@struct
class GpuStream(ctypes.Structure):
    stream: int
    event: int  # it is recorded again and again. Waiting for a later record only waits longer
    scratch: int  # from the next call on, as is `pinned`
    pinned: int


@struct
class GpuCall(ctypes.Structure):
    """What the engine needs of a call on GPU arrays, beyond its program."""

    ready: int  # an event that its work must follow, or 0
    input_bytes: int
    output_bytes: int
    work: int  # its `Work`, or 0


@struct
class GpuState(ctypes.Structure):
    execute: int  # the function of `transport/compiled_gpu.py`
    driver: Driver
    context: int
    streams: int  # GpuStream, for each channel and for messages
    parameters: int
    parameter_pointers: int
    host_input: int  # pinned, for a call that goes through the host
    host_output: int
    undrained_work: int  # a call of this `Work` ends once it is queued on the first stream

    has_ipc: int
    local_size: int
    local_rank: int
    peer_events: int  # by local rank, then by stream
    windows: int  # by slot, then by local rank: where it is mapped in this process
    window_bytes: int  # by slot, of this rank's own, or 0
    window_count: int
    ring_readers: int  # by ring, the local rank that has read it last

    call: int  # the GpuCall under way
    has_entered: int
    has_forked: int  # the second channel takes part
    has_left: int
    device_input: int
    device_output: int
