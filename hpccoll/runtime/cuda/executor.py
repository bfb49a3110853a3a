"""Runs one call on plain device buffers, over MPI, with the tags and headers of host calls.

Each channel is a generator that yields wherever it would have to wait, and has a stream of its own.
So while one channel's segment is being reduced, the other's is in transit.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from mpi4py import MPI

from hpccoll.diagnostics.fingerprints import unexpected_message
from hpccoll.native.layout import (
    EAGER_HEADER_BYTES,
    TAGS_PER_CHANNEL,
    Cutting,
    Fingerprint,
    Place,
    chunk_elements,
    span_limits,
)
from hpccoll.planning.device_program import DeviceProgram, DeviceRound, Launch, Message, Slot
from hpccoll.planning.placement import Extent, Span
from hpccoll.runtime.cuda.gpu import ChannelSpace, Gpu, OnGpu
from hpccoll.runtime.host import HostEngine, copy_record
from hpccoll.runtime.operation import Pending, Requests, Steps, has_finished, raw_bytes

EAGER_HEADER_TAG = 0  # the first channel's; one eager header per edge serves all channels

Payload: TypeAlias = tuple[int, int, int]  # a peer, an address and a length


class Messenger(Requests):
    def __init__(self, comm: MPI.Intracomm, host: HostEngine) -> None:
        super().__init__()
        self._comm = comm
        self._host = host

    def with_header(self, program: DeviceProgram, extent: Extent) -> Steps:
        """Number the call and exchange fingerprints, raising before any receive is posted."""
        task = program.task
        nbytes = traced_bytes = extent.agreed_bytes(task)
        if extent.blocks is not None and program.cutting is Cutting.RAGGED:
            traced_bytes = extent.blocks.input_bounds[-1] * task.dtype.itemsize
        detail = task.types_digest ^ extent.detail
        self._host.begin_elsewhere(extent.sign(task.signature), nbytes, detail, traced_bytes)

        def fingerprint(span: Span) -> Fingerprint:
            ours = Fingerprint.from_buffer_copy(self._host.state.fingerprint)
            if extent.blocks is not None and program.cutting is Cutting.RAGGED:
                low, high = extent.blocks.limits(span)
                ours.nbytes = high - low
            return ours

        def check(peer: int) -> None:
            ours, theirs = fingerprint(program.senders[peer]), Fingerprint.from_buffer(inbox[peer])
            if (theirs.digest, theirs.nbytes) != (ours.digest, ours.nbytes):
                calls = self._host.recent_calls()
                record = copy_record(theirs)
                raise unexpected_message(self._comm.rank, calls, peer, record, ours.nbytes)

        inbox = {peer: ctypes.create_string_buffer(EAGER_HEADER_BYTES) for peer in program.senders}
        receives = [
            (peer, self._comm.Irecv([eager_header, MPI.BYTE], peer, EAGER_HEADER_TAG))
            for peer, eager_header in inbox.items()
        ]
        sends = [
            (peer, self._comm.Isend([bytes(fingerprint(span)), MPI.BYTE], peer, EAGER_HEADER_TAG))
            for peer, span in program.receivers.items()
        ]
        yield from self.complete(receives, check)
        yield from self.complete(sends)

    def end_call(self) -> None:
        self._host.end_elsewhere()

    def send(self, payloads: Iterable[Payload], channel: int) -> Pending:
        return _post(self._comm.Isend, payloads, channel)

    def receive(self, payloads: Iterable[Payload], channel: int) -> Pending:
        return _post(self._comm.Irecv, payloads, channel)


def _post(
    function: Callable[..., MPI.Request], payloads: Iterable[Payload], channel: int
) -> Pending:
    tag = channel * TAGS_PER_CHANNEL + 1
    return [(peer, function(raw_bytes(address, n), peer, tag)) for peer, address, n in payloads]


class _Segment:
    """Resolves a program's slots to memory, for one segment on one channel."""

    def __init__(self, call: "DeviceCall", channel: ChannelSpace, first_element: int) -> None:
        self._call = call
        self._scratch = channel.device.address
        self._first = first_element
        self._elements = min(call.program.segment_elements, call.extent.units - first_element)
        self._chunk_elements = chunk_elements(self._elements, call.program.chunk_count)

    def locate(self, slot: Slot) -> tuple[int, int]:
        """Return the slot's address and bytes."""
        call, program = self._call, self._call.program
        place, chunks, dtype = slot.span
        if call.extent.blocks is None:
            low, high = chunks.start * self._chunk_elements, chunks.stop * self._chunk_elements
        else:
            low, high = call.extent.blocks.limits(slot.span)
        start, stop = span_limits(program.cutting, self._first, self._elements, low, high)
        nbytes = (stop - start) * dtype.itemsize
        if place is Place.LANDING:
            return self._scratch + slot.offset, nbytes
        if place is not Place.PARTIAL:
            return call.origins[place] + start * dtype.itemsize, nbytes
        if program.cutting is Cutting.PIECES:
            return self._scratch + chunks.start * program.segment_elements * dtype.itemsize, nbytes
        return self._scratch + (start - self._first) * dtype.itemsize, nbytes


