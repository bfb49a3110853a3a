"""Runs one call on device buffers.

Each lane is a generator that yields wherever it would have to wait, and has a stream of its own.
So while one lane's segment is being reduced, the other's is in transit.
"""

import itertools
from collections.abc import Iterator

from hpccoll.arrays.buffer import Buffer, dense_strides
from hpccoll.engine.cuda import runtime, workspace
from hpccoll.engine.cuda.messages import Messenger
from hpccoll.engine.cuda.program import DeviceProgram, DeviceRound, Message, Slot
from hpccoll.engine.cuda.workspace import LaneSpace
from hpccoll.engine.layout import Place, chunk_elements
from hpccoll.engine.polling import poll

Steps = Iterator[None]
_FINISHED = object()


class _Segment:
    """Resolves a program's slots to addresses, for one segment on one lane."""

    def __init__(self, call: "DeviceCall", lane: LaneSpace, first_element: int) -> None:
        program = call.program
        self._elements = min(program.segment_elements, call.units - first_element)
        self._chunk_elements = chunk_elements(self._elements, program.chunk_count)
        offset = first_element * program.task.dtype.itemsize
        self._bases = {
            Place.INPUT: call.input + offset,
            Place.OUTPUT: call.output + offset,
            Place.PARTIAL: lane.device.address,
            Place.LANDING: lane.device.address,
        }

    def address(self, slot: Slot) -> int:
        place, chunks, dtype = slot.span
        if place is Place.LANDING:
            return self._bases[place] + slot.offset
        return self._bases[place] + chunks.start * self._chunk_elements * dtype.itemsize

    def count(self, slot: Slot) -> int:
        chunks = slot.span.chunks
        stop = min(chunks.stop * self._chunk_elements, self._elements)
        return max(stop - chunks.start * self._chunk_elements, 0)

    def nbytes(self, slot: Slot) -> int:
        return self.count(slot) * slot.span.dtype.itemsize


class DeviceCall:
    """An `Operation`. Making one can fail, and sends nothing."""

    def __init__(
        self, program: DeviceProgram, messenger: Messenger, x: Buffer, out: Buffer | None
    ) -> None:
        self.program = program
        self.units = x.nbytes // program.task.dtype.itemsize
        self.awaited = messenger.awaited
        self._messenger = messenger
        self._cuda = runtime.load()
        self._x, self._out = x, out
        self._device = self._common_device()
        self._progress = 0
        with self._cuda.on_device(self._device):
            self._space = workspace.borrow(self._cuda, self._device)
            self._space.reserve(program)
            self._compile_kernels()
            is_plain = x.is_plain, out is None or out.is_plain
            self._pack = None if all(is_plain) else self._space.pack_memory(x.nbytes)
        packed = self._pack.address if self._pack else 0
        self.input = x.address if is_plain[0] else packed
        self.output = self.input if out is None else out.address if is_plain[1] else packed
        self._steps = self._run()

    def progress(self) -> int:
        return self._progress

    def advance(self) -> bool:
        with self._cuda.on_device(self._device):
            return poll(lambda: next(self._steps, _FINISHED) is _FINISHED)

    def _common_device(self) -> int:
        if self._x.nbytes == 0:
            return self._cuda.current_device()
        device = self._cuda.device_of(self._x.address)
        if device is None:
            raise ValueError("x claims to be a device array, but its memory is not a GPU's")
        is_apart = self._out is not None and self._out is not self._x
        if is_apart and self._out and self._cuda.device_of(self._out.address) != device:
            raise ValueError(f"out must be on the same GPU as x, which is on GPU {device}")
        return device

    def _compile_kernels(self) -> None:
        """Launching on no elements compiles, so a broken toolkit refuses the call in time."""
        if self._device not in self.program.compiled_for:
            for launch in itertools.chain(*(each.launches for each in self.program.rounds)):
                self._cuda.launch(launch.kernel, [0] * len(launch.operands), 0, 0, 0)
            self.program.compiled_for.add(self._device)

    def _run(self) -> Steps:
        x, out = self._x, self._out
        stream = self._space.lanes[0].stream
        yield from self._messenger.greet(self.program.receivers, self.program.senders)
        for callers_stream in {buffer.stream for buffer in (x, out) if buffer is not None}:
            if callers_stream is not None:
                yield from self._drain(callers_stream)
        if self.input != x.address:
            self._cuda.copy_strided(_packed(x, self.input), x, stream)
            yield from self._drain(stream)
        yield from self._run_lanes()
        if out is not None and self.output != out.address:
            self._cuda.copy_strided(out, _packed(out, self.output), stream)
            yield from self._drain(stream)
        workspace.give_back(self._space, self._device)

    def _run_lanes(self) -> Steps:
        starts = range(0, self.units, self.program.segment_elements)
        count = len(self._space.lanes)
        lanes = [self._run_lane(index, starts[index::count]) for index in range(count)]
        while lanes := [lane for lane in lanes if next(lane, _FINISHED) is not _FINISHED]:
            yield

    def _run_lane(self, index: int, starts: range) -> Steps:
        lane = self._space.lanes[index]
        for first_element in starts:
            segment = _Segment(self, lane, first_element)
            for each in self.program.rounds:
                yield from self._run_round(index, segment, each)
        if starts:
            yield from self._drain(lane.stream)

    def _run_round(self, index: int, segment: _Segment, current: DeviceRound) -> Steps:
        cuda, messenger, lane = self._cuda, self._messenger, self._space.lanes[index]
        is_direct = self.program.is_direct

        def for_mpi(messages: list[Message]) -> Iterator[tuple[int, int, int]]:
            for peer, slot, pinned_offset in messages:
                if nbytes := segment.nbytes(slot):
                    pinned = lane.pinned.address + pinned_offset
                    yield peer, segment.address(slot) if is_direct else pinned, nbytes

        for _, slot, pinned_offset in [] if is_direct else current.downloads:
            pinned = lane.pinned.address + pinned_offset
            cuda.copy(pinned, segment.address(slot), segment.nbytes(slot), lane.stream)
        # MPI knows nothing of streams: what it sends must be ready, and what it fills must be free.
        yield from self._drain(lane.stream)
        receives = messenger.receive(for_mpi(current.receives), index)
        sends = messenger.send(for_mpi(current.sends), index)
        yield from messenger.complete(receives)
        if is_direct and current.overwrites_sends:
            yield from messenger.complete(sends)
        for _, slot, pinned_offset in [] if is_direct else current.receives:
            pinned = lane.pinned.address + pinned_offset
            cuda.copy(segment.address(slot), pinned, segment.nbytes(slot), lane.stream)
        for kernel, operands, target in current.launches:
            sources = [segment.address(operand) for operand in operands]
            cuda.launch(
                kernel, sources, segment.address(target), segment.count(target), lane.stream
            )
        yield from messenger.complete(sends)
        self._progress += 1

    def _drain(self, stream: int) -> Steps:
        while not self._cuda.is_idle(stream):
            self._messenger.keep_mpi_moving()
            yield


def _packed(buffer: Buffer, address: int) -> Buffer:
    strides = dense_strides(buffer.shape, buffer.dtype.itemsize)
    return buffer._replace(address=address, strides=strides)
