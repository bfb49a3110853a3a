"""The real GPU: CuPy for memory and streams, and the Numba CUDA kernels."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
from cupy.cuda import runtime as cudart

from hpccoll.arrays.buffer import Buffer
from hpccoll.arrays.dtypes import DType
from hpccoll.errors import LaunchError
from hpccoll.native.cuda_runtime import Kernel, Memory
from hpccoll_kernels.cuda import reduce

CUDA_SUCCESS = 0
CUDA_NOT_READY = 600
DEVICE_MEMORY_TYPES = (cudart.memoryTypeDevice, cudart.memoryTypeManaged)
WIDEST_WORD_BYTES = 8


class CupyRuntime:
    def __init__(self) -> None:
        self._streams: dict[int, Any] = {}
        try:
            self.device_count()
        except cudart.CUDARuntimeError as error:
            raise LaunchError(f"this process can use no GPU: {error}") from None

    def device_count(self) -> int:
        return int(cudart.getDeviceCount())

    def select_device(self, device: int) -> None:
        cupy.cuda.Device(device).use()
        cudart.free(0)  # the customary way to make the runtime create its context

    def device_of(self, address: int) -> int | None:
        attributes = cudart.pointerGetAttributes(address)
        return attributes.device if attributes.type in DEVICE_MEMORY_TYPES else None

    def current_device(self) -> int:
        return int(cudart.getDevice())

    @contextlib.contextmanager
    def on_device(self, device: int) -> Iterator[None]:
        previous = cudart.getDevice()
        cudart.setDevice(device)  # also gives a new thread the context, which kernels and MPI need
        try:
            yield
        finally:
            if previous != device:
                cudart.setDevice(previous)

    # Neither comes from CuPy's pools, whose blocks may still be in use on the caller's stream.
    def allocate(self, nbytes: int) -> Memory:
        memory = cupy.cuda.Memory(nbytes)
        return Memory(memory.ptr, nbytes, memory)

    def allocate_pinned(self, nbytes: int) -> Memory:
        memory = cupy.cuda.PinnedMemory(nbytes)
        return Memory(memory.ptr, nbytes, memory)

    def new_array(self, shape: tuple[int, ...], dtype: DType) -> Any:
        return cupy.empty(shape, dtype)

    def new_stream(self) -> int:
        stream = cupy.cuda.Stream(non_blocking=True)
        self._streams[stream.ptr] = stream
        return int(stream.ptr)

    def is_idle(self, stream: int) -> bool:
        return _is_ready(cudart.streamQuery(stream))

    def record(self, stream: int) -> object:
        event = cupy.cuda.Event(disable_timing=True)
        cudart.eventRecord(event.ptr, stream)
        return event

    def has_happened(self, event: Any) -> bool:
        return _is_ready(cudart.eventQuery(event.ptr))

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        if nbytes:
            cudart.memcpyAsync(target, source, nbytes, cudart.memcpyDefault, stream)

    def copy_strided(self, target: Buffer, source: Buffer, stream: int) -> None:
        offsets = (target.address, source.address, *target.strides, *source.strides)
        word_bytes = math.gcd(WIDEST_WORD_BYTES, source.dtype.itemsize, *offsets)
        with self._streams[stream]:
            cupy.copyto(_as_words(target, word_bytes), _as_words(source, word_bytes))

    def launch(
        self, kernel: Kernel, sources: Sequence[int], target: int, count: int, stream: int
    ) -> None:
        op, source_dtype, target_dtype, divisor = kernel
        reduce(op, source_dtype, target_dtype, sources, target, count, divisor, stream)


def _is_ready(status: int) -> bool:
    if status not in (CUDA_SUCCESS, CUDA_NOT_READY):
        raise cudart.CUDARuntimeError(status)
    return status == CUDA_SUCCESS


def _as_words(buffer: Buffer, word_bytes: int) -> Any:
    """View each element as a row of unsigned words, which CuPy can copy whatever the dtype."""
    reaches = [(n - 1) * stride for n, stride in zip(buffer.shape, buffer.strides, strict=True)]
    bytes_before = -sum(reach for reach in reaches if reach < 0)
    extent = sum(map(abs, reaches)) + buffer.dtype.itemsize
    start = buffer.address - bytes_before
    memory = cupy.cuda.UnownedMemory(start, extent, buffer.owner, cudart.getDevice())
    return cupy.ndarray(
        (*buffer.shape, buffer.dtype.itemsize // word_bytes),
        f"u{word_bytes}",
        cupy.cuda.MemoryPointer(memory, bytes_before),
        (*buffer.strides, word_bytes),
    )