class DeviceCall(OnGpu):
    """Making one can fail, and sends nothing."""

    def __init__(
        self,
        gpu: Gpu,
        program: DeviceProgram,
        extent: Extent,
        messenger: Messenger,
        source: int,
        target: int,
    ) -> None:
        super().__init__(gpu, self._run())
        self.program = program
        self.extent = extent
        self._messenger = messenger
        self._progress = 0
        first_input, first_output = extent.blocks.origins(program.task) if extent.blocks else (0, 0)
        itemsize = program.task.dtype.itemsize
        # Where each array would start if it held all the blocks.
        self.origins = {
            Place.INPUT: source - first_input * itemsize,
            Place.OUTPUT: target - first_output * itemsize,
        }
        with gpu.cuda.on_device(gpu.device):
            self._channels = gpu.pool.borrow_channels(program)
            self._compile_kernels()

    def progress(self) -> int:
        return self._progress

    def awaited(self) -> set[int]:
        return self._messenger.awaited()

    def _compile_kernels(self) -> None:
        """Launching on no elements compiles, so a broken toolkit refuses the call in time."""
        if self.gpu.device in self.program.compiled_for:
            return
        for each in self.program.rounds:
            for kernel, operands, _ in each.launches:
                if kernel is not None:
                    self.gpu.cuda.launch(kernel, [0] * len(operands), 0, 0, 0)
        self.program.compiled_for.add(self.gpu.device)

    def _run(self) -> Steps:
        yield from self._messenger.with_header(self.program, self.extent)
        starts = range(0, self.extent.units, self.program.segment_elements)
        count = len(self._channels)
        channels = [self._run_channel(index, starts[index::count]) for index in range(count)]
        while channels := [channel for channel in channels if not has_finished(channel)]:
            yield
        self.gpu.pool.return_channels(self._channels)
        self._messenger.end_call()

    def _run_channel(self, index: int, starts: range) -> Steps:
        channel = self._channels[index]
        for first_element in starts:
            segment = _Segment(self, channel, first_element)
            for each in self.program.rounds:
                yield from self._run_round(index, segment, each)
        if starts:
            yield from self.gpu.drain(channel.stream)

    def _run_round(self, index: int, segment: _Segment, current: DeviceRound) -> Steps:
        cuda, messenger, channel = self.gpu.cuda, self._messenger, self._channels[index]
        is_direct = self.program.is_direct

        def located(messages: list[Message]) -> Iterator[tuple[int, int, int, int]]:
            for peer, slot, pinned_offset in messages:
                address, nbytes = segment.locate(slot)
                if nbytes:
                    yield peer, address, channel.pinned.address + pinned_offset, nbytes

        def for_mpi(messages: list[Message]) -> Iterator[Payload]:
            for peer, address, pinned, nbytes in located(messages):
                yield peer, address if is_direct else pinned, nbytes

        if not is_direct:
            for _, address, pinned, nbytes in located(current.downloads):
                cuda.copy(pinned, address, nbytes, channel.stream)
        # MPI knows nothing of streams: what it sends must be ready, and what it fills must be free.
        yield from self.gpu.drain(channel.stream)
        receives = messenger.receive(for_mpi(current.receives), index)
        sends = messenger.send(for_mpi(current.sends), index)
        yield from messenger.complete(receives)
        if not is_direct:
            for _, address, pinned, nbytes in located(current.receives):
                cuda.copy(address, pinned, nbytes, channel.stream)
        elif current.overwrites_sends:
            yield from messenger.complete(sends)
        for launch in current.launches:
            self._launch(launch, segment, channel.stream)
        yield from messenger.complete(sends)
        self._progress += 1

    def _launch(self, launch: Launch, segment: _Segment, stream: int) -> None:
        sources = [segment.locate(operand)[0] for operand in launch.operands]
        target, nbytes = segment.locate(launch.target)
        if launch.kernel is None:
            self.gpu.cuda.copy(target, sources[0], nbytes, stream)
        else:
            count = nbytes // launch.kernel.target_dtype.itemsize
            self.gpu.cuda.launch(launch.kernel, sources, target, count, stream)
